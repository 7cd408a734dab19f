"""`kernelproof coverage`: entries × targets, and the reason for each gap."""

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from kernelproof.plan.case import Case, Effect, Fate, fates_on
from kernelproof.plan.coverage_gaps import Gap, explain_gap
from kernelproof.plan.rules.rule import Verb
from kernelproof.plan.setting import Setting
from kernelproof.targets.chip import Target

if TYPE_CHECKING:
    from kernelproof.plan.shipped import Finding, Kernel, Shipped

_SKIPS = ("known-bug", "rule")  # These cases exist, and are skipped for what their kernel does.


@dataclass(slots=True)
class Cell:
    runs: int = 0
    gaps: collections.Counter[Gap] = field(default_factory=collections.Counter)
    kernels: collections.Counter["Kernel"] = field(default_factory=collections.Counter)  # The heuristic's choices.

    def __str__(self) -> str:
        whys = "+".join(dict.fromkeys(gap.why for gap in self.gaps))
        return "+".join(filter(None, (self.runs and f"{self.runs:,}", whys)))  # type: ignore[arg-type]


@dataclass(frozen=True, slots=True)
class Row:
    entry: str
    source: str
    cells: dict[str, Cell]  # By target.


def gaps_on(target: Target, cases: Sequence[Case], setting: Setting, backend: str | None) -> dict[str, Gap]:
    """By id, for the cases that do not run."""
    fates, gaps = fates_on(target, cases), {}
    known: dict[tuple[Fate, int], Gap] = {}
    for case in cases:
        if case.origin and (fate := fates.get(case.id)) and fate.effect is not Effect.MAY_FAIL:
            if (key := (fate, id(case.origin))) not in known:
                known[key] = explain_gap(fate, case.origin, target.chip, setting.chips)
            gaps[case.id] = known[key]
    existing = (case.id for case in cases if case.id not in fates or fates[case.id].effect is not Effect.ABSENT)
    for test, treatment in setting.rulebook.treat(setting.scene(target, backend, backend), existing).items():
        if rule := treatment.deciding:  # It comes before the file's own mark.
            gaps.pop(test, None)
            gaps |= {test: Gap("rule", rule.reason, rule.source)} if rule.verb is Verb.SKIP else {}
    return gaps


def coverage(
    cases: Sequence[Case],
    targets: Sequence[Target],
    setting: Setting,
    backend: str | None,
    against: Target | None,
    shipped: "Shipped | None" = None,
    *,
    each_case: bool = False,
) -> list[Row]:
    """A row for each entry, or with `each_case` for each case.

    With `against`, only the cases which that chip runs and one of the others does not.
    """
    targets = [against, *(target for target in targets if target != against)] if against else targets
    gaps = {str(target): gaps_on(target, cases, setting, backend) for target in targets}
    findings = {str(target): _findings_on(target, cases, shipped) for target in targets}
    for name, found in findings.items():
        gaps[name] |= _by_kernels(found, gaps[name])
    rows: dict[tuple[str, str], Row] = {}
    for case in cases:
        if against and (case.id in gaps[str(against)] or not any(case.id in each for each in gaps.values())):
            continue
        key = (case.origin.name, case.origin.source) if case.origin else (case.source or case.id, case.source)
        if each_case:
            key = case.id, case.source
        row = rows.get(key) or rows.setdefault(key, Row(*key, {name: Cell() for name in gaps}))
        for name, cell in row.cells.items():
            if gap := gaps[name].get(case.id):
                cell.gaps[gap] += 1
            else:
                cell.runs += 1
            if (finding := findings[name].get(case.id)) and finding.kernel:
                cell.kernels[finding.kernel] += 1
    return list(rows.values())


def _findings_on(target: Target, cases: Sequence[Case], shipped: "Shipped | None") -> dict[str, "Finding"]:
    if shipped is None:
        return {}
    return {case.id: finding for case in cases if (finding := shipped.find(case, target))}


def _by_kernels(findings: Mapping[str, "Finding"], gaps: Mapping[str, Gap]) -> dict[str, Gap]:
    """Where what is enabled and what ships disagree."""
    found = {}
    for name, finding in findings.items():
        gap = gaps.get(name)
        if gap is None and not finding.has_kernel:
            found[name] = Gap("no-kernel", f"it is enabled, and {finding.lack}", "")
        elif gap and finding.has_kernel and gap.why not in _SKIPS:
            reason = gap.reason.removesuffix(", though the chip supports its data types")
            found[name] = Gap("has-kernel", f"{reason}, though the library has a kernel for it", gap.source)
    return found


def as_objects(rows: Sequence[Row]) -> Iterator[Mapping[str, object]]:
    for row in rows:
        cells = {
            name: {
                "runs": cell.runs,
                "holes": [
                    {"cases": count, "why": gap.why, "reason": gap.reason, "source": gap.source}
                    for gap, count in cell.gaps.items()
                ],
                **_kernel_objects(cell),
            }
            for name, cell in row.cells.items()
        }
        yield {"entry": row.entry, "source": row.source, "targets": cells}


def _kernel_objects(cell: Cell) -> dict[str, object]:
    kernels = [{"cases": count, "index": each.index, "kernel": each.name} for each, count in cell.kernels.items()]
    return {"kernels": kernels} if kernels else {}


def _kernel_lines(row: Row) -> Iterator[str]:
    """An entry of many cases may have hundreds of kernels, which only --json and --each-case list."""
    for name, cell in row.cells.items():
        if len(cell.kernels) == 1:
            ((kernel, count),) = cell.kernels.items()
            share = "" if count == cell.runs + cell.gaps.total() else f", for {count:,} of them"
            yield f"  on {name}{share}: index={kernel.index} {kernel.name}"
        elif cell.kernels:
            yield f"  on {name}: {len(cell.kernels):,} solutions for {cell.kernels.total():,} cases"


def as_lines(rows: Sequence[Row]) -> Iterator[str]:
    names = list(rows[0].cells)
    columns = [[row.cells[name] for row in rows] for name in names]
    table = [["entry", *names], *([row.entry, *map(str, row.cells.values())] for row in rows), []]
    table.append(["cases that run", *(f"{sum(cell.runs for cell in cells):,}" for cells in columns)])
    table.append(["entries that run", *(f"{sum(cell.runs > 0 for cell in cells):,}" for cells in columns)])
    for why in sorted({gap.why for cells in columns for cell in cells for gap in cell.gaps}):
        counts = (sum(any(gap.why == why for gap in cell.gaps) for cell in cells) for cells in columns)
        table.append([f"entries with {why}", *(f"{count:,}" for count in counts)])
    widths = [max(len(line[number]) for line in table if line) for number in range(len(names) + 1)]
    for row in rows:
        reasons = collections.defaultdict[str, dict[str, None]](dict)
        for name, cell in row.cells.items():
            for gap in cell.gaps:
                reason = f"{gap.reason} ({gap.source})" if gap.why == "rule" else gap.reason
                reasons[reason][name] = None
        if reasons or any(cell.kernels for cell in row.cells.values()):
            yield f"{row.entry} ({row.source})" if row.source else row.entry
            yield from (f"  not on {', '.join(where)}: {reason}" for reason, where in reasons.items())
            yield from _kernel_lines(row)
    if any(cell.gaps or cell.kernels for cells in columns for cell in cells):
        yield ""
    for line in table:
        yield "  ".join(
            text.rjust(width) if number else text.ljust(width)
            for number, (text, width) in enumerate(zip(line, widths, strict=False))
        )
