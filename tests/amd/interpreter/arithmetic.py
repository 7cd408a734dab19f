"""What the vector ALU computes, as functions of arrays. A result is converted to its kind when it is written."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Operation(NamedTuple):
    result: str
    sources: tuple[str, ...]  # The last kind stands for any further sources too.
    function: Callable


def fma(a, b, c):
    """f64 holds the product of two f32 exactly."""
    return a.astype(np.float64) * b + c


def _fma_f64(a, b, c):
    return a.astype(np.longdouble) * b + c


def _median(a, b, c):
    has_nan = (a != a) | (b != b) | (c != c)
    return np.where(has_nan, np.fmin(np.fmin(a, b), c), np.fmax(np.fmin(a, b), np.fmin(np.fmax(a, b), c)))


def _to_integer(dtype):
    limits = np.iinfo(dtype)
    return lambda a: np.trunc(np.where(a == a, a, 0).astype(np.float64)).clip(limits.min, limits.max)


def _low_24(a):
    """With the sign, if the array's type has one."""
    return a << 8 >> 8


def _signed_field(a, offset, width):
    width = width & 31
    return np.where(width == 0, 0, a >> (offset & 31) << (32 - width) >> (32 - width))


def _bytes_of(words):
    return np.ascontiguousarray(words).view(np.uint8).reshape(len(words), -1)


def _permute(high, low, selector):
    """Each byte of the selector picks one of eight bytes, one of four signs, 0x00 or 0xff."""
    high, low, selector = np.broadcast_arrays(high, low, selector)
    choices = np.zeros((len(low), 14), np.uint8)
    choices[:, :4], choices[:, 4:8], choices[:, 13] = _bytes_of(low), _bytes_of(high), 0xFF
    choices[:, 8:12] = (choices[:, 1:8:2] >> 7) * 0xFF
    return np.take_along_axis(choices, np.minimum(_bytes_of(selector), 13), axis=1).view(np.uint32)[:, 0]


def _reverse_bits(a):
    return np.packbits(np.unpackbits(_bytes_of(a), axis=1, bitorder="little")[:, ::-1], bitorder="little").view(
        np.uint32
    )


def _leading_zeros(a):
    return np.where(a == 0, -1, 32 - np.frexp(a.astype(np.float64))[1])


def _dot2(a, b, c):
    first, second = (_bytes_of(each).view(np.float16).astype(np.float64) for each in (a, b))
    return (first * second).sum(axis=1) + c


def is_of_class(bits, classes):
    """From bit 0, the classes are signalling and quiet NaN, then -Inf, normal, subnormal, 0, and those up to +Inf."""
    magnitude = bits & 0x7FFFFFFF
    size = np.searchsorted([1, 0x00800000, 0x7F800000], magnitude, side="right")
    place = np.where(bits >> 31, 5 - size, 6 + size)
    place = np.where(magnitude > 0x7F800000, magnitude >> 22 & 1, place)
    return (classes >> place) & 1 == 1


COMPARISONS = {
    "eq": operator.eq,
    "ne": operator.ne,
    "neq": operator.ne,
    "lt": operator.lt,
    "le": operator.le,
    "gt": operator.gt,
    "ge": operator.ge,
    "lg": lambda a, b: (a < b) | (a > b),
    "nlg": lambda a, b: ~((a < b) | (a > b)),
    "nlt": lambda a, b: ~(a < b),
    "nle": lambda a, b: ~(a <= b),
    "ngt": lambda a, b: ~(a > b),
    "nge": lambda a, b: ~(a >= b),
    "o": lambda a, b: (a == a) & (b == b),
    "u": lambda a, b: (a != a) | (b != b),
}

