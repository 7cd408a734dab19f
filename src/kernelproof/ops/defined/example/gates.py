"""Find the gates of a recurrence: inputs that multiply its state at every step, so that large values make it explode.

No kernel is meant for those values. Correct ones overflow in other places than the reference, or take a logarithm.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from kernelproof.errors import InputError
from kernelproof.numerics.formats import Floats
from kernelproof.ops.defined.example.domains import with_same_spread
from kernelproof.ops.defined.probing.probe import Probe
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.inputs import Input
from kernelproof.ops.defined.spec.tensors import typed_tensor
from kernelproof.ops.defined.tape import operators
from kernelproof.ops.defined.tape.steps import Step, Tape

_LEAST_DEGREE = 3
_SURE_DEGREE = 16  # No polynomial that stands for a function is so long.
_LARGER = 2.0**7


def gates_of(probe: Probe, sizes: Mapping[str, int]) -> list[str]:
    """The inputs without a range that are a factor more often in a longer problem, and whose large values blow up."""
    unranged = [each.name for each in probe.inputs if each.is_wide and each.is_drawn_freely and not each.range]
    try:
        names = _exploding(probe, sizes, unranged) if unranged else []
        degrees = _degrees(probe, sizes, names) if names else {}
    except InputError:
        return []
    gates = [name for name in names if degrees[name] >= _SURE_DEGREE]
    names = [name for name in names if degrees[name] >= _LEAST_DEGREE]
    doubled = {size: 2 * length for size, length in sizes.items()}
    for longer in (doubled, *({**sizes, size: doubled[size]} for size in sizes)):
        others = [name for name in names if name not in gates]
        with contextlib.suppress(InputError):
            grown = _degrees(probe, longer, others) if others else {}
            gates += [name for name in others if grown[name] > degrees[name]]
    return gates


def with_stable_values(probe: Probe, sizes: Mapping[str, int], gate: Input, example: Tensor) -> Input:
    """Keep a gate near its example. Zeros may be a decay or its logarithm, which is stable for any negative value."""
    is_logarithm = not example.any() and not _exploding(probe, sizes, [gate.name], lambda values: -abs(values))
    return with_same_spread(gate, example, for_zeros=-0.5 if is_logarithm else 0.5)


def _degrees(probe: Probe, sizes: Mapping[str, int], names: Collection[str]) -> dict[str, float]:
    """How many times each of these inputs is a factor of one value, at most."""
    with reference.blamed():
        drawn = probe.draw(sizes)
        tensors = {each.name: typed_tensor(drawn[each.name], each.format) for each in probe.inputs}
        tape = Tape(torch.device("cpu"), operators.is_elementary)
        slots = {name: tape.input(each) for name, each in tensors.items()}
        with tape:
            reference.run(probe.definition, tensors, ())
    return {name: _degree(tape.steps, slots[name].storage) for name in names}


def _degree(steps: Sequence[Step], storage: int) -> float:
    degrees = {storage: 1.0}
    for step in steps:
        read = [degrees.get(slot.storage, 0.0) for slot in operators.read_operands(step)]
        is_product = step.name in ("mul", "div", *operators.PRODUCTS)
        degree = sum(read) if is_product else max(read, default=0.0)
        for slot in filter(None, step.results):
            degrees[slot.storage] = max(degrees.get(slot.storage, 0.0), degree)
    return max(degrees.values())


def _exploding(
    probe: Probe, sizes: Mapping[str, int], names: Sequence[str], signed: Callable[[Floats], Floats] = np.positive
) -> list[str]:
    """The inputs with which results grow faster than a square. They do not behind a sigmoid, or in a softmax."""
    with reference.blamed():
        drawn = probe.draw(sizes)
        most = _largest(probe, drawn) * _LARGER ** (_LEAST_DEGREE - 0.5)
        return [name for name in names if not _largest(probe, drawn | {name: _LARGER * signed(drawn[name])}) < most]


def _largest(probe: Probe, drawn: Mapping[str, Floats]) -> float:
    results = probe.run(drawn).outputs.values()
    return max(float(each.double().abs().nan_to_num(math.inf, math.inf).max()) for each in results)
