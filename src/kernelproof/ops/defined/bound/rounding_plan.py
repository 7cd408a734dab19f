"""Find the steps of a reference whose 16-bit roundings a kernel is held to differently than the tape has them.

The last rounding of an output is left out of the noise, since the ends of its interval are rounded instead. The
operands of an f32 matrix product gain a rounding, since matrix units take them in the inputs' 16-bit type.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch

from kernelproof.numerics.formats import BF16, F16, Format
from kernelproof.ops.defined.bound.non_finite import MASKED_LOGIT
from kernelproof.ops.defined.tape import operators
from kernelproof.ops.defined.tape.memory import Slot
from kernelproof.ops.defined.tape.steps import Step

_HALVES = {torch.bfloat16: BF16, torch.float16: F16}  # The coarser one comes first.
_MASK_ARITHMETIC = operators.CASTS | {"add", "sub", "rsub", "neg", "mul"}
Operands = tuple[tuple[int, Format], ...]  # Positions among a step's arguments, each with the type that it rounds to.


@dataclass(frozen=True, slots=True)
class StepPlan:
    """How one step differs from its record."""

    is_last: bool = False  # Its results become outputs with no further arithmetic, and are left unrounded.
    unrounded: Operands = ()  # They were left so for an output's sake, and this step uses them rounded.
    factors: Operands = ()  # Of a matrix product.
    is_on_state: bool = False  # It writes to the state of a recurrence, or reads it.
    makes_mask: bool = False  # Its results of 0 and ±1 are exact.


_AS_RECORDED = StepPlan()


class RoundingPlan:
    """The `StepPlan` of each step of a tape.

    Attributes:
        rounds_earlier: For each output, whether it depends on a rounding to 16 bits other than its own.
        has_rounded_factors: Whether some product may round its operands.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Slot],
        outputs: Sequence[Slot],
        on_state: Collection[Step],
        *,
        has_partials: bool,
    ) -> None:
        # With `partials` a kernel may round at any step, so no rounding is the last.
        last, carriers = (set(), set()) if has_partials else _ways_out(steps, outputs)
        factors = _rounded_factors(steps, inputs, on_state)
        on_masks = _steps_on_masks(steps)
        self._plans: dict[tuple[int, object], StepPlan] = {}
        unrounded: set[int] = set()  # Storages, here and below.
        coarse: set[int] = set()
        for step in steps:
            read = {slot.storage for slot in operators.read_operands(step)}
            owed = () if step in carriers else _positions_of(step, read & unrounded)
            plan = StepPlan(step in last, owed, factors.get(step, ()), step in on_state, step in on_masks)
            self._plans[step.number, step.operator] = plan
            if plan.is_last or (step in carriers and read & unrounded):
                unrounded.update(_halves_among(step.results))
            is_inner_rounding = _rounds_to_half(step) and not plan.is_last
            if read & coarse or owed or plan.factors or is_inner_rounding or _narrows_f64(step):
                coarse.update(slot.storage for slot in step.results if slot)
        self.rounds_earlier = [has_partials or slot.storage in coarse for slot in outputs]
        self.has_rounded_factors = bool(factors)

    def of(self, step: Step) -> StepPlan:
        """A run that the reference steers has steps of its own, which are known by their place."""
        return self._plans.get((step.number, step.operator), _AS_RECORDED)


def _ways_out(steps: Sequence[Step], outputs: Sequence[Slot]) -> tuple[set[Step], set[Step]]:
    """The steps that round to a 16-bit output, and those that carry their results there."""
    leading_out, last, carriers = _halves_among(outputs), set(), set()
    for step in reversed(steps):
        if not _halves_among(step.results) & leading_out:
            continue
        if len(step.results) == 1 and (operators.moves_values(step) or step.name in operators.KEEP_ORDER):
            carriers.add(step)
            leading_out |= _halves_among(operators.read_operands(step))
        elif _rounds_to_half(step) and operators.rounds_only_once(step):
            last.add(step)
    return last, carriers


