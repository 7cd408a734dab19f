"""A matmul problem, and its one-line form."""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from kernelproof.errors import InputError, unknown
from kernelproof.numerics.formats import F32, I32, parse_format
from kernelproof.numerics.layout import Operand, Triple
from kernelproof.ops.base import Evidence, Problem, Sampling, Trial
from kernelproof.ops.matmul import causes, trials
from kernelproof.ops.matmul.arithmetic import Arithmetic, default_accumulator
from kernelproof.ops.matmul.placement import Placement, parse_ld, parse_views, placement_keys
from kernelproof.ops.matmul.suites import edges, smoke
from kernelproof.ops.values import MOST_ELEMENTS, parse_choice, parse_count, parse_scalar, parse_switch, spell


class Overlap(InputError):
    """The batches of an operand share memory."""


def _parse_layout(text: str) -> str:
    """To one letter each for A, B, C and D. Two letters leave C and D row-major; a third is for both."""
    if not (2 <= len(text) <= 4 and set(text) <= set("nt")):
        raise InputError("expected n (row-major) or t (column-major) for A, B and, optionally, the output, as in nt")
    return text + {2: "nn", 3: text[-1], 4: ""}[len(text)]


def _spell_layout(letters: str) -> str:
    return letters if letters[2] != letters[3] else letters[:3] if letters[3] == "t" else letters[:2]


_KEYS: dict[str, Callable[[str], Any]] = {  # In the order of an id.
    "m": parse_count,
    "n": parse_count,
    "k": parse_count,
    "dtype": parse_format,
    "batch": parse_count,
    "out": parse_format,
    "layout": _parse_layout,
    "alpha": parse_scalar,
    "beta": parse_scalar,
    "c": functools.partial(parse_choice, choices=("none", "separate", "inplace")),
    "tf32": parse_switch,
    "acc": parse_format,
    "partials": parse_format,
    "subnormals": functools.partial(parse_choice, choices=("keep", "flush")),
    **{
        key: parse
        for letter in "abcd"
        for key, parse in zip(placement_keys(letter), (parse_ld, parse_count, parse_count, parse_views), strict=True)
    },
}
_TF32_NAMES = ("tf32", "xf32")


@functools.lru_cache(maxsize=4096)
def _parse(key: str, text: str) -> Any:
    if key not in _KEYS:
        raise unknown("key", key, _KEYS)
    try:
        return _KEYS[key](text)
    except InputError as error:
        raise InputError(f"{key}={text[:80]}: {error}") from None


