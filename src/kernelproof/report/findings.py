"""Failures that share a symptom, as one finding."""

import collections
from collections.abc import Iterable, Iterator

from kernelproof.results.outcome import Result

_MOST_NAMED = 3


def describe_groups(failures: Iterable[Result], *, name_suite: bool) -> Iterator[str]:
    """A few lines for each group of more than one. Its first has been shown whole."""
    groups = collections.defaultdict(list)
    for result in failures:
        if result.symptom:
            groups[result.suite, result.symptom].append(result.id)
    for (suite, symptom), ids in groups.items():
        if len(ids) > 1:
            yield f"{len(ids):,} failures share one symptom{f' [{suite}]' * name_suite}: {symptom}"
            keys = [test.partition("#")[0].partition(":")[2].split(",") for test in ids]
            if shared := [pair for pair in keys[0] if all(pair in others for others in keys)]:
                yield f"  all have {','.join(shared)}"
            yield from (f"  {test}" for test in ids[:_MOST_NAMED])
            if len(ids) > _MOST_NAMED:
                yield f"  and {len(ids) - _MOST_NAMED:,} more, which results.jsonl of --out has"
