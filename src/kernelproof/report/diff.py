"""A comparison of two builds, for people and as JSON."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from kernelproof.binaries.diff import Comparison, Difference, Status
from kernelproof.report.escaping import json_line, on_one_line
from kernelproof.report.wording import counted

_MOST_ITEMS, _MOST_DIFFERENCES = 3, 200


def diff_lines(found: Comparison) -> Iterator[str]:
    # An object that only one side has is one line.
    whole = {
        (each.file, each.target)
        for each in found.differences
        if each.status is not Status.CHANGED and each.target and not each.kernel
    }
    sizes = collections.Counter((each.file, each.target) for each in found.differences if each.kernel)
    shown = [
        each
        for each in found.differences
        if not (each.kernel and (each.file, each.target) in whole and sizes[each.file, each.target] > _MOST_ITEMS)
    ]
    for each in shown[:_MOST_DIFFERENCES]:
        held = f", with {counted(sizes[each.file, each.target], 'kernel')}" * (
            not each.kernel and (each.file, each.target) in whole
        )
        yield on_one_line(f"{each.status} {each.file}{f' [{each.target}]' * bool(each.target)}: {_what(each)}{held}")
    if len(shown) > _MOST_DIFFERENCES:
        yield f"and {len(shown) - _MOST_DIFFERENCES:,} more, which --json has"
    for status in Status:
        if others := [name for name, each in found.other_files.items() if each is status]:
            files = counted(len(others), "file")
            yield on_one_line(f"{status}, and not counted as a difference: {files} with no GPU code: {_some(others)}")
    counts = ", ".join(f"{found.kernels[status]:,} {status}" for status in Status if found.kernels[status])
    compared = f"kernels: {counts or 'none'}" + f"; indexes: {found.indexes:,}" * bool(found.indexes)
    yield f"{compared}; " + ("the builds differ" if found.differences else "no kernel differs")


def diff_json(found: Comparison) -> str:
    kernels, differences = (
        {status: found.kernels[status] for status in Status},
        list(map(dataclasses.asdict, found.differences)),
    )
    return json_line(
        {"kernels": kernels, "indexes": found.indexes, "differences": differences, "other_files": found.other_files}
    )


def _what(each: Difference) -> str:
    changes = [*each.parts, *(f"{name} {old:,} → {new:,}" for name, (old, new) in each.resources.items())]
    return each.kernel + f" ({', '.join(changes)})" * bool(changes) if each.kernel else ", ".join(changes)


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:_MOST_ITEMS]) + ", ..." * (len(names) > _MOST_ITEMS)
