"""Audits and comparisons of builds, for people and as JSON."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

from kernelproof.binaries.audit import Audit
from kernelproof.binaries.diff import Comparison, Difference, Status
from kernelproof.binaries.violations import Finding
from kernelproof.report.inert import json_line

_MOST_ITEMS, _MOST_DIFFERENCES, _LINE = 3, 200, 110


def audit_lines(found: Audit, *, types: bool) -> Iterator[str]:
    for library in found.libraries:
        layout = "flat" if library.is_flat else "with a folder for each target"
        yield _printable(f"{library.root}: {library.owner}'s library, {layout}")
    header = ["target", "objects", "kernels", "spilling", *["solutions", "problem types"] * bool(found.libraries)]
    rows = [
        [name, each.objects, each.kernels, each.spilling, each.solutions, len(each.problem_types)]
        for name, each in found.targets.items()
    ]
    table = [header, *([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=False)]
    for name, *cells in table if rows else ():
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    for name, each in found.targets.items() if types else ():
        yield from (f"{name}: {text}" for text in each.problem_types)
    for finding in found.findings:
        yield from finding_lines(finding)
    objects, kernels = (sum(getattr(each, key) for each in found.targets.values()) for key in ("objects", "kernels"))
    count = len(found.findings)
    seen = f"{_counted(found.files, 'file')}, with {_counted(objects, 'object')} and {_counted(kernels, 'kernel')}"
    yield f"{count or 'no'} finding{'s' * (count != 1)} in {seen}"


def finding_lines(finding: Finding) -> Iterator[str]:
    yield _printable(f"{finding.place}: {finding.code}: {finding.text}")
    if len(joined := ", ".join(finding.items)) <= _LINE:
        yield from [_printable(f"  {joined}")] * bool(joined)
    else:
        yield from (_printable(f"  {item}") for item in finding.items[:_MOST_ITEMS])
        if len(finding.items) > _MOST_ITEMS:
            yield f"  and {len(finding.items) - _MOST_ITEMS:,} more; --json has all {len(finding.items):,}"
    yield f"  fix: {finding.fix}"


def audit_json(found: Audit) -> str:
    libraries = [
        {
            "path": str(each.root),
            "owner": each.owner,
            "layout": "flat" if each.is_flat else "per-target",
            "targets": list(each.served),
        }
        for each in found.libraries
    ]
    targets = {name: dataclasses.asdict(each) for name, each in found.targets.items()}
    return json_line(
        {
            "libraries": libraries,
            "targets": targets,
            "files": found.files,
            "findings": list(map(dataclasses.asdict, found.findings)),
        }
    )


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
        held = f", with {_counted(sizes[each.file, each.target], 'kernel')}" * (
            not each.kernel and (each.file, each.target) in whole
        )
        yield _printable(f"{each.status} {each.file}{f' [{each.target}]' * bool(each.target)}: {_what(each)}{held}")
    if len(shown) > _MOST_DIFFERENCES:
        yield f"and {len(shown) - _MOST_DIFFERENCES:,} more, which --json has"
    if others := found.other_files:
        yield _printable(
            f"not compared, though they differ: {_counted(len(others), 'file')} with no GPU code: {_some(others)}"
        )
    counts = ", ".join(f"{found.kernels[status]:,} {status}" for status in Status if found.kernels[status])
    compared = f"kernels: {counts or 'none'}" + f"; indexes: {found.indexes:,}" * bool(found.indexes)
    yield f"{compared}; " + ("the builds differ" if found.differences else "nothing real differs")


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


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _printable(text: str) -> str:
    """Names come from binaries and from the disk, and may hold anything."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
