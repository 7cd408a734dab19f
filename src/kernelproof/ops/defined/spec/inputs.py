"""What a definition says of one input: `bf16[rows,2*half] positive`."""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from kernelproof.errors import InputError, unknown
from kernelproof.numerics.formats import (
    BF16,
    BOOL,
    E4M3,
    E4M3_FNUZ,
    E5M2,
    E5M2_FNUZ,
    E8M0,
    F16,
    F32,
    F64,
    I8,
    I16,
    I32,
    I64,
    U8,
    Format,
    find_format,
)
from kernelproof.ops.defined.spec.placement import Layout

U16 = replace(U8, name="u16", array_name="uint16", itemsize=2, precision=16, largest=2.0**16 - 1)
U32 = replace(U8, name="u32", array_name="uint32", itemsize=4, precision=32, largest=2.0**32 - 1)
_FORMATS = (F64, F32, F16, BF16, E4M3, E5M2, E4M3_FNUZ, E5M2_FNUZ, E8M0, I64, I32, I16, I8, U32, U16, U8, BOOL)
TYPES = {fmt.array_name: fmt for fmt in _FORMATS}  # By torch's names.
Maker = Callable[[dict[str, int], Any], Any]  # Gives an input from the sizes and a torch.Generator.
WHOLE_NUMBERS = 2**53  # Up to here, fp64 holds them.
_EXAMPLE = "'bf16[rows,4096]', 'f32[cols] positive' or 'i64[rows] 0..cols-1'"
_SPEC = re.compile(r"\s*([\w.]+)\s*\[([^]]*)\]\s*(.*?)\s*", re.DOTALL)
_RANGE = re.compile(r"(.+?)\.\.(.+?)(?:\s+or\s+(.+))?")
_WORD = re.compile(r"(?:^|[\s,]+)(unique|sorted|no\s+(?:nan|[+-]?inf))$", re.IGNORECASE)
_NON_FINITE = {"no nan": ("nan",), "no inf": ("+inf", "-inf"), "no +inf": ("+inf",), "no -inf": ("-inf",)}
_LONGEST = 300
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.USub: operator.neg,
}


class MakerFailed(InputError):
    """The function that makes an input has raised, or has given something else than its text says."""


