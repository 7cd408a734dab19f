"""Read a job file, and check what its keys cannot check one by one."""

import dataclasses
import re
from pathlib import Path

from kernelproof.config.job import COMPILER, DEFAULT_FILE, MACHINE, MOST_STEPS, SDK, VERSION, Command, Diff, Gtest, Job
from kernelproof.config.keys import Misplaced, Schema, record
from kernelproof.config.text import read_text
from kernelproof.config.yaml_nodes import Node, load_yaml
from kernelproof.errors import InputError, unknown

recognise = re.compile(r"^(?:(?i:steps)[ \t]*:|version: 1 *(?:#|$))", re.MULTILINE).search


def read_job(path: Path) -> Job:
    root = load_yaml(read_text(path), str(path)) or Node(1, {})
    try:
        version = str(root.get("version").value)[:20]
        if version.isdigit() and version != str(VERSION):
            raise Misplaced(
                root.get("version").line, f"this is version {version}, and kernelproof reads {VERSION}; upgrade it"
            )
        if len(root.get("steps").items) > MOST_STEPS:
            raise Misplaced(
                root.get("steps").line, f"there are more steps than the limit of {MOST_STEPS:,}; split the job"
            )
        job: Job = record(Job).read(root, "the job")
        _validate(job, root)
    except Misplaced as error:
        raise InputError(f"{path}:{error.line}: {error}") from None
    report = job.report
    if path.name != DEFAULT_FILE and not root.get("report").get("history").value:  # Two jobs may share a folder.
        report = dataclasses.replace(report, history=f"{report.history}-{path.stem}")
    return dataclasses.replace(job, path=path, target_line=root.get("target").line, report=report)


def job_schema() -> Schema:
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A kernelproof job",
        **record(Job).schema,
    }


def _validate(job: Job, root: Node) -> None:
    if not job.steps:
        raise Misplaced(root.get("steps").line, "there are no steps; add one, as in: - {name: build, run: make}")
    if sum(len(step.matrix) or 1 for step in job.steps) > MOST_STEPS:
        message = f"with their matrices, there are more steps than the limit of {MOST_STEPS:,}; split the job"
        raise Misplaced(root.get("steps").line, message)
    for command in job.cleanup:
        if command.needs:
            raise Misplaced(command.line, "a command of cleanup always runs; leave its needs out")
    for command in (*job.setup, *job.cleanup):
        if command.base:
            raise Misplaced(command.line, "a command of setup or cleanup has no base; move it to steps")
    for name, paths in (("chips", job.chips), ("rules", job.rules), ("report", (job.report.history,))):
        for path in paths:
            if "${" in path:
                message = f"{name} cannot use variables, but {path[:80]} has one; write out the path"
                raise Misplaced(root.get(name).line, message)
    _validate_names(job)
    for step in job.all_steps:
        if isinstance(step, Gtest) and not step.gtest:
            raise Misplaced(step.line, f"{step.name} names no program under gtest; give one")
        if isinstance(step, Command) and step.min_tests and not step.results:
            raise Misplaced(step.line, f"{step.name} has min_tests, and no tests to count; name its XML under results")
        if isinstance(step, Diff) and (len(step.diff) not in (1, 2) or (len(step.diff) == 2 and step.base)):
            raise Misplaced(step.line, "diff takes one path and a base, or two paths as [OLD, NEW]")
        varied = {name for combination in step.matrix for name, _ in combination}
        if both := varied.intersection(name for name, _ in step.env):
            raise Misplaced(step.line, f"{min(both)} is in both the matrix and the env of {step.name}; keep one")


def _validate_names(job: Job) -> None:
    """Check that no two steps share a name, and that each needs only earlier ones."""
    reserved = {MACHINE}
    if job.sdk:
        reserved.add(SDK)
    if job.compiler:
        reserved.add(COMPILER)
    earlier: list[str] = []
    for step in job.all_steps:
        if step.name.lower() in reserved:
            raise Misplaced(step.line, f"{step.name} is the name of one of kernelproof's own steps; give another")
        if step.name.lower() in map(str.lower, earlier):
            raise Misplaced(step.line, f"{step.name} is the name of an earlier step; give another")
        for need in step.needs:
            if need in earlier:
                continue
            if any(need == other.name for other in job.all_steps):
                raise Misplaced(step.line, f"{step.name} needs {need}, which does not come before it; reorder them")
            raise Misplaced(step.line, unknown("step in needs", need, earlier or ["none, for the first step"]))
        earlier.append(step.name)
