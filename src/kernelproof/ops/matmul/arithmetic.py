"""Which combinations of types, scalars and scales make a matmul."""

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import Arithmetic
from kernelproof.numerics.formats import BF16, F16, F32, F64, I8, I32, Format
from kernelproof.ops.key_values import spell
from kernelproof.ops.matmul.scaling import Scaling


def default_output(dtype: Format) -> Format:
    if dtype.is_integer:
        return I32
    return dtype if dtype.has_nan else BF16


def check_arithmetic(arithmetic: Arithmetic, scalings: tuple[Scaling, Scaling], *, saturate: bool) -> None:
    """Raise InputError unless the keys fit together."""
    _check_types(arithmetic)
    for key, value in (("alpha", arithmetic.alpha), ("beta", arithmetic.beta)):
        if arithmetic.out is I32 and not (value.is_integer() and abs(value) < 2**31):
            raise InputError(
                f"{key}={spell(value)} is not an i32, which out=i32 needs; give a whole number in its range, or out=f32"
            )
    if arithmetic.fast_acc and not (arithmetic.is_fp8 and arithmetic.acc is F32):
        raise InputError("fast_acc=1 is for FP8 inputs; leave it out, or declare acc=")
    if saturate and arithmetic.out.is_integer:
        raise InputError("saturate=1 is for floating outputs; leave it out")
    for side, fmt, scaling in zip("AB", arithmetic.dtypes, scalings, strict=True):
        if scaling.scales and (arithmetic.out is I32 or (fmt.is_integer and scaling.block)):
            raise InputError("scales on i8 inputs must be per tensor or per row, and need an output other than i32")
        if scaling.swizzle != "none" and scaling.mode not in ("mx", "nvfp4"):
            raise InputError(f"swizzle= is for mx and nvfp4 scales, and {side} has none; leave it out")


def _check_types(arithmetic: Arithmetic) -> None:
    (dtype, dtype_b), out, acc = arithmetic.dtypes, arithmetic.out, arithmetic.acc
    if dtype is I32:
        raise InputError("dtype=i32 is an output type only; for integer inputs give dtype=i8")
    if dtype_b is not dtype and (dtype.is_integer or dtype_b.is_integer or F64 in (dtype, dtype_b)):
        raise InputError(f"dtype={dtype} does not go with dtype_b={dtype_b}; mix floating types up to f32")
    if dtype.is_integer:
        is_output, outputs, accumulators = out in (I32, I8, F32, F16, BF16), "i32, i8, f32, f16 or bf16", [I32, F32]
    else:
        is_output, outputs = out.has_nan, "f64, f32, f16, bf16 or an FP8 type"
        wide = dict.fromkeys((dtype, F32, F64))
        accumulators = [fmt for fmt in wide if fmt.itemsize > 1 and fmt.holds(dtype) and fmt.holds(dtype_b)]
    if not is_output:
        raise InputError(f"out={out} does not go with dtype={dtype}; give {outputs}")
    if dtype.is_integer and acc is F32 and out.is_integer:
        raise InputError(f"acc=f32 does not go with out={out}; leave it out, or give a floating output type")
    if acc not in accumulators:
        raise InputError(f"acc={acc} cannot add {dtype} values; give {' or '.join(map(str, accumulators))}")
    if arithmetic.partials is not acc and dtype.is_integer:
        raise InputError(f"partials={arithmetic.partials} is for floating inputs; leave it out")
    if arithmetic.partials is not acc and arithmetic.partials is not out:
        raise InputError(f"partials={arithmetic.partials} must be the accumulator's type or a floating output's type")
    if arithmetic.tf32 and {dtype, dtype_b, acc} != {F32}:
        raise InputError("tf32=1 needs f32 inputs and an f32 accumulator; leave it out, or give dtype=f32")
