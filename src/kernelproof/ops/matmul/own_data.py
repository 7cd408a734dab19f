"""The right answers for data that the caller made. Nothing is known about its signs or its order."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Patch
from kernelproof.numerics.formats import Bits, Floats, Format
from kernelproof.numerics.intervals import Intervals
from kernelproof.ops.matmul.arithmetic import Arithmetic, Sums, Units, right_answers

_PANEL = 512
_BLOCK = 4096  # Of K.
_PARTS = 8  # Of K, in each of which the terms may lean to one sign.


def own_answers(a: Bits, b: Bits, c: Bits | None, arithmetic: Arithmetic) -> Iterator[Patch[Intervals]]:
    """A full fp64 reference, a panel at a time. All arrays have a batch axis."""
    batches, m, n = a.shape[0], a.shape[1], b.shape[2]
    for batch, row, col in itertools.product(range(batches), range(0, m, _PANEL), range(0, n, _PANEL)):
        rows, cols = slice(row, row + _PANEL), slice(col, col + _PANEL)
        sums = _sums(a[batch, rows], b[batch, :, cols].T, arithmetic)
        addend = None if c is None else arithmetic.out.decode(c[batch, rows, cols])
        # The result may have come from a GPU, wherever it is now.
        answers = right_answers(sums, addend, arithmetic, Units(truncate=True, fp8_bits=14))
        down, across = (np.arange(length, dtype=np.int32)[None] for length in sums.total.shape)
        yield Patch((batch, row, col), down, across, answers)


def _sums(a: Bits, b: Bits, arithmetic: Arithmetic) -> Sums:
    fmt, k = arithmetic.dtype, a.shape[1]
    step = min(_BLOCK, max(1, -(-k // _PARTS)))
    exponents = [_exponents(bits, fmt) for bits in (a, b)]
    leaning = np.zeros((len(a), len(b)))
    flushed = np.zeros_like(leaning)

    def blocks() -> Iterator[tuple[Floats, Floats]]:
        for start in range(0, k, step):
            raw = [fmt.decode(bits[:, start : start + step]) for bits in (a, b)]
            x, y = (np.ldexp(values, -exponent[:, None]) for values, exponent in zip(raw, exponents, strict=True))
            leaning[...] += abs(np.sign(x).astype(np.float32) @ np.sign(y).astype(np.float32).T)
            if arithmetic.may_flush or arithmetic.tf32:  # TF32 loses the smaller subnormals.
                tiny_x, tiny_y = (abs(values) < fmt.smallest_normal for values in raw)
                flushed[...] += abs(x * tiny_x) @ abs(y).T + abs(x) @ abs(y * tiny_y).T
            yield x, y

    sums = Sums.of(blocks(), exponents[0][:, None] + exponents[1], integers=False)
    if k == 0:
        return sums
    # Random signs leave about sqrt(step) in each part. Whatever exceeds that by far is a bias of the data.
    lean = np.maximum(leaning - 3 * math.sqrt(k * -(-k // step)), 0) / k
    # The floor covers signs that alternate in a way that a kernel's lanes pull apart.
    share = np.minimum(2 * lean + 0.5 / math.sqrt(k), 1)
    with np.errstate(invalid="ignore"):
        return replace(sums, one_sided=np.maximum(sums.one_sided, share * sums.magnitude), underflow=flushed)


def _exponents(bits: Bits, fmt: Format) -> NDArray[np.int32]:
    """Of the largest finite value in each row."""
    largest = np.zeros(len(bits))
    for start in range(0, 0 if fmt.is_integer else bits.shape[1], _BLOCK):
        sizes = np.nan_to_num(abs(fmt.decode(bits[:, start : start + _BLOCK])), posinf=0)
        np.maximum(largest, sizes.max(axis=1), out=largest)
    return np.asarray(np.frexp(largest)[1], np.int32)
