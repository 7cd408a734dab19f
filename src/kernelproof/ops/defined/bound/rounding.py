"""What a correct kernel may do to each step of a reference, done at random and a little harder."""

import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.formats import F16, F32, F64, Format
from kernelproof.ops.defined.bound import non_finite
from kernelproof.ops.defined.bound.rounding_plan import RoundingPlan, StepPlan
from kernelproof.ops.defined.spec.inputs import TYPES
from kernelproof.ops.defined.spec.tensors import as_array, as_tensor
from kernelproof.ops.defined.tape import operators
from kernelproof.ops.defined.tape.batching import take_for_all_runs
from kernelproof.ops.defined.tape.memory import Slot
from kernelproof.ops.defined.tape.steps import Step, take_exactly

# In roundoffs. Rounding costs at most one, and a GPU's quick division, exp and rsqrt about four of f32's.
_ROUNDING, _ARITHMETIC = 1.5, 3.0
_LEAN = 0.5  # In roundoffs. torch's kl_div on an H100 shows 0.07 for values near 112.
_TF32 = 2.0**-10
_DRIFT = 1 / 256  # For each term of a sum. Like terms, and units that truncate, make errors share a sign.
_LONG_SUM = 1 << 15
_LONGEST_RUN = 1 << 20  # Of terms that are added one by one. In f32, a longer sum has to be split to be any good.
_LONGEST_ABSORBING = 1 << 17  # Of terms that meet one running sum. From 2^23 on, that would absorb them all.
# A chunked kernel takes a decay as exp of a difference of running sums, and so loses what those sums round away.
_CHUNKED = 64.0
_INTERPOLATION = re.compile(r"upsample_(linear|bilinear|trilinear|bicubic)")  # Forward or backward.
_MOST_POOLED = 1 << 24  # Signs. A larger tensor's are hashed, which takes no memory.
_STARTS = 1 << 14  # Places in a pool of signs from which a step may take its own.
_RUN_STRIDE = 509  # Between the signs of one run and the next. All runs together stay within _STARTS.
_UNDERFLOWING_RUNS = 2
# The numbers of two runs without noise that may lead a batch, and so need no replays of their own.
EXACT_RUN, ROUNDED_RUN = -2, -1


@dataclass(frozen=True, slots=True)
class Declared:
    """The cheaper arithmetic that a problem allows."""

    tf32: bool
    tf32_conv: bool  # In convolutions alone.
    partials: Format | None  # Any step may round to it.
    truncates: bool  # The casts to the outputs' types may.
    flushed_factors: float  # The chip's matrix unit takes a smaller factor of a product for zero.


@dataclass(frozen=True, slots=True)
class _Error:
    """What one tensor may be off by."""

    relative: float = 0.0
    absolute: float = 0.0
    flushed: float = 0.0  # What is smaller may turn into zero.

    @classmethod
    def of_rounding(cls, fmt: Format, times: float = 1.0) -> "_Error":
        below_normal = F16.smallest / 2 if fmt is F16 else 0.0
        return cls(times * _ROUNDING * fmt.roundoff, times * _ROUNDING * below_normal)

    def __add__(self, other: "_Error") -> "_Error":
        return _Error(self.relative + other.relative, self.absolute + other.absolute, max(self.flushed, other.flushed))


@dataclass(frozen=True, slots=True)
class _Errors:
    """What one step may be off by."""

    operands: dict[int, _Error]  # By position among the arguments.
    results: _Error | None
    absorbed: float = 0.0  # A term below this share of its sum is lost, if it comes after the large ones.
    rounded_results: tuple[tuple[int, torch.dtype], ...] = ()  # In a run with real roundings.


