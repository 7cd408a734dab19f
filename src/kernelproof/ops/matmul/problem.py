"""A matmul problem, and its one-line form."""

import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from kernelproof.errors import InputError
from kernelproof.numerics.formats import BF16, F32, I32, PACKED_F4, PACKED_F6, Format
from kernelproof.numerics.layout import Operand, Triple
from kernelproof.numerics.packing import element_bits
from kernelproof.ops.base import BuiltIn, Evidence, LeftOut, Problem, Sampling, Suite, Trial
from kernelproof.ops.matmul import causes, codebooks, extras, trials
from kernelproof.ops.matmul.arithmetic import Arithmetic, default_accumulator
from kernelproof.ops.matmul.epilogue import PLAIN, Epilogue
from kernelproof.ops.matmul.grouped import GroupedMatmul
from kernelproof.ops.matmul.keys import EXTRAS, KEYS, TF32_NAMES, parse, spell_layout
from kernelproof.ops.matmul.placement import Placement, placement_keys
from kernelproof.ops.matmul.scaling import Scaling
from kernelproof.ops.matmul.suites import SUITES
from kernelproof.ops.values import MOST_ELEMENTS, spell

_EPILOGUE = ("scale_c", "scale_d", "bias", "bias_axis", "act", "clamp", "aux", "backward", "dbias", "amax")
_PACKED = {"f4": PACKED_F4, "f6": PACKED_F6}


class Overlap(InputError):
    """The batches of an operand share memory."""


