"""Read and spell the values in a problem's id. The text is already in lower case."""

import functools
import math
import re
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from kernelproof.config.text import SWITCHES
from kernelproof.errors import InputError, unknown
from kernelproof.numerics.formats import BF16, F16, F32, F64, Format, parse_format

MOST_ELEMENTS = 2**48
_Parser = TypeVar("_Parser", bound=Callable[..., object])


def accepts(values: str) -> Callable[[_Parser], _Parser]:
    """Say which values a parser accepts, for the column "Values" of docs/reference/keys.md."""

    def mark(parse: _Parser) -> _Parser:
        vars(parse)["accepted_values"] = values
        return parse

    return mark


def listed(words: Collection[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


@accepts("a count")
def parse_count(text: str) -> int:
    """A whole number, written out or as a power of two with a remainder: `4096`, `2^31+1`."""
    if len(text) < 15 and text.isascii() and text.isdigit():
        return int(text)
    if power := re.fullmatch(r"2\^([0-9]{1,2})([+-][0-9]{1,15})?", text):
        count: int = 2 ** int(power[1]) + int(power[2] or 0)
    else:
        count = int(text) if re.fullmatch(r"[0-9](_?[0-9]){0,19}", text) else -1
    if not 0 <= count <= MOST_ELEMENTS:
        raise InputError("expected a whole number from 0 to 2^48, such as 4096 or 2^31+1")
    return count


@accepts("a number")
def parse_scalar(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (value == 0 or 2.0**-60 <= abs(value) <= 2.0**60):
        raise InputError("expected 0, or a number from 2^-60 to 2^60 in size, such as -1, 0.5 or 1e-3")
    return value + 0.0  # No negative zero.


@accepts("`0`, `1`")
def parse_switch(text: str) -> bool:
    if text not in SWITCHES:
        raise InputError("expected 1 or 0")
    return SWITCHES[text]


def parse_choice(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise unknown("value", text, choices)
    return text


def choice(*choices: str) -> Callable[[str], str]:
    return accepts(listed(choices))(functools.partial(parse_choice, choices=choices))


@accepts("a type, or `none`")
def parse_optional_format(text: str) -> Format | None:
    return None if text == "none" else parse_format(text)


@accepts("`f64`, `f32`, `f16`, `bf16`")
def parse_wide_format(text: str) -> Format:
    if (fmt := parse_format(text)) not in (F64, F32, F16, BF16):
        raise InputError("expected f64, f32, f16 or bf16")
    return fmt


class Gradients(tuple[str, ...]):
    """The inputs that a backward problem is to differentiate. A lone 1 stands for all."""

    def __str__(self) -> str:
        return "+".join(self) or "0"

    @classmethod
    @accepts("`0`, `1` for all inputs, or their names joined by `+`")
    def parse(cls, text: str) -> "Gradients":
        if text in SWITCHES:
            return cls(["1"] if SWITCHES[text] else [])
        return cls(sorted(set(text.split("+"))))

    def among(self, names: Sequence[str]) -> tuple[str, ...]:
        for name in set(self) - {"1", *names}:
            raise InputError(f"backward={self}: {unknown('input', name, names)}")
        return tuple(name for name in names if name in self or "1" in self)


class Sizes(tuple[int, ...]):
    """One number for each axis, as in 3x3."""

    def __str__(self) -> str:
        return "x".join(map(str, self))


class Groups(tuple[int, ...]):
    """The size of each group, as in 3+0+5."""

    def __str__(self) -> str:
        return "+".join(map(str, self))


class Views(tuple[str, ...]):
    """What sets an operand's place in memory apart from its layout, as in step+transposed."""

    def __str__(self) -> str:
        return "+".join(self) or "plain"


class Bounds(tuple[float, float]):
    """A lower and a higher limit, as in 0..6."""

    def __str__(self) -> str:
        return "..".join(map(spell, self))


@accepts("sizes")
def parse_sizes(text: str) -> Sizes:
    if text.count("x") > 2:
        raise InputError("expected one to three numbers, such as 56x56")
    return Sizes(map(parse_count, text.split("x")))


@accepts("`nchw`, `nhwc`")
def parse_image_layout(text: str) -> str:
    """Read a layout of any rank, and spell it as for two dimensions."""
    if re.fullmatch(r"nc(w|hw|dhw)|channels_first", text):
        return "nchw"
    if re.fullmatch(r"n(w|hw|dhw)c|channels_last", text):
        return "nhwc"
    raise InputError("expected nchw, or nhwc for channels last")


@accepts("counts joined by `+`, as in `5+0+19`")
def parse_groups(text: str) -> Groups:
    return Groups(map(parse_count, text.split("+")))


@accepts("two numbers, as in `0..6`")
def parse_bounds(text: str) -> Bounds:
    low, dots, high = text.partition("..")
    if not dots or parse_scalar(low) >= parse_scalar(high):
        raise InputError("expected a lower and a higher bound, such as 0..6")
    return Bounds((parse_scalar(low), parse_scalar(high)))


def spell(value: object) -> str:
    if value is None:
        return "none"
    if isinstance(value, bool):
        return str(int(value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
