"""Have Triton's interpreter cast as a GPU does. Its own casts are wrong, which is no fault of the kernel.

It truncates to bf16. In FP8 it loses the carry of a rounding, so that 127 becomes 64, and reads NaN as a number.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from kernelproof.numerics.formats import BF16, FORMATS

_FP8 = {"fp8e4nv": "f8e4m3", "fp8e5": "f8e5m2", "fp8e4b8": "f8e4m3fnuz", "fp8e5b16": "f8e5m2fnuz"}
_WIDE = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}


@contextlib.contextmanager
def interpreter_rounding_to_nearest() -> Iterator[None]:
    """A context for a check. It changes nothing unless Triton is loaded and interprets its kernels."""
    if os.environ.get("TRITON_INTERPRET") != "1" or "triton.language" not in sys.modules:
        yield
        return
    interpreter: Any = importlib.import_module("triton.runtime.interpreter")
    own_cast, own_conversion = interpreter.InterpreterBuilder.cast_impl, interpreter._convert_float

    def cast(builder: object, source: Any, target: Any) -> Any:
        if source.dtype.scalar.is_fp32() and target.scalar.is_bf16():
            source = interpreter.TensorHandle(BF16.round(source.data).astype(np.float32), source.dtype.scalar)
        return own_cast(builder, source, target)

    def convert(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        """Give the bits of the result. A GPU's cast to FP8 saturates."""
        names, is_to_fp8 = _FP8 | _WIDE, target.name in _FP8
        truncates = is_to_fp8 and rounding == interpreter._ir.ROUNDING_MODE.RTZ
        if truncates or not {source.name, target.name} <= names.keys() or not (is_to_fp8 or source.name in _FP8):
            return own_conversion(values, source, target, rounding)
        old, new = FORMATS[names[source.name]], FORMATS[names[target.name]]
        numbers = old.decode(np.asarray(values).view(old.bits_dtype))
        return new.encode(np.clip(numbers, -new.largest, new.largest) if is_to_fp8 else numbers)

    interpreter.InterpreterBuilder.cast_impl, interpreter._convert_float = cast, convert
    try:
        yield
    finally:
        interpreter.InterpreterBuilder.cast_impl, interpreter._convert_float = own_cast, own_conversion
