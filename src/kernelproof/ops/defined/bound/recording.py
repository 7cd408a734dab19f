"""Solve a small problem in fp64, and estimate for each value how far a correct kernel may be from it."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.formats import BF16, F16, F32, F64, Format
from kernelproof.numerics.intervals import Estimate
from kernelproof.numerics.spread import Spread
from kernelproof.ops.defined.bound import non_finite, ranking, unspecified
from kernelproof.ops.defined.bound.distances import distance, error_before_cast
from kernelproof.ops.defined.bound.rounding import (
    EXACT_RUN,
    ROUNDED_RUN,
    Noise,
    has_long_sum,
    take_quantising,
    take_rounding,
)
from kernelproof.ops.defined.bound.rounding_plan import RoundingPlan
from kernelproof.ops.defined.bound.scatter import Scatter
from kernelproof.ops.defined.draws.distributions import INF, NAN
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.definition import Definition
from kernelproof.ops.defined.spec.inputs import Input
from kernelproof.ops.defined.spec.tensors import as_array, as_floats, as_tensor, typed_tensor
from kernelproof.ops.defined.tape import states, unread
from kernelproof.ops.defined.tape.memory import Slot, widened
from kernelproof.ops.defined.tape.operators import PRODUCTS, is_elementary
from kernelproof.ops.defined.tape.steps import SizeChanged, Take, Tape

ANY_NUMBER = 2.0**900  # A bound that stays finite in a sum over all copies.
_NOISY_RUNS = 24  # Two errors that cancel in all of them leave a bound too tight, so there must be many.
_SIGNED_RUNS = 6
_FEW_RUNS, _OWN_OF_FEW = 3, 2.0  # Of a heavy problem, whose values' own errors count so many times.
_MOST_WORK, _MOST_STEPS = 1 << 26, 1 << 9
_VALUES_PER_STEP = 1 << 13
_POSITIONS = ("arange", "iota", "linspace", "eye", "tril", "triu")
_GPU_ROOM = 8  # Times the working memory, for one tensor of a batch of runs.
_SPREAD, _RERUN, _FLOOR = 1.5, 2.0, 2.0  # Times the noise's worst, the working precision's error, and the roundoff.
_UNDERFLOW = 2.0**10  # Times the smallest normal f32.

_Batch = tuple[int | None, list[Array]]  # How many runs lie along the first axis of each result, if it has that axis.


@dataclass(frozen=True, slots=True)
class SmallProblem:
    """The values that a reference is run on, in fp64."""

    definition: Definition
    inputs: tuple[Input, ...]
    values: Mapping[str, Array]
    grads: Mapping[str, tuple[Array, Format]]  # By output.
    differentiated: tuple[str, ...]

    @property
    def arrays(self) -> list[Array]:
        return [*(self.values[each.name] for each in self.inputs), *(grad for grad, _ in self.grads.values())]

    def tensors(self) -> list[Tensor]:
        """New tensors for `arrays`, in the types that the reference takes."""
        formats = [*(each.format for each in self.inputs), *(fmt for _, fmt in self.grads.values())]
        return list(map(typed_tensor, self.arrays, formats))

    def run(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The outputs, and then the gradients."""
        inputs = {each.name: tensor for each, tensor in zip(self.inputs, tensors, strict=False)}
        ran = reference.run(self.definition, inputs, self.differentiated)
        grads = dict(zip(self.grads, tensors[len(inputs) :], strict=True))
        gradients = reference.gradients(ran, grads, self.differentiated) if self.differentiated else []
        return [*ran.outputs.values(), *gradients]


