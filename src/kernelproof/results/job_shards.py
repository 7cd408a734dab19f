"""Join the shards of a job, step by step.

A step's tests were dealt out among the shards, or one shard ran the whole step, or every shard did, as with a build.
"""

import collections
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from kernelproof.errors import ExitCode, InputError
from kernelproof.results.journal import Plan, Run, Suite, describing, digest
from kernelproof.results.outcome import Incident, Outcome, Result, exit_code
from kernelproof.results.sizes import PassingSizes
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord, failure_reason, missing_tests

_Line = TypeVar("_Line", Result, Incident)
_WORST_FIRST = (Conclusion.PENDING, Conclusion.CANCELLED, Conclusion.FAILURE, Conclusion.SKIPPED, Conclusion.SUCCESS)


def split_digest(suites: Sequence[Suite]) -> str:
    """Return one digest for the planned tests of a step's suites."""
    return digest(f"{suite.name} {suite.plan_digest}" for suite in suites if suite.tests)


def merge_job_shards(shards: Mapping[str, Run]) -> Run:
    """Join all the shards of one job, which are given by folder and in their order."""
    runs = list(shards.values())
    jobs = [run.header.job for run in runs if run.header.job]
    _require_one_ci_run(list(shards), jobs)
    _require_same_code(shards, jobs)
    steps: list[StepRecord] = []
    results: list[Result] = []
    incidents: list[Incident] = []
    for records in zip(*(job.steps for job in jobs), strict=False):
        parts = [(record, run) for record, run in zip(records, runs, strict=True) if record.suites]
        if not parts:
            raise InputError(f"no shard has the step {records[0].name}; one of the folders is damaged, so run it again")
        step, lines, errors = _merge_step(parts)
        steps.append(step)
        results += lines
        incidents += errors
    if not jobs[0].is_partial and (missing := missing_tests(steps, results)):
        steps.append(missing[0])
        results.append(missing[1])
    plan: Plan = {}
    for result in results:
        plan.setdefault(result.suite, []).append(result.id)
    job = replace(
        jobs[0],
        steps=steps,
        cancelled=any(job.cancelled for job in jobs),
        bases=list(dict.fromkeys(base for job in jobs for base in job.bases)),
        warnings=[*dict.fromkeys(warning for job in jobs for warning in job.warnings), *_differing_versions(runs)],
    )
    loaded = {repr(entry): entry for run in runs for entry in run.header.loaded}
    header = replace(
        runs[0].header,
        shard=(1, 1),
        started=min(run.header.started for run in runs),
        versions={name: version for run in runs for name, version in run.header.versions.items()},
        loaded=list(loaded.values()),
        job=job,
    )
    # A shard that never listed a suite does not know its backend, so the others' descriptions come last and win.
    suites = sorted((suite for run in runs for suite in run.header.suites), key=lambda suite: len(suite.settings))
    return with_shortfalls(Run(describing(header, plan, suites), plan, results, incidents), PassingSizes(None))


def with_shortfalls(run: Run, sizes: PassingSizes) -> Run:
    """Fail the steps of a merged job that checked too few tests, which no shard can judge alone."""
    assert run.header.job
    shortfalls = sizes.shortfalls(run.header.suites, run.results, run.incidents)
    run = run.with_incidents(shortfalls)
    assert run.header.job
    steps = []
    for step in run.header.job.steps:
        if step.conclusion in (Conclusion.SUCCESS, Conclusion.FAILURE) and _of_step(step, shortfalls):
            reason = failure_reason(_of_step(step, run.results), _of_step(step, run.incidents))
            step = replace(step, conclusion=Conclusion.FAILURE, reason=reason)
        steps.append(step)
    return Run(replace(run.header, job=replace(run.header.job, steps=steps)), run.plan, run.results, run.incidents)


def _require_one_ci_run(names: Sequence[str], jobs: Sequence[JobRecord]) -> None:
    """Refuse a folder that an earlier night has left on a runner. Its commit may well be the same."""
    by_url = {job.run_url: name for name, job in zip(names, jobs, strict=True) if job.run_url}
    if len(by_url) > 1:
        first, second, *_ = by_url.values()
        raise InputError(f"{first} and {second} are from different runs of the workflow; run the stale shard again")


def _differing_versions(runs: Sequence[Run]) -> list[str]:
    """Return a warning for each library of which the shards had several versions."""
    found = collections.defaultdict(set)
    for run in runs:
        for name, version in run.header.versions.items():
            found[name].add(version)
    return [
        f"the shards ran different versions of {name}: {', '.join(sorted(versions))}"
        for name, versions in found.items()
        if len(versions) > 1
    ]


