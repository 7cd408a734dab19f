"""A correct matmul in NumPy, with every scale and epilogue."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.activations import SMOOTH
from kernelproof.numerics.formats import F64, Format
from kernelproof.numerics.packing import padded_shape, swizzled_order, unpack
from kernelproof.ops.extreme import wide_dtype
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.scaling import TILE, Scaling

Array = NDArray[Any]


def kernel(problem: Matmul) -> Callable[..., object]:
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    # BLAS has only f32 and f64. Sums of i8 products are exact in f64.
    working = np.dtype(np.float64 if arithmetic.acc is F64 or arithmetic.is_integer else np.float32)

    def stored(values: Array, fmt: Format, saturate: bool) -> Array:
        values = np.clip(values.astype(np.float64), -fmt.largest, fmt.largest) if saturate else values
        return (
            fmt.encode(values).view(fmt.dtype)
            if fmt.itemsize == 1 or fmt.is_integer
            else values.astype(fmt.dtype, copy=False)
        )

    @np.errstate(all="ignore")
    def matmul(a: Array, b: Array, *, out: Array, alpha: float = 1, beta: float = 0, **given: Any) -> object:
        wide = {
            name: array.astype(working)
            for name, array in given.items()
            if isinstance(array, np.ndarray) and array is not out
        }
        # Both with K last.
        left, right = (
            (unpack(matrix, fmt).view(fmt.dtype) if scaling.packed else matrix).astype(working, copy=False)
            for matrix, fmt, scaling in zip((a, b.swapaxes(-1, -2)), arithmetic.dtypes, problem.scalings, strict=True)
        )
        x, y = (
            _scaled(matrix, wide.get(f"scale_{side}"), scaling, side)
            for matrix, side, scaling in zip((left, right), "ab", problem.scalings, strict=True)
        )
        if problem.has_extreme_values and abs(alpha) < 1 and not arithmetic.is_integer:
            roomy = wide_dtype(problem, arithmetic.working)  # A·B may be out of range until alpha is applied.
            result, alpha = (alpha * (x.astype(roomy) @ y.swapaxes(-1, -2).astype(roomy))).astype(working), 1
        else:
            result = np.matmul(x, y.swapaxes(-1, -2), out=out if out.dtype == working and "c" not in given else None)
        if alpha != 1 or "alpha_vector" in wide:
            result *= alpha * wide.get("alpha_vector", np.ones(1, working))[:, None]
        if "c" in given and beta:
            result += beta * wide.get("scale_c", 1) * given["c"].astype(working)
        if "bias" in wide:
            result += wide["bias"][:, None] if epilogue.bias_axis == "m" else wide["bias"]
        extra = {"aux": result.copy()} if epilogue.aux and not epilogue.backward else {}
        if epilogue.backward:
            result = result * (
                SMOOTH[epilogue.act].slope(HOST, wide["aux"]) if epilogue.act in SMOOTH else wide["aux"] > 0
            )
        elif epilogue.act != "none":
            limits = epilogue.clamp if epilogue.act == "clamp" else (0, None)
            result = SMOOTH[epilogue.act].function(HOST, result) if epilogue.act in SMOOTH else np.clip(result, *limits)
        extra |= {"amax": np.asarray(abs(result).max(initial=0))} if epilogue.amax else {}
        if epilogue.dbias != "none":
            extra["dbias"] = {"a": left, "b": right, "d": result if epilogue.bias_axis == "m" else result.T}[
                epilogue.dbias
            ].sum(-1)
        if epilogue.scale_d:
            result = result * wide["scale_d"]
        if result is not out or problem.saturate:
            out[...] = stored(result, arithmetic.out, problem.saturate)
        formats = {name: problem.operands[name].format for name in extra}
        return {
            name: stored(
                extra[name], fmt, problem.saturate if fmt is arithmetic.out and name == "aux" else fmt.kind == "f8"
            )
            for name, fmt in formats.items()
        } or None

    return matmul


def _scaled(matrix: Array, scales: Array | None, scaling: Scaling, side: str) -> Array:
    if scales is None or not scales.ndim:
        return matrix if scales is None else np.asarray(matrix * scales)
    rows, k = matrix.shape[-2:]
    if scaling.swizzle != "none":
        shape = padded_shape(scaling.swizzle, rows, scaling.columns(k))
        scales = scales[..., np.argsort(swizzled_order(scaling.swizzle, *shape))].reshape(*scales.shape[:-1], *shape)
    elif side == "b":
        scales = scales.swapaxes(-1, -2)
    scales = scales.repeat(TILE if scaling.mode == "128x128" else 1, -2)[..., :rows, :]
    return np.asarray(matrix * (scales.repeat(scaling.block, -1)[..., :k] if scaling.block else scales))
