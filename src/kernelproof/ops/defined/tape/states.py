"""Find the state of a recurrence on a tape: outer products that are added up step by step, and read by products.

A kernel takes such a recurrence in chunks, as matrix products. So these steps may do what a product may.
"""

import math
from collections import Counter
from collections.abc import Sequence

from kernelproof.ops.defined.tape import operators
from kernelproof.ops.defined.tape.memory import Slot
from kernelproof.ops.defined.tape.steps import Step

_FEWEST_UPDATES = 3  # Before the one that shows a scan. Any formula may have a few.


def state_products(steps: Sequence[Step]) -> set[Step]:
    """The steps that write to a state or read it. There are none unless the reference does both."""
    terms: set[int] = set()  # Storages, here and below: of outer products, perhaps scaled.
    carried: set[int] = set()  # Of sums with such a term.
    fresh: set[int] = set()  # Of what a state starts as.
    scaled_by: dict[int, Step] = {}  # Of a carried sum times something, by the step that multiplied them.
    writers, readers, recurs = set(), set(), False
    for step in steps:
        result = step.results[0]
        if result is None or not result.is_float:
            continue
        read = {slot.storage for slot in operators.read_operands(step)}
        if step.name in operators.FACTORIES:
            fresh.add(result.storage)
        elif step.name in operators.PRODUCTS and read & carried:
            readers.add(step)
        elif step.name == "sum" and read & scaled_by.keys():
            readers.add(scaled_by[read.pop()])
        elif _is_outer_product(step, result):
            writers.add(step)
            terms.add(result.storage)
        elif step.name in ("add", "sub") and read & terms:
            recurs |= bool(read & carried or read & fresh)
            carried.add(result.storage)
        elif step.name in ("add", "sub", "mul", "clone", *operators.CASTS):
            if step.name == "mul" and read & carried:
                scaled_by[result.storage] = step
            for kind in (terms, carried, fresh):
                if read & kind:
                    kind.add(result.storage)
    return writers | readers if recurs and readers else set()


def has_scan(steps: Sequence[Step]) -> bool:
    """Whether a state goes through `state * gate + term` again and again, and is used on the way.

    The terms must not come from the state. If they do, as in an LSTM, no kernel can take the steps in chunks.
    """
    uncast: dict[int, int] = {}  # The storage whose values a cast holds. Everything below goes by that storage.
    uses = Counter[int]()
    updates = Counter[int]()  # How many such updates in a row the values come from.
    scaled: set[int] = set()
    states: set[int] = set()
    for step in steps:
        if (result := step.results[0]) is None:
            continue
        operands = operators.read_operands(step)
        read = [uncast.get(slot.storage, slot.storage) for slot in operands]
        if step.name in operators.CASTS and not step.operator._schema.is_mutable:
            uncast[result.storage] = read[0]
            continue
        uses.update(set(read))
        counts = [updates[storage] for storage in read]
        updates[result.storage] = most = max(counts, default=0)
        is_sum = step.name == "add" and len(read) == 2 and operands[0].shape == operands[1].shape
        if is_sum and any(storage in scaled and count == most for storage, count in zip(read, counts, strict=True)):
            updates[result.storage] += 1
            if most - min(counts) >= _FEWEST_UPDATES:
                states.add(result.storage)
        elif step.name == "mul":
            scaled.add(result.storage)
    return any(uses[storage] > 1 for storage in states)


def _is_outer_product(step: Step, result: Slot) -> bool:
    if step.part_of or len(step.operands) != 2:
        return False
    if step.name in ("mm", "bmm"):
        return step.operands[0].shape[-1] == 1
    return step.name == "mul" and all(math.prod(slot.shape) < math.prod(result.shape) for slot in step.operands)
