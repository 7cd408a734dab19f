"""The keys of a matmul's id, and the values that each takes."""

import functools
from collections.abc import Callable
from typing import Any

from kernelproof.errors import InputError, about, unknown
from kernelproof.numerics.formats import parse_format
from kernelproof.numerics.packing import SWIZZLES
from kernelproof.ops.matmul.epilogue import ACTIVATIONS
from kernelproof.ops.matmul.placement import parse_ld, parse_views, placement_keys
from kernelproof.ops.matmul.scaling import MODES
from kernelproof.ops.values import (
    choice,
    parse_bounds,
    parse_count,
    parse_groups,
    parse_optional_format,
    parse_scalar,
    parse_switch,
)


def _parse_layout(text: str) -> str:
    """To one letter each for A, B, C and D. Two letters leave C and D row-major; a third is for both."""
    if not (2 <= len(text) <= 4 and set(text) <= set("nt")):
        raise InputError("expected n (row-major) or t (column-major) for A, B and, optionally, the output, as in nt")
    return text + {2: "nn", 3: text[-1], 4: ""}[len(text)]


def spell_layout(letters: str) -> str:
    return letters if letters[2] != letters[3] else letters[:3] if letters[3] == "t" else letters[:2]


KEYS: dict[str, Callable[[str], Any]] = {  # In the order of an id.
    "m": parse_count,
    "n": parse_count,
    "k": parse_count,
    "dtype": parse_format,
    "dtype_b": parse_format,
    "batch": parse_count,
    "groups": parse_groups,
    "group_axis": choice("m", "k"),
    "out": parse_format,
    "layout": _parse_layout,
    "alpha": parse_scalar,
    "beta": parse_scalar,
    "c": choice("none", "separate", "inplace"),
    "scale": choice(*MODES),
    "scale_b": choice(*MODES),
    "swizzle": choice("none", *SWIZZLES),
    "pack": parse_switch,
    "alpha_vector": parse_switch,
    "scale_c": parse_switch,
    "scale_d": parse_switch,
    "bias": parse_optional_format,
    "bias_axis": choice("m", "n"),
    "act": choice(*ACTIVATIONS),
    "clamp": parse_bounds,
    "aux": parse_optional_format,
    "backward": parse_switch,
    "dbias": choice("none", "d", "a", "b"),
    "amax": parse_switch,
    "saturate": parse_switch,
    "tf32": parse_switch,
    "acc": parse_format,
    "fast_acc": parse_switch,
    "partials": parse_format,
    "subnormals": choice("keep", "flush"),
    **{
        key: reader
        for letter in "abcd"
        for key, reader in zip(placement_keys(letter), (parse_ld, parse_count, parse_count, parse_views), strict=True)
    },
}
EXTRAS = {"dtype_b", "groups", "group_axis", *list(KEYS)[list(KEYS).index("scale") : list(KEYS).index("saturate")]}
TF32_NAMES = ("tf32", "xf32")


@functools.lru_cache(maxsize=4096)
def parse(key: str, text: str) -> Any:
    if key not in KEYS:
        raise unknown("key", key, KEYS)
    with about(f"{key}={text[:80]}"):
        return KEYS[key](text)
