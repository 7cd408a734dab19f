"""The operands beside A, B, C and D: scales, vectors, and the outputs that sum or scan the others."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.expansion import Codes, Patch, Table
from kernelproof.numerics.formats import F32, Floats, Format
from kernelproof.numerics.intervals import Intervals, allow, between, summing_error
from kernelproof.numerics.layout import Operand, Triple, tensor
from kernelproof.numerics.packing import padded_shape, swizzled_order
from kernelproof.ops.matmul import small
from kernelproof.ops.matmul.arithmetic import Arithmetic
from kernelproof.ops.matmul.codebooks import Codebook
from kernelproof.ops.matmul.epilogue import Epilogue
from kernelproof.ops.matmul.scaling import TILE, Scaling

Panel = tuple[Triple, Codes, Codes, small.Small]
ONLY = np.zeros((1, 1), np.int32)  # The map of an axis of one element.


def operands(arithmetic: Arithmetic, epilogue: Epilogue, out: Operand, k: int) -> tuple[list[Operand], list[Operand]]:
    """The inputs and the outputs."""
    batch, m, n = out.shape
    inputs = [
        _scale(side, scaling, batch, length, k)
        for side, scaling, length in zip("ab", arithmetic.scalings, (m, n), strict=True)
        if scaling.mode != "none"
    ]
    inputs += [tensor("alpha_vector", F32, {"m": m})] * arithmetic.scalings[0].vector
    inputs += [
        tensor(name, F32, {}) for name, used in (("scale_c", epilogue.scale_c), ("scale_d", epilogue.scale_d)) if used
    ]
    outputs: list[Operand] = []
    if epilogue.aux:
        strides = (
            (max(m * n, 1), 1, max(m, 1))
            if abs(out.strides[1]) < abs(out.strides[2])
            else (max(m * n, 1), max(n, 1), 1)
        )
        (inputs if epilogue.backward else outputs).append(Operand("aux", epilogue.aux, out.shape, strides))
    if epilogue.amax:
        outputs.append(tensor("amax", F32, {}))
    if epilogue.bias:
        axis = {"a": "m", "b": "n"}.get(epilogue.dbias, epilogue.bias_axis)
        vector = tensor("bias" if epilogue.adds_bias else "dbias", epilogue.bias, {axis: m if axis == "m" else n})
        (inputs if epilogue.adds_bias else outputs).append(vector)
    return inputs, outputs


def _scale(side: str, scaling: Scaling, batch: int, length: int, k: int) -> Operand:
    name, fmt = f"scale_{side}", scaling.format
    if scaling.mode == "tensor":
        return tensor(name, fmt, {})
    rows, cols = -(-length // TILE) if scaling.mode == "128x128" else length, scaling.columns(k)
    if scaling.swizzle != "none":
        rows, cols = padded_shape(scaling.swizzle, rows, cols)
        return tensor(name, fmt, {**({"batch": batch} if batch != 1 else {}), "entry": rows * cols})
    step, line = max(rows * cols, 1), max(cols, 1)  # K is the contiguous axis of both.
    return (
        Operand(name, fmt, (batch, rows, cols), (step, line, 1))
        if side == "a"
        else Operand(name, fmt, (batch, cols, rows), (step, 1, line))
    )


def scalar(value: float) -> Patch[Table]:
    return Patch((0, 0, 0), ONLY, ONLY, Table(F32.encode([[value]])))


def vector(values: Floats, fmt: Format, codes: Codes, start: int) -> Patch[Table]:
    """A value for each code, whatever its sign."""
    return Patch((0, 0, start), ONLY, codes[:1], Table(fmt.encode(np.tile(values, 2)[None])))


def scale_patches(
    operand: Operand, panels: Iterable[tuple[int, int, Codes, Codebook]], shape: Triple
) -> Iterator[Patch[Table]]:
    """`shape` is batches, entries of the free axis, and K."""
    whole: NDArray[np.float64] | None = None
    for batch, start, codes, book in panels:
        scaling, scales = book.scaling, np.tile(small.scales(book), (2, 1))
        if scaling.mode == "tensor":
            yield scalar(scales[0, 0])
            return
        if scaling.swizzle != "none":
            if whole is None:
                # Padding along K meets zeros, so it may not be NaN. Padding rows meet nothing.
                whole = np.full((shape[0], *padded_shape(scaling.swizzle, shape[1], scales.shape[1])), np.nan)
                whole[:, : shape[1]] = 256.0
            whole[batch : batch + len(codes), start : start + codes.shape[1], : scales.shape[1]] = scales[codes]
            continue
        if scaling.mode == "128x128":
            codes, start = codes[:, ::TILE], start // TILE
        blocks = np.broadcast_to(np.arange(scales.shape[1], dtype=np.int32), (len(codes), scales.shape[1]))
        bits = scaling.format.encode(scales)
        if book.side == "a":
            yield Patch((batch, start, 0), codes, blocks, Table(bits))
        else:
            yield Patch((batch, 0, start), blocks, codes, Table(bits.T))
    if whole is not None:
        order = swizzled_order(scaling.swizzle, *whole.shape[1:]).astype(np.int32)
        table = Table(operand.format.encode(whole.reshape(len(whole), -1)))
        yield Patch((0, 0, 0), np.arange(len(whole), dtype=np.int32)[None], order[None], table)


def amax(panels: Iterable[Panel]) -> Patch[Intervals]:
    """Over the pairs of codes that meet in some batch."""
    ends, undefined = np.zeros(3), False
    for _, rows, cols, problem in panels:
        value = small.activated(problem)
        used = [
            np.zeros((len(codes), size), np.float32)
            for codes, size in zip((rows, cols), value.reference.shape, strict=True)
        ]
        for marks, codes in zip(used, (rows, cols), strict=True):
            np.put_along_axis(marks, codes, 1, axis=1)
        met = used[0].T @ used[1] > 0
        size, bound = abs(value.reference[met]), value.bound[met]
        undefined |= bool(value.undefined[met].any() or not np.isfinite(size + bound).all())
        ends = ends if undefined else np.maximum(ends, [size.max(), (size - bound).max(), (size + bound).max()])
    middle, low, high = ends.reshape(3, 1, 1)
    return Patch((0, 0, 0), ONLY, ONLY, between(middle, low, high, F32, np.full((1, 1), undefined)))


def summed_output(panels: Iterable[Panel], fmt: Format, kept: int) -> Iterator[Patch[Intervals]]:
    """D's sums along one axis, before or after it is rounded. Copies of a code share their errors."""
    parts: dict[int, tuple[Codes, Floats, int]] = {}
    for origin, rows, cols, problem in panels:
        value, out = small.activated(problem), problem.arithmetic.out
        along, across = (cols, rows) if kept == 2 else (rows, cols)
        with np.errstate(all="ignore"):
            x = np.where(value.undefined, np.nan, value.reference)
            error = np.maximum(*(abs(out.round(x + side * value.bound) - x) for side in (-1, 1)))
            x, error = (each if kept == 2 else each.T for each in (x, np.maximum(error, value.bound)))
            counts = np.bincount(across[0], minlength=len(x))
            x, error, counts = x[counts > 0], error[counts > 0], counts[counts > 0]
            sums = np.stack([counts @ x, counts**2 @ x**2, counts @ abs(x), counts**2 @ error**2, counts @ error])
        _, before, length = parts.get(origin[kept], (along, 0.0, 0))
        parts[origin[kept]] = along, before + sums[:, along[0]], length + across.shape[1]
    for start, (along, (total, squares, magnitude, error_squares, errors), length) in parts.items():
        with np.errstate(all="ignore"):
            bound = np.minimum(4 * np.sqrt(error_squares), errors)
            bound += summing_error(length, total, np.sqrt(squares), magnitude, problem.arithmetic.working)
            undefined = ~(magnitude + bound < problem.arithmetic.working.largest)
        answers = allow(total[None], bound[None], fmt, undefined=undefined[None])
        yield Patch((0, 0, start), ONLY, np.arange(along.shape[1], dtype=np.int32)[None], answers)