@dataclass(frozen=True, slots=True)
class Input:
    """The type, shape and domain of one input."""

    name: str
    format: Format
    dims: tuple[str, ...]  # Each is arithmetic on the sizes.
    domain: str  # Empty, finite or positive.
    range: tuple[str, ...]  # Empty, or the least and the largest value, and perhaps one further.
    without: frozenset[str] = frozenset()  # Of nan, +inf and -inf.
    is_unique: bool = False
    is_sorted: bool = False
    make: Maker | None = None
    # The rest comes from an example.
    scale: float = 1.0  # Of ordinary values.
    layout: Layout | None = None
    is_parameter: bool = False  # Of a module.
    exact_values: tuple[float, ...] = ()  # Of 0, 1 and -1, those that the example holds and the call with zeros must.
    own_values: Maker | None = None  # Gives the example's values, if one call is to have them.
    has_both_signs: bool = False  # The range is that of the magnitudes.
    is_junk: bool = False  # The reference only writes to it.

    @classmethod
    def parse(cls, name: str, given: object) -> "Input":
        """Read a text, or a pair of a text and the function that makes the values."""
        text, make = given if isinstance(given, tuple) and len(given) == 2 and callable(given[1]) else (given, None)
        if callable(text):
            raise InputError("a function needs the type and shape beside it, as in ('i32[seqs,blocks]', make_table)")
        if not isinstance(text, str) or len(text) > _LONGEST or not (found := _SPEC.fullmatch(text)):
            raise InputError(f"expected a type and a shape, such as {_EXAMPLE}")
        dims = tuple(dim.strip() for dim in found[2].strip().removesuffix(",").split(",")) if found[2].strip() else ()
        return cls(name, parse_type(found[1]), dims, "", ()).with_domain(found[3], make)

    def with_domain(self, text: str, make: Maker | None = None) -> "Input":
        fmt, words, text = self.format, [], text.strip()
        while found := _WORD.search(text):
            words.append(" ".join(found[1].lower().split()))
            text = text[: found.start()]
        ends = _RANGE.fullmatch(text)
        if not (ends or make) and fmt.is_integer and fmt is not BOOL:
            raise InputError("an integer needs a range, as in 'i64[rows] 0..cols-1'; both ends are included")
        if not ends and text.lower() not in (("",) if fmt.is_integer else ("", "finite", "positive")):
            raise unknown("domain", text, ("finite", "positive", "LOW..HIGH", "unique", "sorted", *_NON_FINITE))
        if "unique" in words and not (ends and fmt.is_integer):
            raise InputError("unique is for integers with a range, as in 'i64[tokens] 0..slots-1 unique'")
        if "sorted" in words and not (ends and ends[3] is None):
            raise InputError("sorted needs a range without `or`, as in 'i32[seqs+1] 0..tokens sorted'")
        return replace(
            self,
            domain="" if ends else text.lower(),
            range=tuple(filter(None, ends.groups())) if ends else (),
            without=frozenset(name for word in words for name in _NON_FINITE.get(word, ())),
            is_unique="unique" in words,
            is_sorted="sorted" in words,
            make=make,
        )

    @property
    def is_wide(self) -> bool:
        """Whether it is floating, with 16 bits or more."""
        return not self.format.is_integer and self.format.itemsize > 1

    @property
    def is_unbounded(self) -> bool:
        return self.is_drawn_freely and not (self.format.is_integer or self.range or self.domain)

    @property
    def is_confined(self) -> bool:
        """Whether a range or a sign limits its values, so that it gets no zeros but for its `exact_values`."""
        return bool(self.range) or self.domain == "positive"

    @property
    def may_be_nan(self) -> bool:
        return self.is_unbounded and "nan" not in self.without

    @property
    def infinities(self) -> tuple[float, ...]:
        """The infinities that this input may hold."""
        if not (self.is_unbounded and self.format.has_inf):
            return ()
        return tuple(float(name) for name in ("+inf", "-inf") if name not in self.without)

    @property
    def is_drawn_freely(self) -> bool:
        """Whether its values are ours to shape, each on its own."""
        return not (self.make or self.is_sorted or self.is_unique or self.format is E8M0)

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        lengths = [evaluate(dim, sizes) for dim in self.dims]
        for dim, length in zip(self.dims, lengths, strict=True):
            if length < 1 or length % 1:
                raise InputError(f"the length {dim} is {length:g}; it must be a whole number, 1 or more")
        return tuple(map(int, lengths))

    def limits(self, sizes: Mapping[str, int]) -> tuple[float, ...]:
        limits, fmt = tuple(evaluate(end, sizes) for end in self.range), self.format
        most = min(fmt.largest, WHOLE_NUMBERS) if fmt.is_integer else fmt.largest
        least = 0 if fmt in (U32, U16, U8, BOOL) else fmt.smallest if fmt is E8M0 else -most - fmt.is_integer
        for limit in limits:
            if not least <= limit <= most or (fmt.is_integer and limit % 1):
                raise InputError(f"{limit:g} is not a value of {fmt}; give one from {least:g} to {most:g}")
        if limits and limits[0] > limits[1]:
            raise InputError(f"the range {limits[0]:g}..{limits[1]:g} is empty; give the least value first")
        if self.is_unique and self.dims and (needed := self.shape(sizes)[-1]) > limits[1] - limits[0] + 1:
            raise InputError(f"{needed} unique values do not fit into {limits[0]:g}..{limits[1]:g}; widen the range")
        return limits

    def held_limits(self, sizes: Mapping[str, int]) -> tuple[float, ...]:
        """The limits, with each end moved inwards to a value of the type, so that no rounding leaves the range."""
        limits = self.limits(sizes)
        if not limits or self.format.is_integer:
            return limits
        low, high = _held_above(limits[0], self.format), -_held_above(-limits[1], self.format)
        return (low, high, *limits[2:]) if low <= high else limits


@functools.lru_cache(256)
def _held_above(value: float, fmt: Format) -> float:
    """The least number of a format that is not below a value."""
    half_spacing = 2.0 ** (math.frexp(max(abs(value), fmt.smallest_normal))[1] - 1) * fmt.roundoff
    nearest = float(fmt.round([value])[0])
    return nearest if nearest >= value else float(fmt.round([value + half_spacing])[0])


def parse_type(text: str) -> Format:
    names = {fmt.name: fmt for fmt in TYPES.values()}
    fmt = (names | TYPES | {"long": I64}).get(text.lower().removeprefix("torch.")) or find_format(text)
    if fmt is None or fmt.name not in names:
        raise unknown("type", text, names)
    return fmt


def has_shape(text: object) -> bool:
    """Whether what is given for an input starts with a type and a shape, and is not a domain alone."""
    text = text[0] if isinstance(text, tuple) and text else text
    return isinstance(text, str) and _SPEC.fullmatch(text) is not None


def unused(name: str, taken: Sequence[str]) -> str:
    """A name like this one that no input has."""
    return unused(f"{name}_", taken) if name in taken else name


def names_in(text: str) -> set[str]:
    return set(re.findall(r"\b[^\W\d]\w*", text))


@functools.lru_cache(1024)
def _parsed(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def evaluate(text: str, sizes: Mapping[str, int]) -> float:
    def value(node: ast.expr) -> Any:
        match node:
            case ast.Constant(int() | float() as number) if math.isfinite(number):
                return number
            case ast.Name(name):
                if name not in sizes:
                    raise InputError(f"sizes has no {name}; add it, as in sizes={{{name!r}: 1000}}")
                return sizes[name]
            case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(left), value(right))
            case ast.UnaryOp(sign, operand) if type(sign) in _OPERATORS:
                return _OPERATORS[type(sign)](value(operand))
        raise SyntaxError

    try:
        return float(value(_parsed(text)))
    except InputError:
        raise
    except (SyntaxError, ValueError, ArithmeticError):
        raise InputError(f"{text!r} cannot be worked out; use numbers, sizes and + - * / //") from None
