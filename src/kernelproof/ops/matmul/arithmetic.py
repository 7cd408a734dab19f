"""The arithmetic that a matmul declares, and the range of results that it allows.

docs/method.md derives the terms of the bound, and gives the margins that were measured.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from kernelproof.errors import InputError
from kernelproof.numerics.formats import BF16, F16, F32, F64, I8, I32, Floats, Format
from kernelproof.numerics.intervals import Estimate, Intervals, allow
from kernelproof.ops.matmul.scaling import Scaling
from kernelproof.ops.values import spell
from kernelproof.targets.blas import reference_threads

_MOST_SPLITS = 32  # Parts of K whose sums a kernel may round to `partials`.
_TF32_LOSS = 2.0**-9  # Of one product, when both factors are truncated to 11 bits.
_FAST = replace(F32, name="a 14-bit accumulator", precision=14)  # As in the FP8 units of Ada and Hopper.
_PROMOTION = 128  # Terms after which a kernel moves an FP8 unit's sum to f32.
_FEWEST_SHARED_TERMS = 1 << 27
_SIGMAS = 8  # A sum of random signs strays this many deviations once in 10^15.


@dataclass(frozen=True, slots=True)
class Arithmetic:
    dtype: Format
    out: Format
    acc: Format
    partials: Format
    tf32: bool = False
    may_flush: bool = False
    alpha: float = 1.0
    beta: float = 0.0
    dtype_b: Format | None = None  # If it is not A's.
    fast_acc: bool = False  # FP8 products are added in the matrix unit alone.
    saturate: bool = False
    scalings: tuple[Scaling, Scaling] = (Scaling(), Scaling())

    def __post_init__(self) -> None:
        dtype = self.dtype
        if dtype is I32:
            raise InputError("dtype=i32 is an output type only; for integer inputs give dtype=i8")
        if self.dtype_b and (dtype.is_integer or self.dtype_b.is_integer or F64 in self.dtypes):
            raise InputError(f"dtype={dtype} does not go with dtype_b={self.dtype_b}; mix floating types up to f32")
        outs = self.out in (I32, I8, F32, F16, BF16) if dtype.is_integer else self.out.has_nan
        if not outs:
            usual = "i32, i8, f32, f16 or bf16" if dtype.is_integer else "f64, f32, f16, bf16 or an FP8 type"
            raise InputError(f"out={self.out} does not go with dtype={dtype}; give {usual}")
        accs = (
            [I32]
            if dtype.is_integer
            else [
                fmt for fmt in dict.fromkeys((dtype, F32, F64)) if fmt.itemsize > 1 and all(map(fmt.holds, self.dtypes))
            ]
        )
        if self.acc not in accs:
            raise InputError(f"acc={self.acc} cannot add {dtype} values; give {' or '.join(map(str, accs))}")
        if self.partials not in (self.acc, self.acc if dtype.is_integer else self.out):
            raise InputError(f"partials={self.partials} must be the accumulator's type or a floating output's type")
        if self.tf32 and {*self.dtypes, self.acc} != {F32}:
            raise InputError("tf32=1 needs f32 inputs and an f32 accumulator; leave it out, or give dtype=f32")
        for key, value in (("alpha", self.alpha), ("beta", self.beta)):
            if self.out is I32 and not (value.is_integer() and abs(value) < 2**31):
                raise InputError(f"{key}={spell(value)} is not an i32, as out=i32 needs; give one, or out=f32")
        if self.fast_acc and not (self.is_fp8 and self.acc is F32):
            raise InputError("fast_acc=1 is for FP8 inputs; leave it out, or declare acc=")
        if self.saturate and self.out.is_integer:
            raise InputError("an integer output needs no saturate=1; leave it out")
        for side, fmt, scaling in zip("AB", self.dtypes, self.scalings, strict=True):
            if scaling.scales and (self.out is I32 or (fmt.is_integer and scaling.block)):
                raise InputError("i8 takes scales for each tensor or row, with an output other than i32")
            if scaling.swizzle != "none" and scaling.mode not in ("mx", "nvfp4"):
                raise InputError(f"swizzle= is for mx and nvfp4 scales, and {side} has none; leave it out")

    @property
    def dtypes(self) -> tuple[Format, Format]:
        return self.dtype, self.dtype_b or self.dtype

    @property
    def is_fp8(self) -> bool:
        return all(fmt.kind == "f8" for fmt in self.dtypes)

    @property
    def working(self) -> Format:
        """The type that an epilogue computes in."""
        return F64 if self.acc is F64 else F32

    @property
    def narrowest(self) -> Format:
        """The least precise type that a sum passes through."""
        return min(_FAST if self.fast_acc else self.acc, self.partials, key=lambda fmt: fmt.precision)


def default_accumulator(dtype: Format) -> Format:
    return I32 if dtype.is_integer else F64 if dtype is F64 else F32


def quantum(value: float) -> float:
    """The largest power of two that divides a number; Inf for zero."""
    numerator, denominator = value.as_integer_ratio()
    return (numerator & -numerator) / denominator if numerator else math.inf


@dataclass(frozen=True, slots=True)
class Sums:
    """What the bound needs to know about the terms t = a·b of each output."""

    count: int  # K.
    total: Floats  # Σ t
    norm: Floats  # sqrt(Σ t²)
    magnitude: Floats  # Σ |t|
    one_sided: Floats  # How much of the magnitude may add up without cancelling.
    exponent: NDArray[np.int32]  # The true terms are t·2^exponent, which keeps t² within the range of f64.
    integers: bool  # Every t is a whole number.
    underflow: Floats | None = None  # How much of the magnitude may be lost with subnormal factors.
    copies: float = 1.0  # How often each distinct term occurs. Its copies may all round the same way.

    @classmethod
    def of(cls, blocks: Iterable[tuple[Floats, Floats]], exponent: NDArray[np.int32], *, integers: bool) -> "Sums":
        """Add up blocks of K, each given as rows × K and columns × K. The order of the terms must be random.

        Blocks in f32 are added in f32, but for the total of terms that are not whole.
        """
        count = 0
        total, squares, magnitude = np.zeros((3, *exponent.shape))
        with np.errstate(all="ignore"):
            for a, b in blocks:
                count += a.shape[1]
                # Waking threads for a small product costs more than it saves, and far more on a busy host.
                with reference_threads(most=1 if a.size * len(b) < _FEWEST_SHARED_TERMS else None):
                    total += a @ b.T if integers else np.matmul(a, b.T, dtype=np.float64)
                    squares += (a * a) @ (b * b).T
                    magnitude += abs(a) @ abs(b).T
            norm = np.sqrt(squares)
            return cls(count, total, norm, magnitude, np.maximum(abs(total) - 6 * norm, 0), exponent, integers)

    @property
    def nbytes(self) -> int:
        return 5 * self.total.nbytes

    @property
    def reach(self) -> Floats:
        """No partial sum is larger, in any order that does not look at the data."""
        return np.minimum(self.magnitude, abs(self.total) + _SIGMAS * self.norm + self.one_sided)

    def times(self, factor: float, values: Floats) -> Floats:
        """At their true scale. As in BLAS, a factor of zero gives zero even for NaN."""
        if not factor:
            return np.zeros_like(values)
        return np.ldexp(factor * values, self.exponent) if self.exponent.any() else factor * values


@dataclass(frozen=True, slots=True)
class Units:
    """What the chip adds products on."""

    truncate: bool = False
    fp8_bits: int = F32.precision


def right_answers(sums: Sums, c: Floats | None, arithmetic: Arithmetic, units: Units) -> Intervals:
    return rounded(estimate(sums, c, arithmetic, units), arithmetic.out, arithmetic)


def rounded(value: Estimate, fmt: Format, arithmetic: Arithmetic) -> Intervals:
    saturate = arithmetic.saturate if fmt is arithmetic.out else fmt.kind == "f8"
    return allow(
        value.reference, value.bound, fmt, undefined=value.undefined, may_flush=arithmetic.may_flush, saturate=saturate
    )


def estimate(
    sums: Sums,
    c: Floats | None,
    arithmetic: Arithmetic,
    units: Units,
    *,
    c_unit: float = 1.0,
    bias: Floats | None = None,
    signs: Floats | None = None,
) -> Estimate:
    """Of alpha·A·B + beta·C + bias. With `sums.integers`, `bias` is whole, and `c` holds multiples of `c_unit`.

    With `signs`, the table is repeated twice along each axis, and A·B is multiplied by those.
    """
    alpha, beta = arithmetic.alpha, arithmetic.beta
    with np.errstate(all="ignore"):
        addend = beta * c if c is not None and beta else np.zeros_like(sums.total)
        size, grain = abs(addend), c_unit * quantum(beta)
        if bias is not None:
            addend, size, grain = addend + bias, size + abs(bias), min(grain, 1.0)
        if arithmetic.dtype.is_integer:
            # The sum is exact. Alpha and beta are applied in i32 for an i32 output, and otherwise in f32.
            steps = 0 if arithmetic.out is I32 else 4 + 2 * sum(each.scales for each in arithmetic.scalings)
            bound = steps * F32.roundoff * (sums.times(abs(alpha), abs(sums.total)) + size)
            working = F32
        else:
            bound = _rounding_error(sums, size, arithmetic, units)
            working = arithmetic.narrowest
        if sums.integers:
            unit = np.ldexp(1.0, sums.exponent)
            step = np.minimum(unit * quantum(alpha), grain)
            reach = np.maximum((sums.times(abs(alpha), sums.reach) + size) / step, sums.reach)
            bound[(reach <= 2.0**working.precision) & (np.minimum(step, unit) >= working.smallest)] = 0.0
        product, undefined = sums.times(alpha, sums.total), _depends_on_order(sums, addend, arithmetic)
        if signs is not None:
            product, addend = np.tile(product, (2, 2)) * signs, np.tile(addend, (2, 2))
            bound, undefined = np.tile(bound, (2, 2)), np.tile(undefined, (2, 2))
        reference = product + addend
    return Estimate(reference, np.where(np.isfinite(reference), bound, 0.0), undefined)


def _depends_on_order(sums: Sums, addend: Floats, arithmetic: Arithmetic) -> NDArray[np.bool_]:
    """Where a partial sum may overflow, so that correct kernels may differ in any way."""
    alpha = abs(arithmetic.alpha)
    ceiling = min(arithmetic.acc.largest, arithmetic.partials.largest)
    if arithmetic.dtype.is_integer:
        return (max(1, alpha) * sums.reach + abs(addend) if arithmetic.out is I32 else sums.reach) > ceiling
    peak = sums.times(max(1, alpha) if alpha else 0, sums.reach) + np.nan_to_num(abs(addend), posinf=0)
    if not (overflows := np.isfinite(sums.total) & (peak > ceiling)).any():
        return overflows
    # Terms of one sign give Inf in any order, if they do against an addend of the other sign.
    certain = overflows & (sums.magnitude == abs(sums.total)) & np.isfinite(addend) & (alpha >= 1)
    for value in (sums.times(1, sums.total), sums.times(alpha, abs(sums.total)) - abs(addend)):
        certain[certain] = np.isinf(arithmetic.out.round(value[certain]))
    return np.asarray(overflows & ~certain)


def _rounding_error(sums: Sums, addend: Floats, arithmetic: Arithmetic, units: Units) -> Floats:
    count = sums.count
    total, norm, magnitude, one_sided = (
        sums.times(abs(arithmetic.alpha), part) for part in (abs(sums.total), sums.norm, sums.magnitude, sums.one_sided)
    )
    path = 8 * norm + 5 * total + 10 * addend  # A generous size for the running sum.
    everything = magnitude + addend

    def adding(fmt: Format, steps: int, drift_per_step: float = 0.0) -> Floats:
        likely = (
            math.sqrt(steps * (sums.copies if steps == count else 1) + 4) + steps * drift_per_step
        ) * path + 2 * steps * one_sided
        return fmt.roundoff * np.minimum(likely, 4 * (steps + 2) * everything)

    # Matrix units truncate after every few products, so their errors share a sign and grow with K, not with its root.
    drift = 0.0
    if units.truncate and arithmetic.acc is F32:
        drift = 1 / 10 if arithmetic.tf32 else 1 / 20 if max(fmt.itemsize for fmt in arithmetic.dtypes) <= 2 else 0.0
    bound = adding(arithmetic.acc, count, drift)
    if arithmetic.fast_acc:
        bound += adding(_FAST, count, 1 / 64)
    elif arithmetic.is_fp8 and units.fp8_bits < F32.precision:
        # Half, since a unit rounds once for 16 or 32 terms. More would let a long, unpromoted sum pass.
        bound += adding(replace(F32, precision=units.fp8_bits), min(count, _PROMOTION), 1 / 64) / 2
    if arithmetic.partials is not arithmetic.acc:
        bound += adding(arithmetic.partials, min(count, _MOST_SPLITS))
    if arithmetic.tf32:
        bound += _TF32_LOSS * np.minimum(3.5 * norm + 1.5 * total + one_sided, magnitude)
    if sums.underflow is not None:
        bound += sums.times(abs(arithmetic.alpha), sums.underflow)
    narrowest = arithmetic.narrowest
    underflow = narrowest.smallest_normal if arithmetic.may_flush else narrowest.smallest
    steps = min(count, _MOST_SPLITS) if narrowest is arithmetic.partials is not arithmetic.acc else count
    return bound + np.where(everything > 0, 4 * (steps + 2) * max(1, abs(arithmetic.alpha)) * underflow, 0.0)
