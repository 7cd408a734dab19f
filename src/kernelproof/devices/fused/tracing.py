"""Turn an elementwise function into the statements of a CUDA C++ kernel, by calling it on symbols."""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kernelproof.numerics.arrays import MIX_STEPS, Array, Lookup
from kernelproof.numerics.rounding import PortableMath

FLOAT, BOOL, INT = "double", "bool", "long long"
INTEGER_TYPES = {1: "signed char", 2: "short", 4: "int", 8: INT}  # By their size in bytes.

_MIX = "".join(f"x ^= x >> {shift}; x *= {factor}u; " for shift, factor in MIX_STEPS)
PRELUDE = f"""
typedef unsigned long long wrapping;
__device__ inline long long mix(long long wide) {{ unsigned x = (unsigned)wide; {_MIX}return x; }}
template <typename T> __device__ inline T smaller(T x, T y) {{ return x < y || x != x ? x : y; }}
template <typename T> __device__ inline T larger(T x, T y) {{ return x > y || x != x ? x : y; }}
"""


def _operator(method: Callable[..., "Symbol"], sign: str, *, swapped: bool = False) -> Callable[..., "Symbol"]:
    def apply(self: "Symbol", other: object) -> "Symbol":
        return method(self.tracer, sign, other, self) if swapped else method(self.tracer, sign, self, other)

    return apply


class Tracer(PortableMath):
    """The `Math` whose operations each add a statement. Integers have 64 bits, whatever their type in memory."""

    def __init__(self) -> None:
        self.statements: list[str] = []

    def define(self, ctype: str, expression: str) -> "Symbol":
        name = f"v{len(self.statements)}"
        self.statements.append(f"const {ctype} {name} = {expression};")
        return Symbol(self, ctype, name)

    def arithmetic(self, sign: str, x: Any, y: Any) -> "Symbol":
        ctype, (left, right) = _common(x, y)
        if ctype == BOOL or (sign == "/" and ctype != FLOAT) or (sign in ("//", "%", "<<", ">>") and ctype != INT):
            raise TypeError(f"{sign} is not portable for the type {ctype}; convert with to_float or to_int")
        if ctype == INT and sign in ("+", "-", "*", "<<"):  # Signed overflow is undefined in C++.
            left = f"(wrapping){left}"
        return self.define(ctype, f"{left} {'/' if sign == '//' else sign} {right}")

    def bitwise(self, sign: str, x: Any, y: Any) -> "Symbol":
        ctype, (left, right) = _common(x, y)
        return self.define(ctype, f"{left} {sign} {right}")

    def comparison(self, sign: str, x: Any, y: Any) -> "Symbol":
        _, (left, right) = _common(x, y)
        return self.define(BOOL, f"{left} {sign} {right}")

    def where(self, condition: Array, if_true: Array, if_false: Array) -> Array:
        ctype, (first, second) = _common(if_true, if_false)
        return self.define(ctype, f"{condition.name} ? {first} : {second}")

    def minimum(self, x: Array, y: Array) -> Array:
        ctype, operands = _common(x, y)
        return self.define(ctype, f"smaller<{ctype}>({', '.join(operands)})")

    def maximum(self, x: Array, y: Array) -> Array:
        ctype, operands = _common(x, y)
        return self.define(ctype, f"larger<{ctype}>({', '.join(operands)})")

    def sqrt(self, x: Array) -> Array:
        return self.define(FLOAT, f"sqrt({x.name})")

    def exp(self, x: Array) -> Array:
        return self.define(FLOAT, f"exp({x.name})")

    def log(self, x: Array) -> Array:
        return self.define(FLOAT, f"log({x.name})")

    def erfc(self, x: Array) -> Array:
        return self.define(FLOAT, f"erfc({x.name})")

    def rint(self, x: Array) -> Array:
        return self.define(FLOAT, f"rint({x.name})")

    def to_float(self, x: Array) -> Array:
        return self.define(FLOAT, x.name)

    def to_int(self, x: Array) -> Array:
        return self.define(INT, x.name)

    def narrow(self, x: Array, itemsize: int) -> Array:
        return self.define(INTEGER_TYPES[itemsize], x.name)

    def float_bits(self, x: Array) -> Array:
        return self.define(INT, f"__double_as_longlong({x.name})")

    def from_bits(self, bits: Array) -> Array:
        return self.define(FLOAT, f"__longlong_as_double({bits.name})")

    def mix(self, x: Array) -> Array:
        return self.define(INT, f"mix({x.name})")

    def look_up(self, source: Lookup, index: Array) -> Array:
        return self.define(source.table.ctype, f"{source.table.name}[{index.name}]")


