"""The causes that wrong values show by themselves, whatever the operation."""

import functools
import math
from collections.abc import Callable, Mapping

import numpy as np

from kernelproof.devices.base import Device
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.formats import BF16, BOOL, F16, Floats, Format
from kernelproof.numerics.spread import Trend, TrendKind
from kernelproof.numerics.tensor_spec import Triple
from kernelproof.ops.base import Pass, Problem
from kernelproof.ops.evidence import WHOLE, Cause, Evidence, Reader
from kernelproof.ops.sample import SUBNORMAL, Sample
from kernelproof.verify.guards import sentinel
from kernelproof.verify.mismatches import Mismatches

STALE = Cause.named("stale", ": the output is the right one for the call before, so something is cached or not reset")
NEVER_WRITTEN = Cause.named(
    "never written", ": these outputs still hold what was there before the call, or were computed from it"
)
SEEMS_UNWRITTEN = Cause.named("never written", ", it seems: the wrong values are zero, as fresh memory is")
COMPUTED_ZEROS = Cause.named(
    "the wrong values are zero", ", as when a sum overflows to Inf and then divides them, or a value underflows"
)
ON_THE_WAY = Cause.named("the true result is in range, but a formula overflows or underflows on the way")
GUESSES = (SEEMS_UNWRITTEN, COMPUTED_ZEROS)  # Causes that give way to a declaration with which the kernel passes.
_FEWEST_SENTINEL_BYTES = 4  # Of integers that stand for different right values. Fewer may match by chance.
_FEWEST_FITTED = 5  # Different right values, for a factor or an offset to be more than chance.
_LEAST_FITTED_SHARE = 0.2  # Of an output. The rest may be zeros, which no factor changes.
_FEWEST_ZEROS = 8  # Fewer may be zero by chance.
_MOST_FETCHED_BYTES = 4 << 20
_MOST_TRUNCATED = 1.5  # Roundoffs. Truncation takes between a half and one of them, on average.
_MOST_ROUNDED = 1.25  # Roundoffs in a factor that was rounded once. The excess over 1 is for the error of its fit.
_MOST_LOST = 3  # Roundoffs, by which the values that truncation puts out of bounds may be too small.
_MOST = 0.9  # Of the wrong values, for a cause to be named after them.


def likely_causes(problem: Problem, found: Mismatches, read: Reader, sample: Sample | None) -> tuple[Cause, ...]:
    """What the values themselves show, and then what the operation can make of them."""
    explained = problem.op.explain(problem, Evidence(found.output, found.examples, read, sample))
    has_sentinel = sample is not None and found.output.name not in problem.in_place
    causes = [*_special_values(found, has_sentinel=has_sentinel), *explained]
    # A flush leaves zeros too, and a wrong alpha a factor, so the operation has the first word on them.
    return tuple(causes or _zeros(found, sample) or _factor_or_offset(found))


def causes_of_trend(trend: Trend, fmt: Format) -> tuple[Cause, ...]:
    """What errors show together. Those that cheaper arithmetic may explain get no cause, so that it is tried."""
    if trend.kind is TrendKind.OFFSET:
        return (_offset(trend.size),)
    if trend.kind is TrendKind.SCATTER or -_MOST_TRUNCATED * fmt.roundoff < trend.size < 0:
        return ()
    return (_perhaps_rounded_factor(1 + trend.size, fmt),)


def causes_of_all_values(trend: Trend, found: Mismatches) -> tuple[Cause, ...]:
    """The factor or offset that an output shows as a whole, if it is what has put some values beyond their bounds."""
    wrong = found.examples
    mended = wrong.got - trend.size if trend.kind is TrendKind.OFFSET else wrong.got / ((1 + trend.size) or math.nan)
    is_explained = ((wrong.low <= mended) & (mended <= wrong.high)).mean() >= _MOST
    return causes_of_trend(trend, found.output.format) if trend.severity > 1 and is_explained else ()


def percent(share: float) -> str:
    """The size of a share, with two significant digits."""
    digits = np.format_float_positional(100 * abs(share), precision=2, unique=False, fractional=False)
    return f"{digits.rstrip('.')}%"


def wrong_factor(factor: float) -> Cause:
    excess = factor - 1
    if not 0.8 < factor < 1.2:
        return Cause("the values are N times the right ones", f"the values are {factor:.3g} times the right ones")
    how = "too large" if excess > 0 else "too small"
    return Cause(f"the results are {how}", f"the results are {percent(excess)} {how}")


def _perhaps_rounded_factor(factor: float, fmt: Format) -> Cause:
    """A factor within a roundoff of 1 may come from a shared statistic that was rounded to the 16-bit output type."""
    cause = wrong_factor(factor)
    if fmt not in (F16, BF16) or abs(factor - 1) > _MOST_ROUNDED * fmt.roundoff:
        return cause
    return Cause(cause.name, f"{cause.text}, as when a factor that they share is rounded to {fmt}", "partials")


def _offset(offset: float) -> Cause:
    how = "too high" if offset > 0 else "too low"
    return Cause(f"the results are {how}", f"the results are {how} by {abs(offset):.3g}")