class Recording:
    """The steps that a reference took on one small problem. Unless `depends_on_values`, they serve any other values."""

    def __init__(self, xp: Arrays, small: SmallProblem) -> None:
        tensors = small.tensors()
        self._xp, self._device = xp, tensors[0].device
        self._tape = Tape(self._device, is_elementary)
        self._given = list(map(self._tape.input, tensors))
        with _plain_operators(), _without_fused_rnn(small.definition), self._tape:
            results = small.run(tensors)
        self._wanted = list(map(self._tape.slot, results))
        self._formats = list(map(reference.format_of, results))
        self._tape.finish()
        self._plans: dict[bool, RoundingPlan] = {}  # By whether `partials` is declared.
        steps = self._tape.steps
        if drawing := next((step for step in steps if torch.Tag.nondeterministic_seeded in step.operator.tags), None):
            raise InputError(
                f"it draws random numbers in {drawing.part_of or drawing.name}, and so gives two results for the same "
                "inputs; make them an input, or turn dropout off, as a module's eval() does"
            )
        self._on_state = states.state_products(steps)
        has_gates = bool(small.definition.example and small.definition.example.gates)
        self._is_recurrence = bool(self._on_state) or has_gates or states.has_scan(steps)
        self.rankings = [ranking.ranking_of(steps, slot) for slot in self._wanted]
        # A replay for the bounds also gives the values that are ranked, after the results.
        self._keys = [each.keys for each in self.rankings if each and each.has_intact_keys]
        self.open_order = ranking.open_order(steps)
        self._has_long_sum = has_long_sum(steps)
        self.has_products = any(step.name in PRODUCTS for step in steps)
        self.has_finite_mask = any(map(non_finite.fills_with_finite_mask, steps))
        self.makes_positions = any(step.name in _POSITIONS for step in steps)
        self._has_convolution = any(step.name.startswith("convolution") for step in steps)

    @property
    def depends_on_values(self) -> bool:
        return self._tape.depends_on_values

    @property
    def may_index_out_of_range(self) -> bool:
        return unspecified.may_index_out_of_range(self._tape.steps)

    @property
    def work(self) -> int:
        return self._tape.work

    @property
    def cost(self) -> int:
        """The work, with the host's time for each step counted as values too."""
        return self._tape.work + _VALUES_PER_STEP * len(self._tape.steps)

    @property
    def is_heavy(self) -> bool:
        """Whether all the noisy runs would take too long, so that a few must do, with each value's neighbours."""
        return self._tape.work > _MOST_WORK

    @property
    def is_slow_on_host(self) -> bool:
        return self.is_heavy or len(self._tape.steps) > _MOST_STEPS

    @property
    def disputed(self) -> dict[str, str]:
        """The distributions on which correct kernels for these steps disagree, each with the reason."""
        if self._is_recurrence:
            return dict.fromkeys(
                (NAN, INF), "a correct kernel that computes a recurrence in chunks spreads them to earlier steps"
            )
        if any(step.part_of == "safe_softmax" for step in self._tape.steps):
            return {INF: "in attention it leads to Inf - Inf, on which correct kernels disagree"}
        return {}

    def exact(self, small: SmallProblem) -> list[Array]:
        return self._replay(small, take_quantising)[: len(self._wanted)]

    def estimates(
        self, small: SmallProblem, noise: Noise, key: int, *, with_spreads: bool, is_thorough: bool, is_example: bool
    ) -> tuple[list[Estimate], list[Spread | None], list[ranking.Picks | None]]:
        """Each result's bound, its spread if that is asked for and would show more, and its picks if it is ranked.

        A heavy problem gets only its first few noisy runs, unless it `is_thorough` or has a spread. Noise may push a
        value past a pole, as in sqrt(1 - p) for a p of 1. That allows any result, but no NaN if the data `is_example`.
        """
        xp, declared, noise.has_long_sum = self._xp, noise.declared, self._has_long_sum
        plan = self._plan(has_partials=declared.partials is not None)
        judged_together = [
            number
            for number, fmt in enumerate(self._formats)
            if with_spreads and plan.rounds_earlier[number] and not _is_quantised(fmt)
        ]
        needs_rounded = xp is not HOST or plan.has_rounded_factors
        count = _FEW_RUNS if self.is_heavy and not (is_thorough or judged_together) else _NOISY_RUNS
        exact, rounded, batches = self._runs(small, noise, plan, key, count, needs_rounded=needs_rounded)
        scatters = {number: Scatter(xp, exact[number], self._formats[number]) for number in judged_together}
        farthest: list[Array] = [0.0] * len(exact)
        for runs, results in batches:
            for number, noisy in enumerate(results):
                larger = _larger_distance(xp, noisy, exact[number], farthest[number])
                farthest[number] = larger if runs is None else xp.max(larger, 0).reshape(exact[number].shape)
                if number in scatters:
                    scatters[number].add(noisy, runs or 1)
            del results, noisy, larger  # The next batch needs that memory.
        if self.is_heavy:
            for number, fmt in enumerate(self._formats):
                farthest[number] = farthest[number] if _is_quantised(fmt) else _with_neighbours(xp, farthest[number])
        # A GPU's own kernels are the ones under test, so their errors must not widen the bound.
        working = [[as_floats(xp, result) for result in small.run(small.tensors())] if xp is HOST else rounded]
        if xp is HOST and plan.has_rounded_factors:
            working.append(rounded)
        is_open, estimates = self._unspecified(small, exact, key), []
        for number, fmt in enumerate(self._formats):
            is_last_rounding_only = fmt in (BF16, F16) and not plan.rounds_earlier[number]
            floor = 0.0 if is_last_rounding_only or _is_quantised(fmt) else _FLOOR * fmt.roundoff
            reruns = tuple([results[number] for results in working])
            noise_error = _at_most_any_number(xp, farthest[number]) if is_example else farthest[number]
            estimates.append(_estimate(xp, exact[number], noise_error, reruns, is_open[number], floor, fmt=fmt))
            if (ranked := self.rankings[number]) and ranked.holds_indexes:
                estimates[-1] = ranking.with_any_index(xp, estimates[-1], ranked)
        is_declared = declared.tf32 or declared.tf32_conv or declared.partials is not None
        spreads = {
            number: each.spread(working[-1][number], is_declared=is_declared) for number, each in scatters.items()
        }
        keys = zip(exact[len(estimates) :], farthest[len(estimates) :], strict=True)
        picks = [
            ranking.picks_of(xp, each, *next(keys)) if each and each.has_intact_keys else None for each in self.rankings
        ]
        return estimates, list(map(spreads.get, range(len(estimates)))), picks

    def unread_elements(self, small: SmallProblem, outputs: int) -> dict[str, Array]:
        """A mask for each floating input, of the elements that none of the first so many results depends on."""
        masks = unread.unread_elements(self._tape, self._inputs(small), self._wanted[:outputs])
        pairs = zip(small.inputs, self._given, strict=False)
        return {each.name: as_array(self._xp, masks[slot]) for each, slot in pairs if slot in masks}

    def term_sizes(self, small: SmallProblem, key: int, free_axes: Mapping[str, Sequence[int]]) -> list[Array]:
        """Estimate the root of the sum of the terms' squares, for each gradient that sums over free axes."""
        xp, sizes = self._xp, list(map(abs, self.exact(small)))
        for run in range(_SIGNED_RUNS):
            signed = {}
            for name, (grad, fmt) in small.grads.items():
                shape = [length if axis in free_axes[name] else 1 for axis, length in enumerate(grad.shape)]
                signs = random.draw(xp, random.random_key(key, "signs", run, name), shape, F64, 1)
                signed[name] = xp.contiguous(grad * signs), fmt
            found = self._replay(replace(small, grads=signed), take_quantising)
            sizes = [xp.maximum(size, abs(each)) for size, each in zip(sizes, found, strict=False)]
        return sizes

    def _runs(
        self, small: SmallProblem, noise: Noise, plan: RoundingPlan, key: int, count: int, *, needs_rounded: bool
    ) -> tuple[list[Array], list[Array], Iterable[_Batch]]:
        """The results of the exact run, those of one with real roundings, and the batches of noisy runs.

        A batch has as many runs as the working memory holds. On a GPU the host's time for each step is what counts, so
        there all three kinds of run go into one batch if they fit, as they do anywhere for a long tape.
        """
        room_bytes = self._xp.working_bytes * (1 if self._xp is HOST else _GPU_ROOM)
        room = room_bytes // (8 * self._tape.largest_size) if self._tape.can_batch_runs else 0

        def batch(first: int, runs: int | None) -> _Batch:
            noise.begin(random.random_key(key, "noise", first), first, runs)
            return runs, self._replay(small, functools.partial(noise, plan), runs)

        if (self._xp is not HOST or self.is_slow_on_host) and room >= count - EXACT_RUN:
            _, results = batch(EXACT_RUN, count - EXACT_RUN)
            exact = [as_array(self._xp, as_tensor(each)[0].clone()) for each in results]  # It outlives the batch.
            rounded = [each[ROUNDED_RUN - EXACT_RUN] for each in results]
            return exact, rounded, [(count, [each[-EXACT_RUN:] for each in results])]
        rounded = self._replay(small, functools.partial(take_rounding, plan)) if needs_rounded else []
        firsts = range(0, count, max(room, 1))
        batches = (batch(first, min(room, count - first) if room > 1 else None) for first in firsts)
        return self._replay(small, take_quantising), rounded, batches

    def _unspecified(self, small: SmallProblem, exact: Sequence[Array], key: int) -> list[Array | None]:
        """The values that depend on a choice which torch leaves open."""
        masks: list[Array | None] = [None] * len(self._wanted)
        if not any(map(unspecified.is_unspecified, self._tape.steps)):
            return masks
        xp = self._xp
        for run in range(_NOISY_RUNS):
            ranked: list[tuple[Tensor, int]] = []
            take = functools.partial(
                unspecified.take_with_other_choices, xp, random.random_key(key, "choices", run), ranked
            )
            found = self._replay(small, take)
            masks = [_has_differed(xp, *values) for values in zip(found, exact, masks, strict=False)]
        return [
            mask if is_ranked else as_array(xp, unspecified.with_whole_ties(as_tensor(mask), ranked))
            for mask, is_ranked in zip(masks, self.rankings, strict=True)
        ]

    def _replay(self, small: SmallProblem, take: Take, runs: int | None = None) -> list[Array]:
        """Take the steps in fp64. If a mask then picks another number of values, the reference itself runs again."""
        try:
            # cuDNN is slow in fp64, by a thousand times for some transposed convolutions.
            with _plain_operators() if self._has_convolution else contextlib.nullcontext():
                results = self._tape.replay([*self._wanted, *self._keys], take, self._inputs(small), runs)
        except SizeChanged:
            tensors = small.tensors()
            with _plain_operators(), Tape(self._device, is_elementary, steered_by=take) as tape:
                found = small.run(tensors)
            results = list(map(tape.steered, found))
            for result, recorded in zip(results, self._wanted, strict=True):
                reference.require_shape("a result", result.shape, recorded.shape)
            results += [torch.full(each.shape, math.nan, device=self._device) for each in self._keys]  # Any may tie.
        count = len(self._wanted)
        return [as_floats(self._xp, each if at < count else each.double()) for at, each in enumerate(results)]

    def _inputs(self, small: SmallProblem) -> dict[Slot, Tensor]:
        pairs = zip(self._given, small.arrays, strict=True)
        return {slot: as_tensor(values).to(widened(slot.dtype)) for slot, values in pairs}

    def _plan(self, *, has_partials: bool) -> RoundingPlan:
        if has_partials not in self._plans:
            steps, on_state = self._tape.steps, self._on_state
            self._plans[has_partials] = RoundingPlan(
                steps, self._given, self._wanted, on_state, has_partials=has_partials
            )
        return self._plans[has_partials]


