"""An audit of binaries, for people and as JSON."""

import dataclasses
from collections.abc import Iterator

from kernelproof.binaries.audit import Audit
from kernelproof.binaries.violations import Finding
from kernelproof.report.escaping import json_line, on_one_line
from kernelproof.results.phrases import counted

_MOST_ITEMS, _LINE = 3, 110


def audit_lines(found: Audit, *, types: bool) -> Iterator[str]:
    for library in found.libraries:
        layout = "flat" if library.is_flat else "with a folder for each target"
        yield on_one_line(f"{library.root}: {library.owner}'s library, {layout}")
    header = ["target", "objects", "kernels", "spilling"]
    if found.libraries:
        header += ["solutions", "problem types"]
    rows = [
        [name, target.objects, target.kernels, target.spilling, target.solutions, len(target.problem_types)]
        for name, target in found.targets.items()
    ]
    table = [header, *([f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=False)]
    for name, *cells in table if rows else ():
        yield "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
    for name, target in found.targets.items() if types else ():
        yield from (f"{name}: {text}" for text in target.problem_types)
    for finding in found.findings:
        yield from finding_lines(finding)
    objects, kernels = (
        sum(getattr(target, key) for target in found.targets.values()) for key in ("objects", "kernels")
    )
    seen = f"{counted(found.files, 'file')}, with {counted(objects, 'object')} and {counted(kernels, 'kernel')}"
    yield f"{counted(len(found.findings), 'finding') if found.findings else 'no findings'} in {seen}"


def finding_lines(finding: Finding) -> Iterator[str]:
    yield on_one_line(f"{finding.place}: {finding.code}: {finding.text}")
    if len(joined := ", ".join(finding.items)) <= _LINE:
        if joined:
            yield on_one_line(f"  {joined}")
    else:
        yield from (on_one_line(f"  {item}") for item in finding.items[:_MOST_ITEMS])
        if len(finding.items) > _MOST_ITEMS:
            yield f"  and {len(finding.items) - _MOST_ITEMS:,} more; --json has all {len(finding.items):,}"
    yield f"  fix: {finding.fix}"


def audit_json(found: Audit) -> str:
    libraries = [
        {
            "path": str(library.root),
            "owner": library.owner,
            "layout": "flat" if library.is_flat else "per-target",
            "targets": list(library.served),
        }
        for library in found.libraries
    ]
    targets = {name: dataclasses.asdict(target) for name, target in found.targets.items()}
    return json_line(
        {
            "libraries": libraries,
            "targets": targets,
            "files": found.files,
            "findings": list(map(dataclasses.asdict, found.findings)),
            "notes": found.notes,
        }
    )
