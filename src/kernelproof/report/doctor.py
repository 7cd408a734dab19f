"""`doctor`'s findings, for people and as JSON."""

import platform
from collections.abc import Iterator, Sequence

from kernelproof.report.escaping import json_line
from kernelproof.targets.chip import Chip, Shapes, UnitArithmetic
from kernelproof.targets.detect import Sighting
from kernelproof.targets.examination import Examination, tally
from kernelproof.targets.gpu import Gpu
from kernelproof.targets.host import cpu_matrix_features, usable_cpus

_UNKNOWN = "not known"
_ROUNDINGS = {"nearest": "to nearest", "zero": "toward zero", "down": "down"}


def as_json(found: Examination) -> str:
    sources = {
        sighting.source: {"visible": [gpu.target for gpu in sighting.visible], "no_answer": sighting.silence or None}
        for sighting in found.sightings
    }
    first = found.targets[0] if found.targets else None
    facts = {
        "target": first and first.chip.name,
        "simulator": bool(first and first.simulator),
        "gpus": [
            {key: getattr(gpu, key) for key in ("target", "revision", "compute_units", "product")} for gpu in found.gpus
        ],
        "chips": [target.chip for target in found.targets],
        "sources": sources,
        "warnings": found.warnings,
        "refusals": found.refusals,
        "export": found.export,
    }
    return json_line(facts)


def as_lines(found: Examination) -> Iterator[str]:
    for target in found.targets:
        gpus = [gpu for gpu in found.gpus if gpu.name in (target.chip.name, *target.chip.old_names)]
        yield f"target  {target}" + (" (simulated)" if target.simulator else "")
        facts = [("GPUs", _gpus(gpus)), *_facts(target.chip)] if gpus else _cpu()
        yield from (f"  {label:10}{text}" for label, text in facts)
    yield "sources"
    yield from (f"  {sighting.source:23}{_sighting(sighting)}" for sighting in found.sightings)
    for label, remarks in (("WARNING", found.warnings), ("REFUSED", found.refusals)):
        for remark in remarks:
            yield f"{label} {remark.text}\n  fix: {remark.fix}"


def _cpu() -> list[tuple[str, str]]:
    features = " ".join(cpu_matrix_features()) or "none"
    return [("CPUs", f"{usable_cpus()} × {platform.machine()}"), ("matrix", features)]


def _gpus(gpus: Sequence[Gpu]) -> str:
    first = gpus[0]
    parts = (
        f"{len(gpus)} visible",
        first.product and f'named "{first.product}"',
        first.compute_units and f"{first.compute_units} compute units",
        first.revision is not None and f"revision {first.revision}",
    )
    return ", ".join(str(part) for part in parts if part)


def _facts(chip: Chip) -> Iterator[tuple[str, str]]:
    yield "design", f"{chip.architecture or _UNKNOWN}; matrix unit: {chip.unit or _UNKNOWN}"
    yield from _labelled("shapes", _shapes(chip.shapes))
    yield from _labelled("sparse", _shapes(chip.sparse))
    yield "FP8", _UNKNOWN if chip.fp8 is None else {"ocp": "OCP", "fnuz": "FNUZ"}.get(chip.fp8, "none")
    yield "MX", _UNKNOWN if chip.mx is None else ", ".join(f"{bits}-bit" for bits in chip.mx) or "none"
    adding = [f"{kind:5}{_adding(unit)}" for kind, unit in (chip.arithmetic or {}).items()]
    if not adding and chip.shapes != {}:  # It has a matrix unit, or may have one.
        adding = [_UNKNOWN]
    yield from _labelled("adding", adding)


def _labelled(label: str, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    return (("" if number else label, line) for number, line in enumerate(lines))


def _shapes(shapes: Shapes | None) -> list[str]:
    if shapes is None:
        return [_UNKNOWN]
    return [f"{kind:5}{' '.join(sizes)}" for kind, sizes in shapes.items()] or ["none"]


def _adding(unit: UnitArithmetic) -> str:
    kept = f", keeps {unit.fraction_bits} fraction bits" if unit.fraction_bits else ""
    flushes = ", flushes subnormals" if unit.flushes else ""
    return f"{unit.products} products a step{kept}, rounds {_ROUNDINGS[unit.rounding]}{flushes}"


def _sighting(sighting: Sighting) -> str:
    if sighting.silence:
        return sighting.silence
    hidden = len(sighting.reported) - len(sighting.visible)
    return tally(sighting.visible) + (f" ({hidden} more hidden by the visibility variables)" if hidden > 0 else "")