def _with_neighbours(xp: Arrays, farthest: Array) -> Array:
    """Let each value have the largest error of those near it, so that a few runs count as many."""
    shape = farthest.shape
    strides = [math.prod(shape[axis + 1 :]) for axis, length in enumerate(shape) if length > 1]
    # Errors go by rows, by positions or by channels.
    steps = [1, 2, 3, *(times * stride for stride in (strides[-2:-1] + strides[1:2]) for times in (1, 2))]
    flat = xp.contiguous(farthest).reshape(-1)
    return _pooled(xp, flat, Lookup(flat), Indexes(len(flat)), len(flat) - 1, (*steps, 4, 5, 6, 7)[:7]).reshape(shape)


@elementwise
def _pooled(xp: Math, own: Array, table: Lookup, index: Array, last: Array, steps: tuple[Array, ...]) -> Array:
    largest = _OWN_OF_FEW * own
    for step in steps:
        for other in (xp.where(index + step > last, index, index + step), xp.where(index < step, index, index - step)):
            largest = xp.maximum(largest, xp.finite_or_zero(xp.look_up(table, other)))
    return largest


@elementwise
def _larger_distance(xp: Math, found: Array, right: Array, so_far: Array) -> Array:
    return xp.maximum(distance(xp, found, right), so_far)