@dataclass(frozen=True)
class Matmul(BuiltIn):
    op: ClassVar[str] = "matmul"
    positional: ClassVar[tuple[str, ...]] = ("a", "b")
    suites: ClassVar[Mapping[str, Suite]] = SUITES
    solves_on_demand: ClassVar[bool] = True

    m: int
    n: int
    k: int
    batch: int
    arithmetic: Arithmetic
    epilogue: Epilogue
    c_mode: str  # none, separate or inplace.
    placements: tuple[Placement, ...]  # Of A, B, C and D. Without a separate C, its placement is D's.

    @classmethod
    def key_names(cls) -> Collection[str]:
        return KEYS

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Problem:
        if fields.get("dtype") in TF32_NAMES:
            if "groups" in fields:
                raise InputError("a grouped matmul has no TF32; give dtype=f32")
            fields = {"tf32": "1", **fields, "dtype": "f32"}
        values = {key: parse(key, text) for key, text in fields.items()}
        if "groups" in values:
            return GroupedMatmul.from_fields(fields)
        if missing := [key for key in "mnk" if key not in values]:
            raise InputError(f"no {' or '.join(missing)} is given; a matmul needs m, n and k, as in m=128,n=128,k=128")
        if "group_axis" in values:
            raise InputError("group_axis needs groups, as in groups=3+0+5")
        m, n, k, batch = values["m"], values["n"], values["k"], values.get("batch", 1)
        arithmetic = _arithmetic(values)
        epilogue = Epilogue(**{key: values[key] for key in _EPILOGUE if key in values})
        if epilogue.dbias in ("a", "b") or not epilogue.bias:
            epilogue = replace(epilogue, bias_axis="n")
        epilogue.check(arithmetic, batch)
        c_mode = values.get("c", "separate" if arithmetic.beta else "none")
        if epilogue.scale_c and c_mode == "none":
            raise InputError("scale_c=1 scales C, and there is none; give beta, or leave it out")
        if c_mode == "none" and arithmetic.beta:
            raise InputError(f"c=none contradicts beta={spell(arithmetic.beta)}; leave one of them out")
        placements = {
            letter: Placement.from_values(letter, order == "t", values, shape)
            for letter, order, shape in zip(
                "abcd", values.get("layout", "nnnn"), _shapes(batch, m, n, k, arithmetic), strict=True
            )
        }
        if c_mode != "separate":
            for key, instead in zip(placement_keys("c"), placement_keys("d"), strict=True):
                if key in values:
                    raise InputError(f"{key} describes a separate C, and there is none; for the output give {instead}")
            placements["c"] = replace(placements["d"], letter="c")
        problem = cls(m, n, k, batch, arithmetic, epilogue, c_mode, tuple(placements.values()))
        problem._check_memory()
        return problem

    @classmethod
    def canonical(cls, key: str, value: str) -> str:
        if key == "dtype" and value in TF32_NAMES:
            return "tf32"
        parsed = parse(key, value)
        return spell_layout(parsed) if key == "layout" else spell(parsed)

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        arithmetic = self.arithmetic
        dtype, (first, second) = arithmetic.dtype, arithmetic.scalings
        layout = spell_layout("".join("nt"[placement.transposed] for placement in self.placements))
        optional: dict[str, tuple[object, object]] = {  # The value, and its default.
            "dtype_b": (arithmetic.dtypes[1], dtype),
            "batch": (self.batch, 1),
            "out": (arithmetic.out, _default_output(dtype)),
            "layout": (layout, "nn"),
            "alpha": (arithmetic.alpha, 1.0),
            "beta": (arithmetic.beta, 0.0),
            "c": (self.c_mode, "separate" if arithmetic.beta else "none"),
            "scale": (first.mode, "none"),
            "scale_b": (second.mode, first.mode),
            "swizzle": (first.swizzle, "none"),
            "pack": (first.packed or second.packed, False),
            "alpha_vector": (first.vector, False),
            **{
                key: (getattr(self.epilogue, key), getattr(PLAIN, key))
                for key in _EPILOGUE
                if defaults or self.epilogue != PLAIN
            },
            "saturate": (arithmetic.saturate, arithmetic.out.kind == "f8"),
            "tf32": (arithmetic.tf32, False),
            "acc": (arithmetic.acc, default_accumulator(dtype)),
            "fast_acc": (arithmetic.fast_acc, False),
            "partials": (arithmetic.partials, arithmetic.acc),
            "subnormals": ("flush" if arithmetic.may_flush else "keep", "keep"),
        }
        fields = {"m": str(self.m), "n": str(self.n), "k": str(self.k), "dtype": str(dtype)}
        fields |= {key: spell(value) for key, (value, default) in optional.items() if defaults or value != default}
        for placement, shape in zip(self.placements, self._shapes, strict=True):
            if defaults or placement.letter != "c" or self.c_mode == "separate":
                fields |= placement.fields(shape, defaults=defaults)
        return fields

    def matches(self, wanted: Mapping[str, Collection[str]]) -> bool:
        if self.arithmetic.tf32 and "dtype" in wanted:  # It is a type of its own here, unless the key tf32 is named.
            names = ("tf32", "f32") if "tf32" in wanted else ("tf32",)
            wanted = {**wanted, "dtype": ["f32" for name in names if name in wanted["dtype"]]}
        return super().matches(wanted)

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        narrow = "dtype" in wanted and self.arithmetic.dtype.kind in ("f8", "f6", "f4")
        return narrow or not EXTRAS.isdisjoint(wanted) or EXTRAS.isdisjoint(self.fields())

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        """With C, whether or not there is one."""
        return self._matrices | {operand.name: operand for group in self._extras for operand in group}

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return (*(self._matrices[name] for name in ("abc" if self.c_mode == "separate" else "ab")), *self._extras[0])

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return (self._matrices["out"], *self._extras[1])

    @functools.cached_property
    def _matrices(self) -> dict[str, Operand]:
        arithmetic = self.arithmetic
        pairs = zip(arithmetic.dtypes, arithmetic.scalings, strict=True)
        formats = (*(_PACKED[fmt.kind] if scaling.packed else fmt for fmt, scaling in pairs), *[arithmetic.out] * 2)
        parts = zip(("a", "b", "c", "out"), formats, self._shapes, self.placements, strict=True)
        return {name: placement.operand(name, fmt, shape) for name, fmt, shape, placement in parts}

    @functools.cached_property
    def _extras(self) -> tuple[list[Operand], list[Operand]]:
        return extras.operands(self.arithmetic, self.epilogue, self._matrices["out"], self.k)

    @property
    def _shapes(self) -> tuple[Triple, ...]:
        return _shapes(self.batch, self.m, self.n, self.k, self.arithmetic)

    @property
    def in_place(self) -> Mapping[str, str]:
        return {"out": "c"} if self.c_mode == "inplace" else {}

    @property
    def batched(self) -> bool:
        return self.batch != 1

    @property
    def scalars(self) -> dict[str, object]:
        arithmetic, epilogue = self.arithmetic, self.epilogue
        number = int if arithmetic.out is I32 else float
        scalars: dict[str, object] = {} if arithmetic.alpha == 1 else {"alpha": number(arithmetic.alpha)}
        scalars |= {} if self.c_mode == "none" else {"beta": number(arithmetic.beta)}
        scalars |= {} if epilogue.act == "none" else {"act": epilogue.act}
        return scalars | ({"clamp": epilogue.clamp} if epilogue.act == "clamp" else {})

    def may_be_zero(self, output: str) -> bool:
        if output == "dbias" and self.epilogue.dbias != "d":
            return not self.k
        has_terms = self.arithmetic.beta or self.epilogue.adds_bias or (self.k and self.arithmetic.alpha)
        # A few values can all be cut off.
        return not (self.output.size and has_terms) or (
            self.epilogue.act != "none" and not (self.k and self.arithmetic.alpha)
        )

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        return trials.plan(str(self), self.operands, self.k, self.arithmetic, self.epilogue, sampling)

    def left_out(self) -> Iterator[LeftOut]:
        flat_k = self.operands["a"].broadcasts(2) or self.operands["b"].broadcasts(1)
        return codebooks.left_out(self.k, self.arithmetic, flat_k=flat_k)

    def explain(self, evidence: Evidence) -> str | None:
        arithmetic = self.arithmetic
        if (
            self.epilogue != PLAIN
            or arithmetic.scalings != (Scaling(), Scaling())
            or (arithmetic.out.itemsize == 1 and not arithmetic.out.is_integer)
        ):
            return super().explain(evidence) or causes.wrong_factor(evidence)
        return causes.explain(self.operands, self.arithmetic, self.c_mode, evidence)

    def _check_memory(self) -> None:
        for side, placement, scaling in zip("ab", self.placements, self.arithmetic.scalings, strict=False):
            if scaling.packed and (placement.transposed != (side == "b") or placement.views):
                raise InputError("pack=1 packs along a contiguous K; give layout=nt, and no view of A or B")
            if scaling.block and self._matrices[side].broadcasts(2 if side == "a" else 1):
                raise InputError(f"{side.upper()} has scales along K, so it cannot be broadcast along K")
        if self.epilogue.dbias != "none" and not (self.m and self.n):
            raise InputError("dbias needs an output that is not empty; give m and n from 1")
        if any("broadcast" in view for view in self.placements[-1].views):
            raise InputError("the output cannot be broadcast; leave broadcast out of view_d, and stride_d above 0")
        for operand, placement in reversed(list(zip(self._matrices.values(), self.placements, strict=True))):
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


