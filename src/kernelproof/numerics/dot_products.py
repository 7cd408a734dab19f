"""The right value of alpha·Σa·b + beta·c + bias, and its bound. Matmuls and convolutions are made of these.

docs/explanation/bounds.md explains the terms of the bound, and docs/explanation/measurements.md has the margins over
correct kernels.
"""

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Arrays, Math, elementwise
from kernelproof.numerics.bounds import MOST_SPLITS, Summation, one_sided_part, running_size, summation_error
from kernelproof.numerics.formats import F32, F64, I32, Format
from kernelproof.numerics.intervals import OR_NAN, Estimate

_TF32_LOSS = 2.0**-9  # Of one product, when both factors are truncated to 11 bits.
_FAST_ACCUMULATOR = replace(F32, name="a 14-bit accumulator", precision=14)  # As in the FP8 units of Ada and Hopper.
_PROMOTION_TERMS = 128  # After so many, a kernel moves an FP8 unit's sum to f32.
_SIGMAS = 8  # A sum of random signs strays this many deviations once in 10^15.


@dataclass(frozen=True)
class Arithmetic:
    """The types and factors with which a kernel says that it computes its dot products."""

    dtypes: tuple[Format, Format]
    out: Format
    acc: Format
    partials: Format
    tf32: bool = False
    may_flush: bool = False
    may_truncate: bool = False  # In the cast to an output's type.
    alpha: float = 1.0
    beta: float = 0.0
    fast_acc: bool = False  # FP8 products are added in the matrix unit alone.
    scaled_inputs: int = 0  # How many of the two have scales.
    may_keep_inf: bool = False  # In a saturating cast to an output's type.

    @property
    def is_integer(self) -> bool:
        return self.dtypes[0].is_integer

    @property
    def is_fp8(self) -> bool:
        return self.dtypes[0].kind == self.dtypes[1].kind == "f8"

    @property
    def working(self) -> Format:
        """The type that an epilogue computes in."""
        return F64 if self.acc is F64 else F32

    @property
    def narrowest(self) -> Format:
        """The least precise type that a sum passes through."""
        accumulator = _FAST_ACCUMULATOR if self.fast_acc else self.acc
        return self.partials if self.partials.precision < accumulator.precision else accumulator


class MatrixUnits(NamedTuple):
    """What the chip adds products on."""

    truncate: bool = False
    fp8_bits: int = F32.precision  # The significant bits that they keep of a sum of FP8 products.
    flushes: tuple[str, ...] = ()  # The kinds of input whose subnormals they take for zero.


class Terms(NamedTuple):
    """What the bound needs to know about the terms t = a·b of each output.

    Only `total` must take in the terms that are not finite. `moments` leaves them out of the other two sums.
    """

    total: Array  # Σ t
    squares: Array  # Σ t²
    magnitude: Array  # Σ |t|
    exponent: Array | None = None  # The true terms are t·2^exponent, which keeps t² within the range of fp64.
    one_sided: Array | None = None  # How much of the magnitude may add up without cancelling, if the data shows it.
    underflow: Array | None = None  # How much of the magnitude may be lost with subnormal factors.


class _Model(NamedTuple):
    """The numbers of one problem's bound. None leaves a term out."""

    alpha: Array | None
    beta: Array
    largest_factor: Array  # By which a partial sum may be multiplied: alpha, or 1 if a kernel applies alpha last.
    ceiling: Array  # Above this, a partial sum overflows.
    summations: tuple[Summation, ...]
    tf32_loss: Array | None
    floor: Array  # What underflow may cost in all.
    integer_error: Array | None  # Of the epilogue that follows an exact sum.


class _Exactness(NamedTuple):
    """When a sum of whole numbers has no rounding error at all."""

    alpha_grain: Array
    addend_grain: Array
    most_steps: Array
    least_step: Array


def default_accumulator(dtype: Format) -> Format:
    if dtype.is_integer:
        return I32
    return F64 if dtype is F64 else F32


def may_hide_terms(count: int, partials: Format) -> bool:
    """Whether sums of so many small integers may outgrow a type, so that its rounding looks like a lost term."""
    return 2.5 * _SIGMAS * math.sqrt(count) > 1 << partials.precision  # A product of ±1 or ±2 deviates by 2.5.


def grain(value: float) -> float:
    """The largest power of two that divides a number; Inf for zero."""
    numerator, denominator = value.as_integer_ratio()
    return (numerator & -numerator) / denominator if numerator else math.inf