def make_reader(
    device: Device,
    problem: Problem,
    bits: Mapping[str, Array],
    misread: Callable[[str, Triple], Array | None] = lambda name, strides: None,
) -> Reader:
    @functools.cache
    def fetched(operand: str, strides: Triple | None) -> Array | None:
        """A small operand is fetched whole, since hypotheses read many short pieces, and each would wait for a GPU."""
        source = bits[operand] if strides is None else misread(operand, strides)
        return device.download(source) if source is not None and source.nbytes <= _MOST_FETCHED_BYTES else source

    def read(
        operand: str, batch: int, rows: slice = WHOLE, cols: slice = WHOLE, *, strides: Triple | None = None
    ) -> Floats:
        if (source := fetched(operand, strides)) is None:
            return np.full(bits[operand][batch, rows, cols].shape, np.nan)
        part = source[batch, rows, cols]
        return problem.operands[operand].format.decode(part if isinstance(part, np.ndarray) else device.download(part))

    return read


def _special_values(found: Mismatches, *, has_sentinel: bool) -> list[Cause]:
    fmt, got = found.output.format, found.examples.got
    due, ceiling = fmt.round(found.examples.reference), abs(got[0])
    has_sentinel = has_sentinel and _sentinel_would_tell(found)
    is_clamped = (got == np.copysign(ceiling, due)) & (abs(due) > ceiling) & (ceiling > 0)
    candidates = [
        (NEVER_WRITTEN, has_sentinel & (found.example_bits == sentinel(fmt))),
        (Cause.named("Inf turns into NaN", ", as when padding is multiplied by zero"), np.isnan(got) & np.isinf(due)),
        (Cause.named("NaN where a number is due"), np.isnan(got) & ~np.isnan(due)),
        (
            Cause.named("saturation", f": larger results, Inf among them, are clamped to {ceiling:g}"),
            is_clamped & np.isinf(due).any(),
        ),
        (
            Cause.named("NaN or Inf is swallowed", ": the output is finite where the right result is NaN or Inf"),
            np.isfinite(got) & ~np.isfinite(due),
        ),
        (
            Cause.named(
                "overflow", ": Inf where a finite value is due, as when sums pass through a type of smaller range"
            ),
            np.isinf(got) & np.isfinite(due),
        ),
    ]
    return [cause for cause, fits in candidates if fits.mean() >= _MOST][:1]


def _sentinel_would_tell(found: Mismatches) -> bool:
    """Whether the sentinel's bits are ones that arithmetic would hardly leave in these wrong values."""
    fmt = found.output.format
    if not fmt.is_integer:
        return fmt.itemsize > 1  # A type of one byte has no NaN to spare.
    return fmt is BOOL or fmt.itemsize * len(np.unique(found.examples.reference)) >= _FEWEST_SENTINEL_BYTES


def _zeros(found: Mismatches, sample: Sample | None) -> list[Cause]:
    if found.count < _FEWEST_ZEROS or (found.examples.got == 0).mean() < _MOST:
        return []
    if (found.examples.reference < 0).all():
        return [Cause.named("negative results are zero", ", as after a ReLU")]
    if sample is not None and sample.call.distribution == SUBNORMAL:
        return [COMPUTED_ZEROS._replace(declaration="subnormals")]
    # Fresh memory holds no negative zeros, and what a kernel fails to write does not wait for special values.
    is_special = sample is not None and sample.call.kind is Pass.SPECIAL
    is_computed = is_special or np.signbit(found.examples.got[found.examples.got == 0]).any()
    return [COMPUTED_ZEROS if is_computed else SEEMS_UNWRITTEN]


@np.errstate(all="ignore")
def _factor_or_offset(found: Mismatches) -> list[Cause]:
    """One sign, factor or offset that turns the right values into the wrong ones."""
    wrong, fmt = found.examples, found.output.format
    usable = np.isfinite(wrong.got) & np.isfinite(wrong.high - wrong.low) & np.isfinite(wrong.reference)
    got, reference, half_width = wrong.got[usable], wrong.reference[usable], (wrong.high - wrong.low)[usable] / 2
    if usable.mean() < _MOST or len(np.unique(reference)) < _FEWEST_FITTED:
        return []
    if found.count < _LEAST_FITTED_SHARE * found.output.size:  # A fault in one place may fit by chance.
        return []
    error = got - reference
    typical_error = np.median(abs(error))
    # If only the largest errors are beyond their bounds, those look alike whatever made them.
    if 2 * found.count < found.output.size and typical_error < 3 * np.median(half_width):
        return []
    half_step = 0.5 if fmt.is_integer else fmt.roundoff * abs(got) + fmt.smallest

    def miss(factor: float, offset: float) -> float:
        """The median distance of a prediction from the wrong values, or Inf if it does not explain them."""
        misses = abs(factor * reference + offset - got)
        fits = (misses <= 2 * (max(abs(factor), 1) * half_width + half_step)).mean() >= _MOST
        return float(np.median(misses)) if fits and np.median(misses) < typical_error / 4 else math.inf

    if miss(-1, 0) < math.inf:
        return [Cause.named("the signs are flipped")]
    factor, offset = float(np.median((got / reference)[reference != 0])), float(np.median(error))
    # Cheaper arithmetic costs a few steps of the output's type, and is better named by its declaration.
    is_cheap = not fmt.is_integer and -_MOST_LOST * fmt.roundoff < factor - 1 < 0
    factor_miss, offset_miss = miss(factor, 0) if factor else math.inf, miss(1, offset)
    if 2 * offset_miss < factor_miss:
        return [_offset(offset)]
    return [_perhaps_rounded_factor(factor, fmt)] if factor_miss < math.inf and not is_cheap else []
