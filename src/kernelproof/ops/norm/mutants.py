"""Faults planted in the NumPy norm, and that kernel itself. `selftest` runs them."""

import functools
from collections.abc import Iterator

import numpy as np

from kernelproof.ops.mutation import Array, Mutant, Planter, misreading, mutant, solving, zeroing
from kernelproof.ops.norm.numpy_kernel import OVER, kernel, two_passes

_PROBLEMS = {
    "layer": "layer_norm:rows=33,cols=1031",
    "rms": "rms_norm:rows=33,cols=1031",
    "group": "group_norm:n=3,c=24,size=15x16,groups=4",
    "batch": "batch_norm:n=5,c=24,size=15x16",
}


def _one_pass(x: Array) -> tuple[Array, Array]:
    mean = x.mean(OVER, keepdims=True)
    return mean, np.maximum(np.square(x).mean(OVER, keepdims=True) - mean**2, 0)


def _faulty() -> Iterator[Mutant]:
    one_pass = functools.partial(kernel, statistics=_one_pass)
    no_tail = functools.partial(kernel, statistics=lambda x: two_passes(x[:, :, :1024]))
    rows: list[tuple[str, str, str, str, Planter]] = [
        ("F19", "layer", "variance in one pass", "", one_pass),
        ("F2", "layer", "statistics miss 7 of 1,031", "dtype=bf16", no_tail),
        ("F2", "layer", "dWeight misses a row", "backward=weight", misreading(kernel, grad=zeroing(-1))),
        ("F14", "rms", "eps is dropped", "dtype=f16", misreading(kernel, eps=lambda eps: 0.0)),
        ("F19", "group", "variance in one pass", "layout=nhwc", one_pass),
        ("F14", "batch", "momentum is ignored", "running=1,momentum=0.11", solving(kernel, momentum="0.1")),
    ]
    for kind, name, what, keys, plant in rows:
        yield mutant(kind, f"{name} norm: {what}", f"{_PROBLEMS[name]},{keys}", plant)


def _controls() -> Iterator[Mutant]:
    for name, problem in _PROBLEMS.items():
        yield mutant("", f"{name} norm, backward", f"{problem},dtype=bf16,backward=1", kernel)


def mutants() -> Iterator[Mutant]:
    yield from _faulty()
    yield from _controls()