def moments(xp: Math, value: Array) -> Array:
    """What one factor of a term adds to the first three fields of `Terms`."""
    finite = xp.finite_or_zero(value)
    return [value, finite * finite, abs(finite)]


def estimate_dot_products(
    xp: Arrays,
    terms: Terms,
    count: int,
    arithmetic: Arithmetic,
    units: MatrixUnits,
    *,
    whole_numbers: bool,
    c: Array | None = None,
    c_grain: float = 1.0,
    bias: Array | None = None,
    signs: Array | None = None,
    copies: float = 1.0,
) -> Estimate:
    """Solve and bound alpha·signs·Σt + beta·c + bias, for sums of `count` terms in a random order.

    With `whole_numbers`, the terms and the bias are whole, and `c` holds multiples of `c_grain`. Each distinct term
    occurs `copies` times.
    """
    exactness = None
    if whole_numbers:
        exact_in = F32 if arithmetic.is_integer else arithmetic.narrowest
        addend_grain = min(c_grain * grain(arithmetic.beta), math.inf if bias is None else 1.0)
        exactness = _Exactness(grain(arithmetic.alpha), addend_grain, 2.0**exact_in.precision, exact_in.smallest)
    model = _model(arithmetic, count, units, copies)
    return _estimate(xp, terms, c if arithmetic.beta else None, bias, signs, model, exactness, out=arithmetic.out)


@functools.lru_cache(1024)
def _model(arithmetic: Arithmetic, count: int, units: MatrixUnits, copies: float) -> _Model:
    alpha, narrowest = arithmetic.alpha, arithmetic.narrowest
    largest_factor = max(1.0, abs(alpha))
    ceiling = min(arithmetic.acc.largest, arithmetic.partials.largest)
    if arithmetic.acc is I32:
        # Alpha and beta are applied in i32 for an i32 output, and otherwise in f32.
        steps = 0 if arithmetic.out is I32 else 4 + 2 * arithmetic.scaled_inputs
        return _Model(alpha or None, arithmetic.beta, largest_factor, ceiling, (), None, 0.0, steps * F32.roundoff)
    only_splits_are_narrow = narrowest is arithmetic.partials and narrowest is not arithmetic.acc
    steps = min(count, MOST_SPLITS) if only_splits_are_narrow else count
    lost = narrowest.smallest_normal if arithmetic.may_flush else narrowest.smallest
    return _Model(
        alpha or None,
        arithmetic.beta,
        largest_factor,
        ceiling,
        _summations(arithmetic, count, units, copies),
        _TF32_LOSS if arithmetic.tf32 else None,
        4 * (steps + 2) * largest_factor * lost,
        None,
    )


def _summations(arithmetic: Arithmetic, count: int, units: MatrixUnits, copies: float) -> tuple[Summation, ...]:
    """Each way in which the terms are added on their way to the result."""

    def summation(roundoff: float, steps: int, drift: float = 0.0) -> Summation:
        return Summation.of(roundoff, steps, drift=drift, copies=copies if steps == count else 1.0)

    # Matrix units truncate after every few products, so their errors share a sign and grow with K, not with its root.
    drift = 0.0
    if units.truncate and arithmetic.acc is F32:
        if arithmetic.tf32:
            drift = 1 / 10
        elif max(fmt.itemsize for fmt in arithmetic.dtypes) <= 2:
            drift = 1 / 20
    summations = [summation(arithmetic.acc.roundoff, count, drift)]
    if arithmetic.fast_acc:
        summations.append(summation(_FAST_ACCUMULATOR.roundoff, count, 1 / 64))
    elif arithmetic.is_fp8 and units.fp8_bits < F32.precision:
        # Half, since a unit rounds once for 16 or 32 terms. More would let a long, unpromoted sum pass.
        summations.append(summation(2.0**-units.fp8_bits / 2, min(count, _PROMOTION_TERMS), 1 / 64))
    if arithmetic.partials is not arithmetic.acc:
        summations.append(summation(arithmetic.partials.roundoff, min(count, MOST_SPLITS)))
    return tuple(summations)