def take_quantising(step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Take a step exactly, but for casts to FP8: those are what the reference is for, and no error of it."""
    return _quantised(step, take_exactly(step, arguments, keywords))


def take_rounding(plan: RoundingPlan, step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
    """Take a step exactly, but round its results to the types that they had, and a product's operands as planned."""
    for position, fmt in plan.of(step).factors:
        arguments[position] = arguments[position].to(getattr(torch, fmt.array_name)).double()
    results = take_exactly(step, arguments, keywords)
    for number, dtype in _rounded_results(step):
        results[number] = results[number].to(dtype).to(results[number].dtype)
    return results


class Noise:
    """Takes steps as `Tape.replay` asks, each time with new errors. The first runs also lose small values."""

    def __init__(self, xp: Arrays, key: int, declared: Declared) -> None:
        self._xp, self._key, self.declared = xp, key, declared
        self._errors = functools.cache(functools.partial(_errors, declared=declared))
        self._pool = torch.empty(0)  # Of random signs.
        self._draws, self._first_run = 0, 0
        self._runs: int | None = None
        self.may_meet_non_finite = self.has_long_sum = False

    def begin(self, key: int, first_run: int, runs: int | None) -> None:
        """Prepare for a replay of one run, or of several along a first axis."""
        self._draws, self._first_run, self._runs = key, first_run, runs

    def __call__(self, plan: RoundingPlan, step: Step, arguments: list[Any], keywords: dict[str, Any]) -> list[Any]:
        own_plan = plan.of(step)
        errors = self._errors(step, own_plan)
        if errors.absorbed and self._first_run < _UNDERFLOWING_RUNS:
            arguments[0] = self._without_absorbed_terms(arguments, errors.absorbed)
        exact = take_for_all_runs(step, list(arguments), keywords, self._runs)[0] if own_plan.makes_mask else None
        for position, error in errors.operands.items():
            given = arguments[position]
            if isinstance(given, list):
                arguments[position] = [self._off_by(each, error) for each in given]
            else:
                arguments[position] = self._off_by(given, error)
        for position, fmt in own_plan.factors:
            arguments[position] = self._with_rounded_run(arguments[position], getattr(torch, fmt.array_name))
        results = _quantised(step, take_for_all_runs(step, arguments, keywords, self._runs))
        if self.may_meet_non_finite and self._first_run < _UNDERFLOWING_RUNS:
            results[0] = self._with_other_spread(step, arguments, keywords, results[0])
        if errors.results is not None:
            results = [self._off_by(each, errors.results) if isinstance(each, Tensor) else each for each in results]
            if self.has_long_sum and step.name in operators.APPROXIMATED:
                results[0] = self._leaning(step, results[0])
        if exact is not None:
            results[0] = torch.where((exact == 0) | (exact.abs() == 1), exact, results[0])
        for number, dtype in errors.rounded_results:
            results[number] = self._with_rounded_run(results[number], dtype)
        return results

    def _leaning(self, step: Step, value: Tensor) -> Tensor:
        """Give all values of a run one further error. In a long sum it outlasts those of random sign."""
        most = _LEAN * (F64 if step.operands[0].dtype is torch.float64 else F32).roundoff
        runs = range(self._first_run, self._first_run + (self._runs or 1))
        factors = [1 + (run >= 0) * most * (random.random_key(self._draws, run) / 2**61 - 1) for run in runs]
        if self._runs is None:
            return value * factors[0]
        return value * value.new_tensor(factors).reshape(-1, *[1] * (value.ndim - 1))

    def _with_rounded_run(self, value: Tensor, dtype: torch.dtype) -> Tensor:
        """Round the values of `ROUNDED_RUN`, if this batch has it."""
        if self._first_run > ROUNDED_RUN:
            return value
        value = value if value.stride(0) else value.contiguous()
        rounded = value[ROUNDED_RUN - self._first_run]
        rounded.copy_(rounded.to(dtype))
        return value

    def _with_other_spread(self, step: Step, arguments: list[Any], keywords: dict[str, Any], result: Tensor) -> Tensor:
        """Let NaN and Inf spread through a step as another algorithm would, in the first noisy runs."""

        def take(operands: list[Any]) -> Any:
            return take_for_all_runs(step, [*operands, *arguments[len(operands) :]], keywords, self._runs)[0]

        other = non_finite.taken_otherwise(step, arguments, result, int(self._runs is not None), take)
        if other is None or self._runs is None:
            return result if other is None else other
        first, end = max(-self._first_run, 0), _UNDERFLOWING_RUNS - self._first_run
        return torch.cat([result[:first], other[first:end], result[end:]])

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

    def _off_by(self, value: Tensor, error: _Error) -> Tensor:
        if value.is_complex():
            return torch.view_as_complex(self._off_by(torch.view_as_real(value.resolve_conj()), error))
        if not value.is_floating_point():
            return value
        xp, first_runs = self._xp, None
        if self._first_run < 0 or (error.flushed and self._first_run < _UNDERFLOWING_RUNS):
            run = self._first_run if self._runs is None else Indexes(self._runs, -value.ndim, self._first_run)
            first_runs = (run, error.flushed)
        if self._runs is None and value.numel() > _MOST_POOLED:
            self._draws += 1
            flat, key = as_array(xp, value.reshape(-1)), random.random_key(self._draws)
            noisy = _perturb_by_hash(xp, flat, key, Indexes(len(flat)), error.relative, error.absolute, first_runs)
            return as_tensor(noisy).reshape(value.shape)
        shift = (self._signs(value), error.absolute) if error.absolute else None
        return as_tensor(_perturb(xp, as_array(xp, value), self._signs(value), error.relative, shift, first_runs))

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
def _perturb_by_hash(
    xp: Math,
    value: Array,
    key: Array,
    index: Array,
    relative: Array,
    absolute: Array,
    first_runs: tuple[Array, Array] | None,
) -> Array:
    bits = random.random_bits(xp, key, index)
    sign, other_sign = (xp.where((bits & bit) == 0, -1.0, 1.0) for bit in (1, 2))
    return _perturbed(xp, value, sign, relative, (other_sign, absolute), first_runs)


def _perturbed(
    xp: Math,
    value: Array,
    sign: Array,
    relative: Array,
    shift: tuple[Array, Array] | None,
    first_runs: tuple[Array, Array] | None,
) -> Array:
    noisy = value * (1 + relative * sign)  # As a sum, it would turn Inf into NaN.
    if shift is not None:
        noisy = xp.where(noisy == 0, noisy, noisy + shift[0] * shift[1])
    if first_runs is None:
        return noisy
    run, flushed = first_runs
    return xp.where(run < 0, value, xp.where((run < _UNDERFLOWING_RUNS) & (abs(noisy) < flushed), 0.0, noisy))


_perturb = elementwise(_perturbed)


@elementwise
def _absorb(xp: Math, term: Array, total: Array, run: Array, share: Array) -> Array:
    return xp.where((run >= 0) & (run < _UNDERFLOWING_RUNS) & (abs(term) < share * abs(total)), 0.0, term)


def _errors(step: Step, plan: StepPlan, declared: Declared) -> _Errors:
    """A step's own errors, and those of the roundings that the plan puts before it."""
    own = _own_errors(step, declared, is_last=plan.is_last)
    before = [(position, _Error.of_rounding(fmt)) for position, fmt in plan.factors]
    before += [(position, _Error.of_rounding(fmt, 2 if declared.truncates else 1)) for position, fmt in plan.unrounded]
    if declared.flushed_factors and step.name in operators.PRODUCTS:
        factors = own.operands.keys() - {operators.ADDEND.get(step.name)}
        before += [(position, _Error(flushed=declared.flushed_factors)) for position in factors]
    if plan.is_on_state:
        wide = F64 if step.operands[0].dtype is torch.float64 else F32
        before.append((0, _Error(_CHUNKED * wide.roundoff)))
        before += [(position, _Error(_ROUNDING * _TF32)) for position in (0, 1) if declared.tf32 and wide is F32]
    operands = dict(own.operands)
    for position, error in before:
        operands[position] = operands.get(position, _Error()) + error
    return _Errors(operands, own.results, own.absorbed, _rounded_results(step))


def _rounded_results(step: Step) -> tuple[tuple[int, torch.dtype], ...]:
    """The place and type of each result that may need rounding. An exact step's does, if it brings in a constant."""
    takes_only_floats = all(slot.is_float for slot in step.operands)
    if step.name in ("amax", "amin") or (
        step.name in operators.CASTS and operators.is_exact(step) and takes_only_floats
    ):
        return ()
    return tuple((number, slot.dtype) for number, slot in enumerate(step.results) if slot and slot.is_float)


def _own_errors(step: Step, declared: Declared, *, is_last: bool) -> _Errors:
    name, result = step.name, next((slot for slot in step.results if slot and slot.is_float), None)
    if result is None or result.dtype.itemsize == 1 or operators.is_exact(step):
        return _Errors({}, None)
    if is_last and name in operators.CASTS and step.operands[-1].dtype is not torch.float64:
        return _Errors({}, None)  # A cast from f64 may go by way of f32, and any other has no error but its rounding.
    fmt = TYPES[str(result.dtype.to_real()).removeprefix("torch.")]
    wide = F64 if fmt is F64 else F32
    narrowest = min(fmt, declared.partials or fmt, key=lambda each: each.precision)
    terms = min(all_terms := _terms(step, name, result), _LONGEST_RUN)
    inner = _ARITHMETIC * wide.roundoff * (math.sqrt(terms) + _DRIFT * terms)
    if _INTERPOLATION.match(name):  # Each of its weights is the fraction of a rounded coordinate.
        inner += _ROUNDING * wide.roundoff * max(*result.shape[2:], *step.operands[0].shape[2:])
    rounding = _Error.of_rounding(wide if is_last else narrowest)
    if terms > 1 and declared.partials:
        inner += rounding.relative
    has_tf32 = declared.tf32 or (declared.tf32_conv and name.startswith("convolution"))
    factors = _ROUNDING * _TF32 if has_tf32 and name in operators.PRODUCTS and fmt is F32 else 0.0
    written = {
        at for at, each in enumerate(step.operator._schema.arguments) if each.alias_info and each.alias_info.is_write
    }
    # The errors of two factors show in their product just as its own does.
    is_plain = name in {"mul", "div", *operators.CASTS} and not result.dtype.is_complex
    operands = {
        at: _Error(inner + (rounding.relative if operators.ADDEND.get(name) == at else factors))
        for at, each in enumerate(step.arguments)
        if isinstance(each, Slot) and each.is_float and at not in written and not is_plain
    }
    arithmetic = _Error(inner + factors, inner if name in operators.BY_WAY_OF_ONE else 0.0, 2 * wide.smallest_normal)
    absorbed = 2 * wide.roundoff * min(_LONGEST_ABSORBING / max(all_terms, 1), 1.0)
    return _Errors(operands, arithmetic + rounding, absorbed if name in ("sum", "mean") else 0.0)


def has_long_sum(steps: Iterable[Step]) -> bool:
    """Whether so many terms are added that the errors of random sign leave less than a function's lean does."""
    sums = (step for step in steps if step.name in ("sum", "mean"))
    return any(step.results[0] and _terms(step, step.name, step.results[0]) >= _LONG_SUM for step in sums)


def _terms(step: Step, name: str, result: Slot) -> float:
    """How many values may be summed into one result."""
    shapes = [slot.shape for slot in step.operands]
    if name == "convolution":
        return math.prod(shapes[1]) / min(shapes[1][:2])
    if name.startswith("convolution"):
        grad, weight = shapes[0], shapes[2]
        return max(math.prod(weight) / min(weight[:2]), math.prod(grad) / grad[1])
    if name in operators.PRODUCTS:
        return shapes[-2][-1]
    if operators.is_pointwise(step) or not shapes:
        return 1
    most, count = max(map(math.prod, shapes)), max(math.prod(result.shape), 1)
    if name in operators.SUMS - {"cumsum", "cumprod", "index_add", "index_put", "scatter_add"}:
        return most / count
    if step.operator.namespace == "prims" and most == count:
        return 1
    return max(most / count, *(length for shape in shapes for length in shape), 1)