@dataclass(frozen=True)
class Matmul(Problem):
    op: ClassVar[str] = "matmul"
    keys: ClassVar[Collection[str]] = _KEYS
    positional: ClassVar[tuple[str, ...]] = ("a", "b")
    suites: ClassVar[Mapping[str, Callable[[], Iterator[str]]]] = {"smoke": smoke, "edges": edges}

    m: int
    n: int
    k: int
    batch: int
    arithmetic: Arithmetic
    c_mode: str  # none, separate or inplace.
    placements: tuple[Placement, ...]  # Of A, B, C and D. Without a separate C, its placement is D's.

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> "Matmul":
        if fields.get("dtype") in _TF32_NAMES:
            fields = {"tf32": "1", **fields, "dtype": "f32"}
        values = {key: _parse(key, text) for key, text in fields.items()}
        if missing := [key for key in "mnk" if key not in values]:
            raise InputError(f"no {' or '.join(missing)} is given; a matmul needs m, n and k, as in m=128,n=128,k=128")
        m, n, k, batch = values["m"], values["n"], values["k"], values.get("batch", 1)
        dtype = values.get("dtype", F32)
        acc = values.get("acc", default_accumulator(dtype))
        arithmetic = Arithmetic(
            dtype,
            values.get("out", I32 if dtype.is_integer else dtype),
            acc,
            values.get("partials", acc),
            tf32=values.get("tf32", False),
            may_flush=values.get("subnormals") == "flush",
            alpha=values.get("alpha", 1.0),
            beta=values.get("beta", 0.0),
        )
        c_mode = values.get("c", "separate" if arithmetic.beta else "none")
        if c_mode == "none" and arithmetic.beta:
            raise InputError(f"c=none contradicts beta={spell(arithmetic.beta)}; leave one of them out")
        placements = {
            letter: Placement.from_values(letter, order == "t", values, shape)
            for letter, order, shape in zip("abcd", values.get("layout", "nnnn"), _shapes(batch, m, n, k), strict=True)
        }
        if c_mode != "separate":
            for key, instead in zip(placement_keys("c"), placement_keys("d"), strict=True):
                if key in values:
                    raise InputError(f"{key} describes a separate C, and there is none; for the output give {instead}")
            placements["c"] = replace(placements["d"], letter="c")
        problem = cls(m, n, k, batch, arithmetic, c_mode, tuple(placements.values()))
        problem._check_memory()
        return problem

    @classmethod
    def canonical(cls, key: str, value: str) -> str:
        if key == "dtype" and value in _TF32_NAMES:
            return "tf32"
        parsed = _parse(key, value)
        return _spell_layout(parsed) if key == "layout" else spell(parsed)

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        arithmetic = self.arithmetic
        dtype = arithmetic.dtype
        layout = _spell_layout("".join("nt"[placement.transposed] for placement in self.placements))
        optional: dict[str, tuple[object, object]] = {  # The value, and its default.
            "batch": (self.batch, 1),
            "out": (arithmetic.out, I32 if dtype.is_integer else dtype),
            "layout": (layout, "nn"),
            "alpha": (arithmetic.alpha, 1.0),
            "beta": (arithmetic.beta, 0.0),
            "c": (self.c_mode, "separate" if arithmetic.beta else "none"),
            "tf32": (arithmetic.tf32, False),
            "acc": (arithmetic.acc, default_accumulator(dtype)),
            "partials": (arithmetic.partials, arithmetic.acc),
            "subnormals": ("flush" if arithmetic.may_flush else "keep", "keep"),
        }
        fields = {"m": str(self.m), "n": str(self.n), "k": str(self.k), "dtype": str(dtype)}
        fields |= {key: spell(value) for key, (value, default) in optional.items() if defaults or value != default}
        for placement, shape in zip(self.placements, _shapes(self.batch, self.m, self.n, self.k), strict=True):
            if defaults or placement.letter != "c" or self.c_mode == "separate":
                fields |= placement.fields(shape, defaults=defaults)
        return fields

    def matches(self, wanted: Mapping[str, Collection[str]]) -> bool:
        if self.arithmetic.tf32 and "dtype" in wanted:  # It is a type of its own here, unless the key tf32 is named.
            names = ("tf32", "f32") if "tf32" in wanted else ("tf32",)
            wanted = {**wanted, "dtype": ["f32" for name in names if name in wanted["dtype"]]}
        return super().matches(wanted)

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        """All four, whether or not there is a C."""
        dtype, out = self.arithmetic.dtype, self.arithmetic.out
        shapes = _shapes(self.batch, self.m, self.n, self.k)
        parts = zip(("a", "b", "c", "out"), (dtype, dtype, out, out), shapes, self.placements, strict=True)
        return {name: placement.operand(name, fmt, shape) for name, fmt, shape, placement in parts}

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(self.operands[name] for name in ("abc" if self.c_mode == "separate" else "ab"))

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self.operands["out"],)

    @property
    def in_place(self) -> Mapping[str, str]:
        return {"out": "c"} if self.c_mode == "inplace" else {}

    @property
    def batched(self) -> bool:
        return self.batch != 1

    @property
    def scalars(self) -> dict[str, float]:
        number = int if self.arithmetic.out is I32 else float
        scalars = {} if self.arithmetic.alpha == 1 else {"alpha": number(self.arithmetic.alpha)}
        return scalars if self.c_mode == "none" else scalars | {"beta": number(self.arithmetic.beta)}

    def may_be_zero(self, output: str) -> bool:
        return not (self.output.size and (self.arithmetic.beta or (self.k and self.arithmetic.alpha)))

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        return trials.plan(str(self), self.operands, self.arithmetic, sampling)

    def explain(self, evidence: Evidence) -> str | None:
        return causes.explain(self.operands, self.arithmetic, self.c_mode, evidence)

    def _check_memory(self) -> None:
        if any("broadcast" in view for view in self.placements[-1].views):
            raise InputError("the output cannot be broadcast; leave broadcast out of view_d, and stride_d above 0")
        for operand, placement in reversed(list(zip(self.operands.values(), self.placements, strict=True))):
            if not operand.size and math.prod(filter(None, operand.shape)) > MOST_ELEMENTS:
                raise InputError(
                    f"{operand.name} is empty, but its other sizes multiply to over 2^48; make them smaller"
                )
            if operand.overlaps:
                stride, ld, _ = placement.steps(operand.shape)
                letter = placement.letter
                raise Overlap(
                    f"with ld{letter}={ld} and stride_{letter}={stride}, the batches of {letter.upper()} overlap in "
                    f"memory; leave stride_{letter} out, or raise it"
                )


def _shapes(batch: int, m: int, n: int, k: int) -> tuple[Triple, ...]:
    return (batch, m, k), (batch, k, n), (batch, m, n), (batch, m, n)