@elementwise
def _estimate(
    xp: Math,
    terms: Terms,
    c: Array | None,
    bias: Array | None,
    signs: Array | None,
    model: _Model,
    exactness: _Exactness | None,
    *,
    out: Format,
) -> Estimate:
    norm = xp.sqrt(terms.squares)
    one_sided = one_sided_part(xp, terms.total, norm)
    if terms.one_sided is not None:
        one_sided = xp.maximum(one_sided, terms.one_sided)
    # No partial sum is larger than this, in any order that does not look at the data.
    reach = xp.minimum(terms.magnitude, abs(terms.total) + _SIGMAS * norm + one_sided)

    addend = addend_size = 0.0 * model.beta
    for part in (None if c is None else model.beta * c, bias):
        if part is not None:
            addend, addend_size = addend + part, addend_size + abs(part)

    if model.integer_error is None:
        bound = _rounding_error(xp, terms, norm, one_sided, addend_size, model)
        undefined = _depends_on_order(xp, terms, reach, addend, model, out)
    else:
        bound = model.integer_error * (abs(_scaled(xp, terms, model.alpha, terms.total)) + addend_size)
        undefined = (model.largest_factor * reach + abs(addend) if out is I32 else reach) > model.ceiling

    if exactness is not None:
        unit = _scaled(xp, terms, 1.0, 1.0 + 0.0 * model.beta)
        step = xp.minimum(unit * exactness.alpha_grain, exactness.addend_grain)
        steps = xp.maximum((abs(_scaled(xp, terms, model.alpha, reach)) + addend_size) / step, reach)
        is_exact = (steps <= exactness.most_steps) & (xp.minimum(step, unit) >= exactness.least_step)
        bound = xp.where(is_exact, 0.0, bound)

    product = _scaled(xp, terms, model.alpha, terms.total)
    reference = (product if signs is None else product * signs) + addend
    of_infinity = xp.where(_may_cancel_infinity(xp, terms, norm, addend, model), OR_NAN, 0.0)
    return Estimate(reference, xp.where(xp.isfinite(reference), bound, of_infinity), undefined)


def _scaled(xp: Math, terms: Terms, factor: Array | None, value: Array) -> Array:
    """Multiply a sum by a factor, at its true scale. As in BLAS, an alpha of zero gives zero even for NaN."""
    if factor is None:
        return 0.0 * xp.finite_or_zero(value)
    return factor * value if terms.exponent is None else xp.ldexp(factor * value, terms.exponent)


def _rounding_error(xp: Math, terms: Terms, norm: Array, one_sided: Array, addend_size: Array, model: _Model) -> Array:
    total, norm, magnitude, one_sided = (
        abs(_scaled(xp, terms, model.alpha, part)) for part in (terms.total, norm, terms.magnitude, one_sided)
    )
    running, everything = running_size(total, norm) + 10 * addend_size, magnitude + addend_size
    bound = xp.where(everything > 0, model.floor, 0.0)
    for summation in model.summations:
        bound = bound + summation_error(xp, summation, running, one_sided, everything)
    if model.tf32_loss is not None:
        bound = bound + model.tf32_loss * xp.minimum(3.5 * norm + 1.5 * total + one_sided, magnitude)
    if terms.underflow is not None:
        bound = bound + abs(_scaled(xp, terms, model.alpha, terms.underflow))
    return bound


def _depends_on_order(xp: Math, terms: Terms, reach: Array, addend: Array, model: _Model, out: Format) -> Array:
    """Where a partial sum may overflow, so that correct kernels may differ in any way."""
    factor = None if model.alpha is None else model.largest_factor
    peak = _scaled(xp, terms, factor, reach) + xp.finite_or_zero(abs(addend))
    overflows = xp.isfinite(terms.total) & (peak > model.ceiling)
    if model.alpha is None or not out.has_inf:
        return overflows
    # Terms of one sign give Inf in any order, if they do against an addend of the other sign.
    is_certain = (terms.magnitude == abs(terms.total)) & xp.isfinite(addend) & (abs(model.alpha) >= 1)
    unscaled, scaled = (abs(_scaled(xp, terms, each, terms.total)) for each in (1.0, model.alpha))
    for value in (unscaled, abs(scaled - abs(addend))):
        is_certain = is_certain & (value >= out.overflow_threshold)
    return overflows & ~is_certain


def _may_cancel_infinity(xp: Math, terms: Terms, norm: Array, addend: Array, model: _Model) -> Array:
    """Where one term is infinite and the others may overflow to the opposite Inf, which makes the sum NaN."""
    lean = 0.0 if terms.one_sided is None else terms.one_sided
    reach = xp.finite_or_zero(xp.minimum(terms.magnitude, _SIGMAS * norm + lean))
    peak = _scaled(xp, terms, model.largest_factor, reach) + xp.finite_or_zero(abs(addend))
    return (abs(terms.total) == math.inf) & (peak > model.ceiling)
