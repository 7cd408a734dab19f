"""Read and spell the values in a problem's id. The text is already in lower case."""

import math
import re
from collections.abc import Collection

from kernelproof.errors import InputError, unknown

MOST_ELEMENTS = 2**48
_SWITCHES = {"1": True, "true": True, "on": True, "yes": True, "0": False, "false": False, "off": False, "no": False}


def parse_count(text: str) -> int:
    """A whole number, written out or as a power of two with a remainder: `4096`, `2^31+1`."""
    if power := re.fullmatch(r"2\^([0-9]{1,2})([+-][0-9]{1,15})?", text):
        count: int = 2 ** int(power[1]) + int(power[2] or 0)
    else:
        count = int(text) if re.fullmatch(r"[0-9](_?[0-9]){0,19}", text) else -1
    if not 0 <= count <= MOST_ELEMENTS:
        raise InputError("expected a whole number from 0 to 2^48, such as 4096 or 2^31+1")
    return count


def parse_scalar(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not (value == 0 or 2.0**-60 <= abs(value) <= 2.0**60):
        raise InputError("expected 0, or a number from 2^-60 to 2^60 in size, such as -1, 0.5 or 1e-3")
    return value + 0.0  # No negative zero.


def parse_switch(text: str) -> bool:
    if text not in _SWITCHES:
        raise InputError("expected 1 or 0")
    return _SWITCHES[text]


def parse_choice(text: str, choices: Collection[str]) -> str:
    if text not in choices:
        raise unknown("value", text, choices)
    return text


def spell(value: object) -> str:
    if isinstance(value, bool):
        return str(int(value))
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)
