"""Turn wrong values and damaged guards into a verdict that says what happened."""

from collections.abc import Callable, Mapping

import numpy as np

from kernelproof.devices.base import Array, Device
from kernelproof.numerics.formats import Floats
from kernelproof.numerics.layout import Operand, Triple
from kernelproof.ops.base import WHOLE, Evidence, Problem, Reader, Trial
from kernelproof.verify.guards import sentinel
from kernelproof.verify.rig import Trespass
from kernelproof.verify.survey import Survey

NEVER_WRITTEN = "never written: these outputs still hold what was there before the call, or were computed from it"
SEEMS_UNWRITTEN = "never written, it seems: the wrong values are zero, as fresh memory is"
_FEWEST_ZEROS = 8  # Fewer may be zero by chance.
_MOST = 0.9  # Of the wrong values, for a cause to be named after them.


def how_many(found: Survey) -> str:
    size, of = found.output.size, "" if found.output.name == "out" else f" of {found.output.name}"
    if found.count == size:
        return f"the only value{of} is wrong" if size == 1 else f"all {size:,} values{of} are wrong"
    share = 100 * found.count / size
    percent = f" ({min(share, 99.9):.3g}%)" if share >= 0.01 else ""
    return f"{found.count:,} of {size:,} values{of} {'is' if found.count == 1 else 'are'} wrong{percent}"


def make_reader(
    device: Device,
    arrays: Mapping[str, tuple[Operand, Array]],
    misread: Callable[[str, Triple], Array | None] = lambda name, strides: None,
) -> Reader:
    def read(
        operand: str, batch: int, rows: slice = WHOLE, cols: slice = WHOLE, *, strides: Triple | None = None
    ) -> Floats:
        spec, bits = arrays[operand]
        source = bits if strides is None else misread(operand, strides)
        if source is None:
            return np.full(bits[batch, rows, cols].shape, np.nan)
        return spec.format.decode(device.download(source[batch, rows, cols]))

    return read


def likely_cause(problem: Problem, found: Survey, read: Reader, trial: Trial | None) -> str | None:
    """What the values themselves show, then what the operation can make of them."""
    explained = problem.explain(Evidence(found.output, found.sample, read, trial))
    plain = _plain_cause(found, guarded=trial is not None)
    # A flush leaves zeros too, so the operation has the first word on them.
    return "; ".join(filter(None, (plain, explained))) or _zeros(found)


def _plain_cause(found: Survey, *, guarded: bool) -> str | None:
    fmt, got, reference = found.output.format, found.sample.got, found.sample.reference
    due = fmt.round(reference)
    telling = guarded and fmt.kind != "f8"  # FP8 has no NaN to spare for a sentinel.
    ceiling = abs(got[0])
    clamped = (got == np.copysign(ceiling, due)) & (abs(due) > ceiling) & (ceiling > 0)
    symptoms = {
        NEVER_WRITTEN: telling & (found.sample_bits == sentinel(fmt)),
        "Inf turns into NaN, as when padding is multiplied by zero": np.isnan(got) & np.isinf(due),
        "NaN where a number is due": np.isnan(got) & ~np.isnan(due),
        f"saturation: larger results, Inf among them, are clamped to {ceiling:g}": clamped & np.isinf(due).any(),
        "NaN or Inf is swallowed: the output is finite where it must not be": np.isfinite(got) & ~np.isfinite(due),
        "overflow: Inf where a finite value is due, as when sums pass through a type of smaller range": np.isinf(got)
        & np.isfinite(due),
    }
    return next((cause for cause, seen in symptoms.items() if seen.mean() >= _MOST), None)


def _zeros(found: Survey) -> str | None:
    if found.count < _FEWEST_ZEROS or (found.sample.got == 0).mean() < _MOST:
        return None
    if (found.sample.reference < 0).all():
        return "negative results are zero, as after a ReLU"
    return SEEMS_UNWRITTEN


def trespass_text(trespass: Trespass) -> str:
    operand = trespass.operand
    name, damage = operand.name, trespass.damage
    if damage is None:
        return f"the kernel changed its input {name}"
    if damage.first < 0:
        place = f"{-damage.first:,} before its start"
    elif damage.first >= operand.span:
        place = (
            "just past its end" if damage.first == operand.span else f"{damage.first - operand.span + 1:,} past its end"
        )
    else:
        place = f"in its padding, at offset {damage.first:,}"
    elements = "1 element" if damage.count == 1 else f"{damage.count:,} elements"
    return f"the kernel wrote out of bounds: {elements} around {name}, the first {place}"