# By the kinds of the result and the sources, and then by the names that gfx9 and gfx12 give the instruction.
_FUNCTIONS = {
    "u32 u32": {
        "mov_b32 accvgpr_read_b32 accvgpr_write_b32 accvgpr_mov_b32": lambda a: a,
        "add_u32 add_nc_u32 add_i32 add_nc_i32": operator.add,
        "sub_u32 sub_nc_u32 sub_i32 sub_nc_i32": operator.sub,
        "subrev_u32 subrev_nc_u32": lambda a, b: b - a,
        "add3_u32": lambda a, b, c: a + b + c,
        "mul_lo_u32": operator.mul,
        "mul_hi_u32": lambda a, b: a.astype(np.uint64) * b >> 32,
        "mul_u32_u24": lambda a, b: _low_24(a) * _low_24(b),
        "mad_u32_u24": lambda a, b, c: _low_24(a) * _low_24(b) + c,
        "min_u32": np.minimum,
        "max_u32": np.maximum,
        "not_b32": operator.invert,
        "and_b32": operator.and_,
        "or_b32": operator.or_,
        "xor_b32": operator.xor,
        "or3_b32": lambda a, b, c: a | b | c,
        "and_or_b32": lambda a, b, c: (a & b) | c,
        "xad_u32": lambda a, b, c: (a ^ b) + c,
        "lshlrev_b32": lambda a, b: b << (a & 31),
        "lshrrev_b32": lambda a, b: b >> (a & 31),
        "add_lshl_u32": lambda a, b, c: (a + b) << (c & 31),
        "lshl_add_u32": lambda a, b, c: (a << (b & 31)) + c,
        "lshl_or_b32": lambda a, b, c: (a << (b & 31)) | c,
        "bfe_u32": lambda a, b, c: (a >> (b & 31)) & ((1 << (c & 31)) - 1),
        "bfi_b32": lambda a, b, c: (a & b) | (~a & c),
        "alignbit_b32": lambda a, b, c: (a.astype(np.uint64) << 32 | b) >> (c & 31),
        "bfrev_b32": _reverse_bits,
        "ffbh_u32 clz_i32_u32": _leading_zeros,
        "perm_b32": _permute,
    },
    "i32 i32": {
        "ashrrev_i32": lambda a, b: b >> (a & 31),
        "bfe_i32": _signed_field,
        "mul_i32_i24": lambda a, b: _low_24(a) * _low_24(b),
        "mad_i32_i24": lambda a, b, c: _low_24(a) * _low_24(b) + c,
        "mul_hi_i32": lambda a, b: a.astype(np.int64) * b >> 32,
        "min_i32": np.minimum,
        "max_i32": np.maximum,
        "med3_i32": _median,
        "minmax_i32": lambda a, b, c: np.maximum(np.minimum(a, b), c),
        "maxmin_i32": lambda a, b, c: np.minimum(np.maximum(a, b), c),
    },
    "u16 u16": {
        "mov_b16": lambda a: a,
        "lshlrev_b16": lambda a, b: b << (a & 15),
        "lshrrev_b16": lambda a, b: b >> (a & 15),
    },
    "f32 f32": {
        "add_f32": operator.add,
        "sub_f32": operator.sub,
        "subrev_f32": lambda a, b: b - a,
        "mul_f32": operator.mul,
        "fma_f32 fmac_f32 fmaak_f32 fmamk_f32": fma,
        "mad_f32 mac_f32 madak_f32 madmk_f32": lambda a, b, c: a * b + c,
        "min_f32 min_num_f32": np.fmin,
        "max_f32 max_num_f32": np.fmax,
        "med3_f32 med3_num_f32": _median,
        "minmax_num_f32": lambda a, b, c: np.fmax(np.fmin(a, b), c),
        "maxmin_num_f32": lambda a, b, c: np.fmin(np.fmax(a, b), c),
        "exp_f32": lambda a: np.exp2(a.astype(np.float64)),
        "rcp_f32 rcp_iflag_f32": np.reciprocal,
        "rndne_f32": np.rint,
        "trunc_f32": np.trunc,
    },
    "f64 f64": {
        "add_f64": operator.add,
        "mul_f64": operator.mul,
        "fma_f64 fmac_f64": _fma_f64,
        "max_f64 max_num_f64": np.fmax,
        "rcp_f64": np.reciprocal,
    },
    "u64 u32 u64": {"lshlrev_b64": lambda a, b: b << (a & 63), "lshrrev_b64": lambda a, b: b >> (a & 63)},
    "i64 i32 i64": {"ashrrev_i64": lambda a, b: b >> (a & 63)},
    "u32 u16": {"pack_b32_f16": lambda a, b: b.astype(np.uint32) << 16 | a},
    "f32 f32 i32": {"ldexp_f32": np.ldexp},
    "f32 u32 u32 f32": {"dot2_f32_f16 dot2c_f32_f16": _dot2},
    "u32 f32": {"cvt_u32_f32": _to_integer(np.uint32)},
    "i32 f32": {"cvt_i32_f32": _to_integer(np.int32)},
    "u32 f64": {"cvt_u32_f64": _to_integer(np.uint32)},
    "f32 u32": {"cvt_f32_u32": lambda a: a},
    "f32 i32": {"cvt_f32_i32": lambda a: a},
    "f32 f16": {"cvt_f32_f16": lambda a: a},
    "f32 f64": {"cvt_f32_f64": lambda a: a},
    "f16 f32": {"cvt_f16_f32": lambda a: a},
    "f64 f32": {"cvt_f64_f32": lambda a: a},
    "f64 u32": {"cvt_f64_u32": lambda a: a},
}
OPERATIONS = {
    name: Operation(kinds.split()[0], tuple(kinds.split()[1:]), function)
    for kinds, functions in _FUNCTIONS.items()
    for names, function in functions.items()
    for name in names.split()
}
