"""Join the shards of one plan."""

import collections
from collections.abc import Mapping

import msgspec

from kernelproof.errors import InputError
from kernelproof.results.journal import Plan, Run, digest


def merge(runs: Mapping[str, Run]) -> Run:
    """`runs` is by folder. A test that a dead shard never reached is `not-run`."""
    (first_name, first), *_ = runs.items()
    header = first.header
    by_shard: dict[int, str] = {}
    for name, run in runs.items():
        other = run.header
        if (other.plan_digest, other.shard[1], other.suites) != (header.plan_digest, header.shard[1], header.suites):
            raise InputError(
                f"{name} is of another plan than {first_name}: their tests, settings or numbers of shards differ"
            )
        if other.shard[0] in by_shard:
            raise InputError(
                f"{name} and {by_shard[other.shard[0]]} are duplicates: both are shard {other.shard[0]}; give one"
            )
        by_shard[other.shard[0]] = name
    if len(by_shard) < header.shard[1]:
        missing = next(number for number in range(1, header.shard[1] + 1) if number not in by_shard)
        raise InputError(f"shard {missing}/{header.shard[1]} is missing; run it, and give its folder too")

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
            loaded=[each for run in ordered for each in run.header.loaded],
            started=min(run.header.started for run in ordered),
            allowed=[outcome for outcome in header.allowed if all(outcome in run.header.allowed for run in ordered)],
        ),
        plan,
        [result for run in ordered for result in (*run.results, *run.unreached())],
        [incident for run in ordered for incident in run.incidents],
    )