def _require_same_code(shards: Mapping[str, Run], jobs: Sequence[JobRecord]) -> None:
    """Refuse what the shards' commits, which are equal, do not rule out."""
    headers = [run.header for run in shards.values()]
    if all(header.origin and header.origin.commit for header in headers):
        return
    names = list(shards)
    for name, job in zip(names, jobs, strict=True):
        if job.uncommitted != jobs[0].uncommitted:
            raise InputError(f"{names[0]} and {name} ran different uncommitted changes; run every shard at one commit")
    if all(job.commit for job in jobs):
        return
    for records in zip(*(job.steps for job in jobs), strict=False):
        if len({record.split.programs_digest for record in records if record.split}) > 1:
            raise InputError(
                f"in the step {records[0].name}, the shards ran different programs, test files or library versions; "
                "give every shard the same ones, or set KERNELPROOF_COMMIT to the commit that each host builds"
            )


def _merge_step(parts: Sequence[tuple[StepRecord, Run]]) -> tuple[StepRecord, list[Result], list[Incident]]:
    records = [record for record, _ in parts]
    lines = [line for record, run in parts for line in _of_step(record, [*run.results, *run.unreached()])]
    incidents = list(dict.fromkeys(incident for record, run in parts for incident in _of_step(record, run.incidents)))
    if any(record.split for record in records):
        tests = [line for line in lines if line.id != STEP]
        _require_whole_plan(records, tests)
        results = [*_renumbered(tests), *_worst_of_each([line for line in lines if line.id == STEP])]
    else:
        results = _worst_of_each(lines)
    worst = min(records, key=lambda record: _WORST_FIRST.index(record.conclusion))
    conclusion, reason = worst.conclusion, worst.reason
    if (
        conclusion in (Conclusion.SUCCESS, Conclusion.FAILURE)
        and exit_code(results, incidents, ()) is not ExitCode.GOOD
    ):
        conclusion, reason = Conclusion.FAILURE, failure_reason(results, incidents)
    durations = [record.duration_s for record in records if record.duration_s is not None]
    suites = list(dict.fromkeys(result.suite for result in results))
    return StepRecord(worst.name, conclusion, reason, suites, max(durations, default=None)), results, incidents


def _require_whole_plan(records: Sequence[StepRecord], tests: Sequence[Result]) -> None:
    """Check that the shards listed the same tests, and that their parts add up to those."""
    name, splits = records[0].name, [record.split for record in records if record.split]
    if len({(split.count, split.plan_digest) for split in splits}) > 1:
        raise InputError(f"the shards listed different tests in the step {name}; run them on the same kind of machine")
    if len(splits) < len(records):  # A shard did not come to list them, and its own line fails the step.
        return
    plan: Plan = {}
    for test in tests:
        plan.setdefault(test.suite, []).append(test.id)
    found = split_digest([Suite(suite, len(ids), digest(ids)) for suite, ids in plan.items()])
    if len(tests) != splits[0].count or splits[0].plan_digest not in ("", found):
        raise InputError(f"the shards' tests of {name} do not add up to their plan; one of the folders is damaged")


def _renumbered(tests: Sequence[Result]) -> list[Result]:
    """Number the names that scrubbing has made equal, as it does within one shard."""
    groups = collections.Counter[tuple[str, str]]()
    taken = set()
    results = []
    for test in tests:
        name = test.id
        stem, tilde, number = name.rpartition("~")
        key = (test.suite, stem if tilde and number.isdigit() else name)
        while (test.suite, name) in taken:
            groups[key] += 1
            name = f"{key[1]}~{groups[key] + 1}"
        taken.add((test.suite, name))
        results.append(replace(test, id=name))
    return results


def _worst_of_each(lines: Sequence[Result]) -> list[Result]:
    """Keep one line for each test that several shards ran. A failure in any of them counts."""
    kept: dict[tuple[str, str], Result] = {}
    for line in lines:
        key = (line.suite, line.id)
        if key not in kept or _badness(line) > _badness(kept[key]):
            kept[key] = line
    return list(kept.values())


def _badness(line: Result) -> tuple[bool, bool]:
    return not line.is_good(()), line.outcome is not Outcome.NOT_RUN


def _of_step(step: StepRecord, lines: Sequence[_Line]) -> list[_Line]:
    return [line for line in lines if line.suite in step.suites]
