"""What a correct kernel may do to each step of a reference, done at random and a little harder."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import F16, F32, F64, Format
from kernelproof.ops.defined.batching import take_for_all_runs
from kernelproof.ops.defined.inputs import TYPES
from kernelproof.ops.defined.memory import Slot
from kernelproof.ops.defined.tape import Step, take_exactly
from kernelproof.ops.defined.tensors import as_array, as_tensor


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These only move or pick values. To leave one out makes the bound wider, never wrong.
_EXACT = _names("""
    abs amax amin aminmax argmax argmin cat ceil clamp clamp_max clamp_min clone constant_pad_nd copysign cummax cummin
    diag_embed embedding empty empty_like empty_permuted empty_strided eq fill flip floor full full_like gather ge gt
    hardtanh hardtanh_backward index index_copy index_fill index_select isinf isnan kthvalue le lift_fresh_copy lt
    masked_fill masked_select max max_pool2d_with_indices max_pool3d_with_indices maximum median min minimum nan_to_num
    ne neg new_empty new_empty_strided new_full new_ones new_zeros ones ones_like relu repeat roll round scalar_tensor
    scatter select_backward select_scatter sgn sign slice_backward slice_scatter sort stack threshold_backward topk tril
    triu trunc unsafe_index unsafe_view where zero zeros zeros_like
""")
_CASTS = _names("to_copy copy convert_element_type copy_to")
# Kernels take these from a result near 1, as in tanh(x) = 2·sigmoid(2x) - 1, so their error does not shrink with them.
_BY_WAY_OF_ONE = _names("cos erf expm1 log1p sin tanh")
_POINTWISE = _BY_WAY_OF_ONE | _names("add div exp exp2 log log2 mul pow reciprocal rsqrt rsub sigmoid sqrt sub")
_SUMS = _names("cumprod cumsum index_add index_put mean prod scatter_add sum var")
_ADDEND = {"addmm": 0, "addmv": 0, "baddbmm": 0, "convolution": 2}  # Libraries add it to a rounded product.
_PRODUCTS = frozenset(_ADDEND) | _names("bmm convolution_backward dot mm mv")

# In roundoffs. Rounding costs at most one, and a GPU's quick division, exp and rsqrt about four of f32's.
_ROUNDING, _ARITHMETIC = 1.5, 3.0
_TF32 = 2.0**-10
_DRIFT = 1 / 256  # For each term of a sum. Like terms, and units that truncate, make errors share a sign.
_STARTS = 1 << 14  # Places in a pool of signs from which a step may take its own.
_RUN_STRIDE = 509  # Between the signs of one run and the next. All runs together stay within _STARTS.
_UNDERFLOWING_RUNS = 2


def is_elementary(name: str) -> bool:
    """Whether we know how an operator rounds. Any other may round inside, in ways that its result does not show."""
    return any(name in names for names in (_EXACT, _CASTS, _POINTWISE, _SUMS, _PRODUCTS))


@dataclass(frozen=True, slots=True)
class Declared:
    """The cheaper arithmetic that a problem allows."""

    tf32: bool
    partials: Format | None  # Any step may round to it.


@dataclass(frozen=True, slots=True)
class _Errors:
    """What one step may be off by."""

    operands: dict[int, float]  # Relative, by position among the arguments.
    relative: float  # Of its results.
    absolute: float
    flushed: float  # What is smaller may turn into zero.
    absorbed: float  # A term below this share of its sum is lost, if it comes after the large ones.


def take_quantising(step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Take a step exactly, but for casts to FP8: those are what the reference is for, and no error of it."""
    return _quantised(step, take_exactly(step, arguments, keywords))


