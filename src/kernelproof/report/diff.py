"""A comparison of two builds, for people and as JSON."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from kernelproof.binaries.diff import Comparison, Difference, Status
from kernelproof.report.escaping import json_line, on_one_line
from kernelproof.results.phrases import counted

_MOST_ITEMS, _MOST_DIFFERENCES = 3, 200


def diff_lines(found: Comparison) -> Iterator[str]:
    differences = _difference_lines(found.differences)
    yield from differences[:_MOST_DIFFERENCES]
    if len(differences) > _MOST_DIFFERENCES:
        yield f"and {len(differences) - _MOST_DIFFERENCES:,} more, which --json has"
    for status in Status:
        if others := [name for name, change in found.other_files.items() if change is status]:
            files = counted(len(others), "file")
            yield on_one_line(f"{status}, and not counted as a difference: {files} with no GPU code: {_some(others)}")
    counts = ", ".join(f"{found.kernels[status]:,} {status}" for status in Status if found.kernels[status])
    compared = f"kernels: {counts or 'none'}"
    if found.indexes:
        compared += f"; indexes: {found.indexes:,}"
    yield f"{compared}; " + ("the builds differ" if found.differences else "no kernel differs")


def diff_json(found: Comparison) -> str:
    return json_line(
        {
            "kernels": {status: found.kernels[status] for status in Status},
            "indexes": found.indexes,
            "differences": list(map(dataclasses.asdict, found.differences)),
            "other_files": found.other_files,
        }
    )


def _difference_lines(differences: Sequence[Difference]) -> list[str]:
    """Return a line for each difference. An object that only one build has stands for its kernels, if they are many."""
    one_sided, kernel_counts = set(), collections.Counter[tuple[str, str]]()
    for difference in differences:
        if difference.kernel:
            kernel_counts[difference.file, difference.target] += 1
        elif difference.target and difference.status is not Status.CHANGED:
            one_sided.add((difference.file, difference.target))
    lines = []
    for difference in differences:
        code_object = difference.file, difference.target
        if difference.kernel and code_object in one_sided and kernel_counts[code_object] > _MOST_ITEMS:
            continue
        place = f"{difference.file} [{difference.target}]" if difference.target else difference.file
        line = f"{difference.status} {place}: {_what(difference)}"
        if not difference.kernel and code_object in one_sided:
            line += f", with {counted(kernel_counts[code_object], 'kernel')}"
        lines.append(on_one_line(line))
    return lines


def _what(difference: Difference) -> str:
    resources = (f"{name} {old:,} → {new:,}" for name, (old, new) in difference.resources.items())
    changes = ", ".join([*difference.parts, *resources])
    if difference.kernel and changes:
        return f"{difference.kernel} ({changes})"
    return difference.kernel or changes


def _some(names: Sequence[str]) -> str:
    return ", ".join([*names[:_MOST_ITEMS], "..."] if len(names) > _MOST_ITEMS else names)
