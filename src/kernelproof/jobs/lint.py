"""`kernelproof lint`: find marks, rules and steps that miss what they are meant for."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path

from kernelproof.config import job_file
from kernelproof.config.job import Job
from kernelproof.config.text import read_log
from kernelproof.errors import InputError, note
from kernelproof.jobs.schedule import setting_of
from kernelproof.jobs.validation import rules_for_no_step, validate
from kernelproof.plan.files import open_files
from kernelproof.plan.findings import Finding
from kernelproof.plan.formats import File, Format
from kernelproof.plan.inputs import is_file, make_plan
from kernelproof.plan.rules import lint as rule_lint
from kernelproof.plan.rules import reader as rule_reader
from kernelproof.plan.setting import Setting, today
from kernelproof.results.journal import holds_run, read_run

_ALLOW = re.compile(r"#.*\bkernelproof: allow ([\w, -]+)")


def lint(
    inputs: Sequence[str], includes: Sequence[Path], targets: Sequence[str], setting: Setting
) -> tuple[list[Finding], int]:
    """Return the findings, and how many files they are about. A run folder gives ids to hold the rules against."""
    rule_files, tests, notes = list(setting.rule_files), set[str](), list[str]()
    chip_files = list(setting.chip_files)
    has_runs = False
    findings: list[Finding] = []
    files: dict[Format, list[File]] = {}
    for name in inputs:
        if not is_file(name):
            tests.update(case.id for case in make_plan([name]).cases)
        elif (path := Path(name)).is_dir() and holds_run(path):
            has_runs = True
            tests.update(test for planned in read_run(path).plan.values() for test in planned)
        else:
            if not (opened := list(open_files(path, includes, notes))):
                raise InputError(
                    f"{name} holds no test YAML or TensileLite config, so nothing was linted; name the files to lint"
                )
            for kind, file in opened:
                if not kind.lint and job_file.recognise(file.text):
                    job = job_file.read_job(file.path)
                    of_job = setting_of(job, file.path.parent)
                    validate(job, of_job)
                    findings += _rules_for_no_step(job, of_job)
                    rule_files += [file.path, *of_job.rule_files]
                    chip_files += of_job.chip_files
                elif not kind.lint and rule_reader.recognise(file.text):
                    rule_files.append(file.path)
                else:
                    files.setdefault(kind, []).append(file)
    if not (rule_files or any(kind.lint for kind in files)):
        raise InputError(
            "these inputs have no filters, marks or rules, so there is nothing to lint; "
            "give hipBLASLt's test YAML, TensileLite configs, a folder of them, a rule file or a job file"
        )
    rule_files = list({path.resolve(): path for path in rule_files}.values())
    chips = dataclasses.replace(setting, chip_files=chip_files).chips
    chosen = chips.targets(targets)
    for kind, group in files.items():
        if kind.lint:
            findings += kind.lint(group, chips, chosen)
        if not kind.lint or rule_files:
            tests.update(case.id for file in group for case in kind.read(file))
    rules = rule_reader.read_rules(rule_files, chips)
    findings += rule_lint.lint(rules, tests, chips, today(), has_runs=has_runs)
    for text in dict.fromkeys(notes):
        note(text)
    lines = functools.cache(lambda path: read_log(Path(path)).split("\n"))
    kept = {}
    for finding in findings:  # An included file is seen once for each document.
        name, _, line = finding.place.rpartition(":")
        allowed = _ALLOW.search("".join(lines(name)[int(line) - 1 : int(line)]))
        if not (allowed and finding.code in re.split(r"[, ]+", allowed[1])):
            kept[finding] = (name, int(line))
    return sorted(kept, key=kept.__getitem__), len(rule_files) + sum(map(len, files.values()))


def _rules_for_no_step(job: Job, setting: Setting) -> list[Finding]:
    """Find the job's own rules whose suite it lacks. A file of rules may serve other jobs too, so it is let be."""
    if job.expect is None:
        return []
    return [
        Finding(rule.source, "dead-rule", "this rule's suite matches no step that has tests", "correct or remove it")
        for rule in rules_for_no_step(job, rule_reader.rules_in(job.expect, str(job.path), setting.chips))
    ]