def take_rounding(step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Take a step exactly, and round its results to the types that they had."""
    pairs = zip(step.results, take_exactly(step, arguments, keywords), strict=True)
    return [each.to(slot.dtype).to(each.dtype) if slot and slot.is_float else each for slot, each in pairs]


class Noise:
    """Takes steps as `Tape.replay` asks, each time with new errors. The first runs also lose small values."""

    def __init__(self, xp: Arrays, key: int, declared: Declared) -> None:
        self._xp, self._key = xp, key
        self._errors = functools.cache(functools.partial(_errors, declared=declared))
        self._pool = torch.empty(0)  # Of random signs.
        self._draws, self._first_run = 0, 0
        self._runs: int | None = None

    def begin(self, key: int, first_run: int, runs: int | None) -> None:
        """Prepare for a replay of one run, or of several along a first axis."""
        self._draws, self._first_run, self._runs = key, first_run, runs

    def __call__(self, step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        if (errors := self._errors(step)) is None:
            return _quantised(step, take_for_all_runs(step, arguments, keywords, self._runs))
        if errors.absorbed and self._first_run < _UNDERFLOWING_RUNS:
            arguments[0] = self._without_absorbed_terms(arguments, errors.absorbed)
        for position, size in errors.operands.items():
            arguments[position] = self._off_by(arguments[position], size)
        results = take_for_all_runs(step, arguments, keywords, self._runs)
        return [
            self._off_by(each, errors.relative, errors.absolute, errors.flushed) if slot and slot.is_float else each
            for slot, each in zip(step.results, results, strict=True)
        ]

    def _without_absorbed_terms(self, arguments: list[Any], share: float) -> Tensor:
        terms: Tensor = arguments[0]
        dims = arguments[1] if len(arguments) > 1 and not isinstance(arguments[1], torch.dtype) else None
        if self._runs is None:
            return terms.masked_fill(terms.abs() < share * terms.sum(dims, keepdim=True).abs(), 0)
        if terms.ndim == 1:
            return terms
        total = terms.sum([1 + dim % (terms.ndim - 1) for dim in dims or range(terms.ndim - 1)], keepdim=True)
        xp, run = self._xp, Indexes(self._runs, -terms.ndim, self._first_run)
        return (
            as_tensor(_absorb(xp, as_array(xp, terms), as_array(xp, total), run, share))
            if terms.is_floating_point()
            else terms
        )

    def _off_by(self, value: Tensor, relative: float, absolute: float = 0.0, flushed: float = 0.0) -> Tensor:
        if value.is_complex():
            return torch.view_as_complex(
                self._off_by(torch.view_as_real(value.resolve_conj()), relative, absolute, flushed)
            )
        xp, underflow = self._xp, None
        if flushed and self._first_run < _UNDERFLOWING_RUNS:
            run = self._first_run if self._runs is None else Indexes(self._runs, -value.ndim, self._first_run)
            underflow = (run, flushed)
        shift = (self._signs(value), absolute) if absolute else None
        return as_tensor(_perturb(xp, as_array(xp, value), self._signs(value), relative, shift, underflow))

    def _signs(self, like: Tensor) -> Array:
        """A part of the pool, with the shape of a tensor. Each run's part starts a little after the one before."""
        strides, count = list[int](), 1
        for length in reversed(like.shape if self._runs is None else like.shape[1:]):
            strides.insert(0, count)
            count *= length
        if len(self._pool) < count + 2 * _STARTS:
            self._pool = as_tensor(_random_signs(self._xp, self._key, Indexes(count + 2 * _STARTS)))
        if self._runs is not None:
            strides.insert(0, _RUN_STRIDE)
        self._draws += 1
        return as_array(self._xp, self._pool.as_strided(like.shape, strides, random.random_key(self._draws) % _STARTS))


def _quantised(step: Step, results: list[Any]) -> list[Any]:
    if (slot := step.results[0]) and slot.is_float and slot.dtype.itemsize == 1:
        return [results[0].to(slot.dtype).double(), *results[1:]]
    return results


@elementwise
def _random_signs(xp: Math, key: Array, index: Array) -> Array:
    return xp.where((random.random_bits(xp, key, index) & 1) == 1, -1.0, 1.0)


@elementwise
def _perturb(
    xp: Math,
    value: Array,
    sign: Array,
    relative: Array,
    shift: tuple[Array, Array] | None,
    underflow: tuple[Array, Array] | None,
) -> Array:
    value = value * (1 + relative * sign)  # As a sum, it would turn Inf into NaN.
    if shift is not None:
        value = xp.where(value == 0, value, value + shift[0] * shift[1])
    if underflow is not None:
        run, flushed = underflow
        value = xp.where((run < _UNDERFLOWING_RUNS) & (abs(value) < flushed), 0.0, value)
    return value


@elementwise
def _absorb(xp: Math, term: Array, total: Array, run: Array, share: Array) -> Array:
    return xp.where((run < _UNDERFLOWING_RUNS) & (abs(term) < share * abs(total)), 0.0, term)


def _errors(step: Step, declared: Declared) -> _Errors | None:
    name, result = step.name, next((slot for slot in step.results if slot and slot.is_float), None)
    if result is None or name in _EXACT or result.dtype.itemsize == 1:
        return None
    fmt = TYPES[str(result.dtype.to_real()).removeprefix("torch.")]
    if name in _CASTS and _holds(result, step.operands[-1]):
        return None
    wide = F64 if fmt is F64 else F32
    narrowest = min(fmt, declared.partials or fmt, key=lambda each: each.precision)
    terms = _terms(step, name, result)
    inner = _ARITHMETIC * wide.roundoff * (math.sqrt(terms) + _DRIFT * terms)
    rounding = _ROUNDING * narrowest.roundoff
    if terms > 1 and declared.partials:
        inner += rounding
    factors = _ROUNDING * _TF32 if declared.tf32 and name in _PRODUCTS and fmt is F32 else 0.0
    written = {
        at for at, each in enumerate(step.operator._schema.arguments) if each.alias_info and each.alias_info.is_write
    }
    # The errors of two factors show in their product just as its own does.
    is_plain = name in {"mul", "div", *_CASTS} and not result.dtype.is_complex
    operands = {
        at: inner + (rounding if _ADDEND.get(name) == at else factors)
        for at, each in enumerate(step.arguments)
        if isinstance(each, Slot) and each.is_float and at not in written and not is_plain
    }
    absolute = inner if name in _BY_WAY_OF_ONE else 0.0
    if narrowest is F16:
        absolute += _ROUNDING * F16.smallest / 2
    absorbed = 2 * wide.roundoff if name in ("sum", "mean") else 0.0
    return _Errors(operands, inner + rounding + factors, absolute, 2 * wide.smallest_normal, absorbed)


def _holds(target: Slot, source: Slot) -> bool:
    return not source.is_float or target.dtype == source.dtype or target.dtype.itemsize > source.dtype.itemsize


def _terms(step: Step, name: str, result: Slot) -> float:
    """How many values may be summed into one result."""
    shapes = [slot.shape for slot in step.operands]
    if name == "convolution":
        return math.prod(shapes[1]) / min(shapes[1][:2])
    if name.startswith("convolution"):
        grad, weight = shapes[0], shapes[2]
        return max(math.prod(weight) / min(weight[:2]), math.prod(grad) / grad[1])
    if name in _PRODUCTS:
        return shapes[-2][-1]
    if name in _POINTWISE | _CASTS or torch.Tag.pointwise in step.operator.tags or not shapes:
        return 1
    most, count = max(map(math.prod, shapes)), max(math.prod(result.shape), 1)
    if name in _SUMS - {"cumsum", "cumprod", "index_add", "index_put", "scatter_add"}:
        return most / count
    if step.operator.namespace == "prims" and most == count:
        return 1
    return max(most / count, *(length for shape in shapes for length in shape), 1)
