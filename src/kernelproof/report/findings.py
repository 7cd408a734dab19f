"""Failures that share a symptom, as one finding. Those that a declaration would allow come after the wrong results."""

import collections
from collections.abc import Iterable, Iterator, Sequence

from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.results.outcome import Result

_MOST_NAMED = 3


def describe_groups(failures: Iterable[Result], *, name_suite: bool) -> Iterator[str]:
    """Yield a few lines for each group of failures. The first of each symptom has been shown whole."""
    wrong, cheaper = collections.defaultdict(list), collections.defaultdict(list)
    for result in failures:
        label = f" [{result.suite}]" if name_suite else ""
        if result.declaration:
            cheaper[result.declaration, label].append(result.id)
        elif result.symptom:
            wrong[result.symptom, label].append(result.id)
    for (symptom, label), ids in wrong.items():
        if len(ids) > 1:
            yield f"{len(ids):,} failures share one symptom{label}: {symptom}"
            yield from _members(ids)
        elif cheaper:  # It would be lost among them.
            yield f"one failure has the symptom{label}: {symptom}"
            yield from _members(ids)
    for (declaration, label), ids in sorted(cheaper.items()):
        count = "1 failure passes" if len(ids) == 1 else f"{len(ids):,} failures pass"
        yield f"{count} with --declare {declaration}{label}: {DECLARATIONS.get(declaration, 'cheaper arithmetic')}"
        yield from _members(ids)


def _members(ids: Sequence[str]) -> Iterator[str]:
    keys = [test.partition("#")[0].partition(":")[2].split(",") for test in ids]
    if len(ids) > 1 and (shared := [pair for pair in keys[0] if all(pair in others for others in keys)]):
        yield f"  all have {','.join(shared)}"
    yield from (f"  {test}" for test in ids[:_MOST_NAMED])
    if len(ids) > _MOST_NAMED:
        yield f"  and {len(ids) - _MOST_NAMED:,} more, listed in results.jsonl in the --out folder"
