"""What a correct kernel may do to each step of a reference, done at random and a little harder."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kernelproof.numerics.formats import F16, F32, F64, Format
from kernelproof.ops.defined.inputs import TYPES
from kernelproof.ops.defined.tape import Slot, Step, name_of, take_exactly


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
_ONE = torch.ones((), dtype=torch.float64)


def is_elementary(name: str) -> bool:
    """Any other operator may round inside, in ways that its result does not show."""
    return any(name in names for names in (_EXACT, _CASTS, _POINTWISE, _SUMS, _PRODUCTS))


@dataclass(frozen=True, slots=True)
class Arithmetic:
    tf32: bool
    partials: Format | None  # Any step may round to it.


@dataclass(frozen=True, slots=True)
class _Errors:
    operands: dict[int, float]  # Relative, by position among the arguments.
    relative: float  # Of its results, as is the next.
    absolute: float
    flushed: float  # What is smaller may turn into zero.
    absorbed: float  # A term below this share of its sum is lost, if it comes after the large ones.


def take_quantising(step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Exact, but for casts to FP8: those are what the reference is for, and no error of it."""
    results = take_exactly(step, arguments, keywords)
    if (slot := step.results[0]) and slot.is_float and slot.dtype.itemsize == 1:
        return [results[0].to(slot.dtype).double(), *results[1:]]
    return results


class Noise:
    """Takes steps as `Tape.replay` asks, each time with new errors."""

    def __init__(self, rng: np.random.Generator, arithmetic: Arithmetic) -> None:
        self._rng = rng
        self._errors = functools.cache(functools.partial(_errors, arithmetic=arithmetic))
        self._pool = torch.empty(0)
        self.underflows = False  # Whether small values are lost, too.

    def __call__(self, step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        if (errors := self._errors(step)) is None:
            return take_quantising(step, arguments, keywords)
        if self.underflows and errors.absorbed:
            terms, dims = arguments[0], arguments[1] if arguments[1:] else None
            arguments[0] = terms.masked_fill(terms.abs() < errors.absorbed * terms.sum(dims, keepdim=True).abs(), 0)
        for position, size in errors.operands.items():
            arguments[position] = self._off_by(arguments[position], size)
        results = take_exactly(step, arguments, keywords)
        return [
            self._rounded(each, errors) if slot and slot.is_float else each
            for slot, each in zip(step.results, results, strict=True)
        ]

    def _rounded(self, value: Tensor, errors: _Errors) -> Tensor:
        value = self._off_by(value, errors.relative)
        if errors.absolute:
            value.addcmul_(value.sgn(), self._signs(value), value=errors.absolute)
        return value.masked_fill_(value.abs() < errors.flushed, 0) if self.underflows else value

    def _off_by(self, value: Tensor, size: float) -> Tensor:
        if value.is_complex():
            return torch.view_as_complex(self._off_by(torch.view_as_real(value.resolve_conj()), size))
        return torch.add(_ONE, self._signs(value), alpha=size).mul_(value)  # As a sum, it would turn Inf into NaN.

    def _signs(self, like: Tensor) -> Tensor:
        count, start = like.numel(), int(self._rng.integers(_STARTS))
        if len(self._pool) < count + _STARTS:
            self._pool = torch.from_numpy(self._rng.integers(2, size=count + _STARTS, dtype=np.int8) * 2.0 - 1)
        return self._pool[start : start + count].view(like.shape)


def _errors(step: Step, arithmetic: Arithmetic) -> _Errors | None:
    name, result = name_of(step.operator), next((slot for slot in step.results if slot and slot.is_float), None)
    if result is None or name in _EXACT or result.dtype.itemsize == 1:
        return None
    fmt = TYPES[str(result.dtype.to_real()).removeprefix("torch.")]
    if name in _CASTS and _holds(result, step.operands[-1]):
        return None
    wide = F64 if fmt is F64 else F32
    narrowest = min(fmt, arithmetic.partials or fmt, key=lambda each: each.precision)
    terms = _terms(step, name, result)
    inner = _ARITHMETIC * wide.roundoff * (math.sqrt(terms) + _DRIFT * terms)
    rounding = _ROUNDING * narrowest.roundoff
    if terms > 1 and arithmetic.partials:
        inner += rounding
    factors = _ROUNDING * _TF32 * (arithmetic.tf32 and name in _PRODUCTS and fmt is F32)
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
    absolute = inner * (name in _BY_WAY_OF_ONE) + _ROUNDING * F16.smallest / 2 * (narrowest is F16)
    absorbed = 2 * wide.roundoff * (name in ("sum", "mean"))
    return _Errors(operands, inner + rounding + factors, absolute, 2 * wide.smallest_normal, absorbed)


def _holds(target: Slot, source: Slot) -> bool:
    return not source.is_float or target.dtype == source.dtype or target.dtype.itemsize > source.dtype.itemsize


def _terms(step: Step, name: str, result: Slot) -> float:
    """How many values may be summed into one result."""
    shapes = [slot.shape for slot in step.operands]
    if name.startswith("convolution"):
        weight = shapes[1 + (name != "convolution")]
        return max(math.prod(weight) / min(weight[:2]), math.prod(shapes[0]) / shapes[0][1] * (name != "convolution"))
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