@dataclass(eq=False)
class Symbol:
    """A variable of the kernel, which stands for one element of an array."""

    tracer: Tracer
    ctype: str
    name: str

    __add__, __radd__ = _operator(Tracer.arithmetic, "+"), _operator(Tracer.arithmetic, "+", swapped=True)
    __sub__, __rsub__ = _operator(Tracer.arithmetic, "-"), _operator(Tracer.arithmetic, "-", swapped=True)
    __mul__, __rmul__ = _operator(Tracer.arithmetic, "*"), _operator(Tracer.arithmetic, "*", swapped=True)
    __truediv__, __rtruediv__ = _operator(Tracer.arithmetic, "/"), _operator(Tracer.arithmetic, "/", swapped=True)
    __floordiv__, __mod__ = _operator(Tracer.arithmetic, "//"), _operator(Tracer.arithmetic, "%")
    __lshift__, __rshift__ = _operator(Tracer.arithmetic, "<<"), _operator(Tracer.arithmetic, ">>")
    __and__, __or__ = _operator(Tracer.bitwise, "&"), _operator(Tracer.bitwise, "|")
    __xor__ = _operator(Tracer.bitwise, "^")
    __lt__, __le__ = _operator(Tracer.comparison, "<"), _operator(Tracer.comparison, "<=")
    __gt__, __ge__ = _operator(Tracer.comparison, ">"), _operator(Tracer.comparison, ">=")
    __eq__, __ne__ = _operator(Tracer.comparison, "=="), _operator(Tracer.comparison, "!=")  # type: ignore[assignment]

    def __neg__(self) -> "Symbol":
        return self.tracer.define(_kind(self), f"-{self.name}")

    def __invert__(self) -> "Symbol":
        return self.tracer.define(_kind(self), f"!{self.name}" if self.ctype == BOOL else f"~{self.name}")

    def __abs__(self) -> "Symbol":
        name = self.name
        return self.tracer.define(
            _kind(self), f"fabs({name})" if self.ctype == FLOAT else f"{name} < 0 ? -{name} : {name}"
        )

    def __bool__(self) -> bool:
        raise TypeError("an elementwise function cannot branch on a value; use xp.where, or a keyword argument")


def _kind(value: Any) -> str:
    if isinstance(value, Symbol):
        return value.ctype if value.ctype in (FLOAT, BOOL) else INT
    if isinstance(value, bool):
        return BOOL
    return FLOAT if isinstance(value, float) else INT


def _common(*operands: Any) -> tuple[str, list[str]]:
    """The type in which operands meet, and their text. Only a whole literal may stand beside a float."""
    kinds = {_kind(operand) for operand in operands}
    ctype = FLOAT if FLOAT in kinds else INT if INT in kinds else BOOL
    if any(isinstance(operand, Symbol) and _kind(operand) != ctype for operand in operands):
        raise TypeError(f"operands of the types {sorted(kinds)} are not portable; convert with to_float or to_int")
    return ctype, [operand.name if isinstance(operand, Symbol) else _literal(operand, ctype) for operand in operands]


def _literal(value: float, ctype: str) -> str:
    if ctype == BOOL:
        return str(value).lower()
    if ctype == INT:
        return f"(long long){int(value) % 2**64}ULL"
    if math.isfinite(value):
        return f"({float(value).hex()})"
    return f"__longlong_as_double({struct.unpack('q', struct.pack('d', value))[0]}LL)"