@elementwise
def _at_most_any_number(xp: Math, error: Array) -> Array:
    return xp.where(xp.isfinite(error), error, ANY_NUMBER)


@elementwise
def _has_differed(xp: Math, found: Array, right: Array, so_far: Array | None) -> Array:
    is_same = (
        (found == right)
        | (abs(found - right) <= 1e-9 * xp.finite_or_zero(abs(right)))
        | (xp.isnan(found) & xp.isnan(right))
    )
    return ~is_same if so_far is None else so_far | ~is_same


def _is_quantised(fmt: Format) -> bool:
    return fmt.is_integer or fmt.itemsize == 1


@elementwise
def _estimate(
    xp: Math,
    right: Array,
    farthest: Array,
    reruns: tuple[Array, ...],
    is_open: Array | None,
    floor: Array,
    *,
    fmt: Format,
) -> Estimate:
    if _is_quantised(fmt):  # Only a step that lands on the other side of a tie moves these.
        bound = farthest
        for working in reruns:
            bound = xp.maximum(bound, distance(xp, working, right))
    else:
        underflow = _UNDERFLOW * (F64 if fmt is F64 else F32).smallest_normal
        bound = xp.maximum(_SPREAD * farthest, floor * xp.finite_or_zero(abs(right)) + underflow)
        for working in reruns:
            bound = xp.maximum(bound, _RERUN * error_before_cast(xp, working, right, fmt))
    return Estimate(right, bound, ~xp.isfinite(bound) if is_open is None else is_open | ~xp.isfinite(bound))


@contextlib.contextmanager
def _without_fused_rnn(definition: Definition) -> Iterator[None]:
    """oneDNN's LSTM has no fp64. Other references keep that library, without which 16-bit products are slow."""
    module = definition.example.binding.module if definition.example else None
    has_rnn = module is not None and any(isinstance(each, torch.nn.RNNBase) for each in module.modules())
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(was_enabled and not has_rnn)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


@contextlib.contextmanager
def _plain_operators() -> Iterator[None]:
    """Have torch choose operators that a tape can take apart, and not a library's fused ones.

    Attention then is products and a softmax, which round to the inputs' type as a fused kernel's do.
    """
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    reduces_narrowly, uses_cudnn = cuda.fp16_bf16_reduction_math_sdp_allowed(), cudnn.enabled  # type: ignore[no-untyped-call]
    cuda.allow_fp16_bf16_reduction_math_sdp(True)
    torch._C._set_cudnn_enabled(False)  # torch's own test utilities forbid setting `cudnn.enabled`.
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        cuda.allow_fp16_bf16_reduction_math_sdp(reduces_narrowly)
        torch._C._set_cudnn_enabled(uses_cudnn)