def _steps_on_masks(steps: Sequence[Step]) -> set[Step]:
    """The steps before the product in (1 - mask) · -1e9, in any spelling. It would blow their least error up."""
    leading_there, found = set[int](), set[Step]()
    for step in reversed(steps):
        numbers = (each for each in step.arguments if isinstance(each, int | float))
        is_product = step.name == "mul" and any(-abs(each) <= MASKED_LOGIT for each in numbers)
        leads_there = any(slot and slot.is_float and slot.storage in leading_there for slot in step.results)
        is_on_mask = leads_there and (step.name in _MASK_ARITHMETIC or operators.moves_values(step))
        if is_product or is_on_mask:
            leading_there.update(slot.storage for slot in operators.read_operands(step))
        if is_on_mask and not (operators.is_exact(step) or step.operator._schema.is_mutable):
            found.add(step)
    return found


def _rounded_factors(steps: Sequence[Step], inputs: Sequence[Slot], on_state: Collection[Step]) -> dict[Step, Operands]:
    """The operands of f32 products that are computed from 16-bit inputs, or are multiplied by such values.

    A chunked kernel scales a state's terms by their decay before it rounds them, so there all operands count.
    """
    origins = {slot.storage: {slot.dtype} & _HALVES.keys() for slot in inputs}
    computed: set[int] = set()  # Storages whose values need more than 16 bits because of arithmetic.
    narrow: set[int] = set()  # Wide storages that hold only values of 16 bits or fewer.
    factors = {}

    def is_narrow(slot: Slot) -> bool:
        return not slot.is_float or slot.dtype.itemsize <= 2 or slot.storage in narrow

    for step in steps:
        read = operators.read_operands(step)
        types = set().union(*(origins.get(slot.storage, ()) for slot in read))
        if step in on_state and types:
            fmt = next(fmt for dtype, fmt in _HALVES.items() if dtype in types)
            factors[step] = tuple(
                (at, fmt) for at, each in enumerate(step.arguments) if isinstance(each, Slot) and each.is_float
            )
        elif step.name in operators.PRODUCTS and types:
            wide = {
                position: slot
                for position, slot in enumerate(step.arguments)
                if isinstance(slot, Slot) and position != operators.ADDEND.get(step.name) and not is_narrow(slot)
            }
            # With an input of f32 as one operand, the product is no 16-bit one.
            if wide and all(slot.storage in computed and slot.dtype is torch.float32 for slot in wide.values()):
                fmt = next(fmt for dtype, fmt in _HALVES.items() if dtype in types)
                factors[step] = tuple((position, fmt) for position in wide)
        is_exact = operators.is_exact(step)
        stays_narrow = is_exact and all(map(is_narrow, read))
        is_computed = not is_exact or any(slot.storage in computed for slot in read)
        for slot in filter(None, step.results):
            is_new = slot.storage not in origins
            origins[slot.storage] = origins.get(slot.storage, set()) | types
            if not stays_narrow:
                narrow.discard(slot.storage)
            elif is_new:
                narrow.add(slot.storage)
            if is_computed and slot.is_float:
                computed.add(slot.storage)
    return factors


def _positions_of(step: Step, storages: set[int]) -> Operands:
    """The arguments that are, or whose list holds, a 16-bit tensor in one of these storages."""
    found = {}
    for position, argument in enumerate(step.arguments if storages else ()):
        for slot in [argument] if isinstance(argument, Slot) else argument if isinstance(argument, list) else ():
            if isinstance(slot, Slot) and slot.storage in storages:
                found[position] = _HALVES[slot.dtype]
    return tuple(found.items())


def _halves_among(slots: Iterable[Slot | None]) -> set[int]:
    return {slot.storage for slot in slots if slot and slot.dtype in _HALVES}


def _rounds_to_half(step: Step) -> bool:
    return bool(_halves_among(step.results)) and not operators.is_exact(step)


def _narrows_f64(step: Step) -> bool:
    """A reference in f64 does not ask that of a kernel with 16-bit results, whose f32 steps then round earlier."""
    is_from_f64 = any(slot.dtype is torch.float64 for slot in operators.read_operands(step))
    return is_from_f64 and any(slot and slot.is_float and slot.dtype is not torch.float64 for slot in step.results)
