"""Faults planted in the NumPy attention, and that kernel itself. `selftest` runs them."""

import functools
from collections.abc import Iterator

import numpy as np

from kernelproof.numerics.formats import BF16
from kernelproof.ops.attention.numpy_kernel import kernel, stable_weights
from kernelproof.ops.mutation import Array, Kernel, Mutant, Planter, misreading, mutant, zeroing


def _weighing(weigh: Kernel) -> Planter:
    return functools.partial(kernel, weigh=weigh)


def _narrow_logits(logits: Array) -> Array:
    return stable_weights(logits.astype(BF16.dtype).astype(logits.dtype))


def _faulty() -> Iterator[Mutant]:
    shape, long = "heads=4,len=130,dim=64,dtype=bf16", "len=8,kv_len=8200,dim=64,dtype=bf16"
    rows: list[tuple[str, str, str, Planter]] = [
        ("F11", "no maximum subtracted", shape, _weighing(np.exp)),
        ("F11", "the causal edge is off by one", f"{shape},kv_len=131,causal=1",
         misreading(kernel, causal=lambda _: "end")),
        ("F2", "1 key of 8,200 lost", long,
         _weighing(lambda logits: stable_weights(zeroing((..., -1), -np.inf)(logits)))),
        ("F14", "the scale is 1% off", "heads=4,len=130,dim=64,dtype=f16",
         misreading(kernel, scale=lambda scale: scale * 1.01)),
        ("F9", "grouped heads take the wrong V", f"{shape},kv_heads=2", misreading(kernel, v=lambda v: v[:, ::-1])),
        ("F18", "logits rounded to bf16", shape, _weighing(_narrow_logits)),
        ("F2", "dK and dV miss the last query", f"{shape},backward=k+v",
         misreading(kernel, grad=zeroing(np.s_[:, :, -1]))),
    ]  # fmt: skip
    return (mutant(kind, f"attention: {what}", f"attention:{keys}", plant) for kind, what, keys, plant in rows)


def _controls() -> Iterator[Mutant]:
    shape = "attention:heads=4,kv_heads=2,len=130,dim=64,dtype=bf16"
    yield mutant("", "attention, causal", f"{shape},causal=1", kernel)
    yield mutant("", "attention, backward", f"{shape},mask=bool,backward=1", kernel)
    yield mutant("", "attention, bf16 logits, declared", f"{shape},logits=bf16", _weighing(_narrow_logits))


def mutants() -> Iterator[Mutant]:
    yield from _faulty()
    yield from _controls()
