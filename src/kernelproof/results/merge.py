"""Join the shards of one plan."""

import collections
import itertools
from collections.abc import Mapping

import msgspec

from kernelproof.errors import InputError
from kernelproof.results.job_shards import merge_job_shards
from kernelproof.results.journal import Origin, Plan, Run, RunHeader, digest


def merge(runs: Mapping[str, Run]) -> Run:
    """Join the shards, which are given by folder. A test that a dead shard never reached is `not-run`."""
    (first_name, first), *_ = runs.items()
    header = first.header
    by_shard: dict[int, str] = {}
    for name, run in runs.items():
        other = run.header
        if _plan_of(other) != _plan_of(header):
            raise InputError(
                f"{name} and {first_name} are not shards of the same run: "
                "their tests, settings or numbers of shards differ"
            )
        if other.shard[0] in by_shard:
            raise InputError(
                f"{name} and {by_shard[other.shard[0]]} are duplicates: both are shard {other.shard[0]}; give one"
            )
        by_shard[other.shard[0]] = name
    for (name, run), (other_name, other_run) in itertools.combinations(runs.items(), 2):
        if difference := different_code(run.header.origin, other_run.header.origin):
            raise InputError(f"{name} and {other_name} {difference}")
    if len(by_shard) < header.shard[1]:
        missing = next(number for number in range(1, header.shard[1] + 1) if number not in by_shard)
        raise InputError(f"shard {missing}/{header.shard[1]} is missing; run it, and give its folder too")

    if header.job and header.job.digest:
        return merge_job_shards({by_shard[number]: runs[by_shard[number]] for number in sorted(by_shard)})
    plan: Plan = {
        suite.name: [test for run in runs.values() for test in run.plan.get(suite.name, [])] for suite in header.suites
    }
    if any(digest(plan[suite.name]) != suite.plan_digest for suite in header.suites):
        raise InputError(
            "the shards' tests do not add up to their plan; one of the folders is damaged, so run it again"
        )
    for name, run in runs.items():
        lines = collections.Counter((result.suite, result.id) for result in run.results)
        lines.subtract((suite, test) for suite, tests in run.plan.items() for test in tests)
        for _, test in +lines:
            raise InputError(f"{name} has a duplicate or unplanned result for {test}; run that shard again")
    ordered = [runs[by_shard[number]] for number in sorted(by_shard)]
    return Run(
        msgspec.structs.replace(
            header,
            shard=(1, 1),
            finished=True,
            loaded=[loaded for run in ordered for loaded in run.header.loaded],
            started=min(run.header.started for run in ordered),
            allowed=[outcome for outcome in header.allowed if all(outcome in run.header.allowed for run in ordered)],
        ),
        plan,
        [result for run in ordered for result in (*run.results, *run.unreached())],
        [incident for run in ordered for incident in (*run.incidents, *run.unseen_end())],
    )


def different_code(first: Origin | None, second: Origin | None) -> str:
    """Say how two shards differ in what they ran, and the way out. The text is empty if nothing shows that they do."""
    first, second = first or Origin(), second or Origin()
    for one, other in ((first.commit, second.commit), (first.checkout, second.checkout)):
        if one and other and one != other:
            return f"ran different commits, {one[:12]} and {other[:12]}; run every shard at one commit"
    # Each host may build its own program from one commit, and builds need not be reproducible.
    if (first.commit and second.commit) or first.programs_digest == second.programs_digest:
        return ""
    return (
        "ran different programs, test files or library versions; give every shard the same ones, "
        "or set KERNELPROOF_COMMIT to the commit that each host builds"
    )


def _plan_of(header: RunHeader) -> tuple[object, ...]:
    if header.job and header.job.digest:  # A job lists the tests of each step only when it comes to that step.
        return header.job.digest, header.shard[1]
    return header.plan_digest, header.shard[1], [suite.identity for suite in header.suites]