def _default_output(dtype: Format) -> Format:
    return I32 if dtype.is_integer else dtype if dtype.has_nan else BF16


def _arithmetic(values: Mapping[str, Any]) -> Arithmetic:
    dtype = values.get("dtype", F32)
    dtypes, out = (dtype, values.get("dtype_b", dtype)), values.get("out", _default_output(dtype))
    acc, mode = values.get("acc", default_accumulator(dtype)), values.get("scale", "none")
    packed = [values.get("pack", False) and fmt.kind in _PACKED for fmt in dtypes]
    if values.get("pack") and not any(packed):
        raise InputError("pack=1 is for FP4 and FP6 inputs; leave it out")
    swizzle = values.get("swizzle", "none")
    return Arithmetic(
        dtype,
        out,
        acc,
        values.get("partials", acc),
        tf32=values.get("tf32", False),
        may_flush=values.get("subnormals") == "flush",
        alpha=values.get("alpha", 1.0),
        beta=values.get("beta", 0.0),
        dtype_b=None if dtypes[1] is dtype else dtypes[1],
        fast_acc=values.get("fast_acc", False),
        saturate=values.get("saturate", out.kind == "f8"),
        scalings=(
            Scaling(mode, swizzle, values.get("alpha_vector", False), packed[0]),
            Scaling(values.get("scale_b", mode), swizzle, False, packed[1]),
        ),
    )


def _shapes(batch: int, m: int, n: int, k: int, arithmetic: Arithmetic) -> tuple[Triple, ...]:
    """As they are stored: a packed K counts bytes."""
    lengths = []
    for fmt, scaling in zip(arithmetic.dtypes, arithmetic.scalings, strict=True):
        if scaling.packed and k * element_bits(fmt) % 8:
            raise InputError(f"with pack=1, k={k} fills no whole bytes; give a multiple of 2 for FP4, or of 4 for FP6")
        lengths.append(k * element_bits(fmt) // 8 if scaling.packed else k)
    return (batch, m, lengths[0]), (batch, lengths[1], n), (batch, m, n), (batch, m, n)
