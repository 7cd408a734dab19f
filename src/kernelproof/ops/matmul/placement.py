"""How one matrix of a problem lies in memory, and the keys that say so."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kernelproof.errors import InputError
from kernelproof.numerics.formats import Format
from kernelproof.numerics.layout import Operand, Triple
from kernelproof.ops.values import parse_choice, parse_count

_AXES = ("batch", "rows", "cols")
VIEWS = ("step", "batch_middle", "batch_inner", *(f"{verb}_{axis}" for verb in ("broadcast", "flip") for axis in _AXES))


class Padding(int):
    """A leading dimension written as `+N`: that much more than the least."""

    def __str__(self) -> str:
        return f"+{int(self)}"


def parse_ld(text: str) -> int:
    return Padding(parse_count(text[1:])) if text.startswith("+") else parse_count(text)


def parse_views(text: str) -> str:
    words = {parse_choice(word.strip().replace("-", "_"), ("plain", *VIEWS)) for word in text.split("+")}
    return "+".join(view for view in VIEWS if view in words) or "plain"


def placement_keys(letter: str) -> tuple[str, str, str, str]:
    return f"ld{letter}", f"stride_{letter}", f"offset_{letter}", f"view_{letter}"


@dataclass(frozen=True, slots=True)
class Placement:
    """None stands for the least value that the other fields allow."""

    letter: str
    transposed: bool = False  # Column-major.
    ld: int | None = None
    batch_stride: int | None = None
    offset: int = 0
    views: tuple[str, ...] = ()

    @classmethod
    def from_values(cls, letter: str, transposed: bool, values: Mapping[str, Any], shape: Triple) -> "Placement":
        """Validate, and drop what says nothing, so that one layout has one id."""
        ld_key, stride_key, offset_key, view_key = placement_keys(letter)
        views = [view for view in values.get(view_key, "").split("+") if view in VIEWS]
        ld, stride = values.get(ld_key), values.get(stride_key)
        if {"batch_middle", "batch_inner"} <= set(views):
            raise InputError(f"{view_key}={values[view_key]}: the batch axis has one place; keep one of the two")
        if stride == 0:
            views.append("broadcast_batch")
        if shape[0] <= 1 or "broadcast_batch" in views:
            stride = None
        kept = tuple(view for view in VIEWS if view in views and (shape[0] > 1 or "batch" not in view))
        plain = cls(letter, transposed, None, None, values.get(offset_key, 0), kept)
        least_ld, shortest_ld = plain._leading(shape)
        if isinstance(ld, Padding):
            ld = least_ld + ld
        if ld is not None and ld < shortest_ld:
            line = "column" if transposed else "row"
            raise InputError(f"{ld_key}={ld} is shorter than a {line} of {letter.upper()}; give {shortest_ld} or more")
        padded = plain if ld in (None, least_ld) else dataclasses.replace(plain, ld=ld)
        return padded if stride in (None, padded.steps(shape)[0]) else dataclasses.replace(padded, batch_stride=stride)

    def steps(self, shape: Triple) -> Triple:
        """The batch stride, the leading dimension and the stride along it, before broadcasts and flips."""
        _, outer, inner = self._stored(shape)
        ld = self._leading(shape)[0] if self.ld is None else self.ld
        unit = self._unit(shape)
        if "batch_inner" in self.views:
            stride = 2 if "step" in self.views else 1
        else:
            stride = inner * unit if "batch_middle" in self.views else outer * ld
        return stride if self.batch_stride is None else self.batch_stride, ld, unit

    def operand(self, name: str, fmt: Format, shape: Triple) -> Operand:
        stride, ld, unit = self.steps(shape)
        batch, rows, cols = (
            0 if f"broadcast_{axis}" in self.views else -step if f"flip_{axis}" in self.views else step
            for axis, step in zip(_AXES, (stride, unit, ld) if self.transposed else (stride, ld, unit), strict=True)
        )
        return Operand(name, fmt, shape, (batch, rows, cols), self.offset)

    def fields(self, shape: Triple, *, defaults: bool) -> dict[str, str]:
        stride, ld, _ = self.steps(shape)
        values = (ld, stride, self.offset, "+".join(self.views) or "plain")
        shown = (self.ld is not None, self.batch_stride is not None, self.offset, self.views)
        pairs = zip(placement_keys(self.letter), values, shown, strict=True)
        return {key: str(value) for key, value, show in pairs if show or defaults}

    def _stored(self, shape: Triple) -> Triple:
        """How many batches, lines and elements of a line are in memory. BLAS counts an empty axis as one."""
        batch, rows, cols = shape[0] or 1, shape[1] or 1, shape[2] or 1
        if views := self.views:
            batch, rows, cols = (
                1 if f"broadcast_{x}" in views else n for x, n in zip(_AXES, (batch, rows, cols), strict=True)
            )
        return (batch, cols, rows) if self.transposed else (batch, rows, cols)

    def _unit(self, shape: Triple) -> int:
        return (2 if "step" in self.views else 1) * (self._stored(shape)[0] if "batch_inner" in self.views else 1)

    def _leading(self, shape: Triple) -> tuple[int, int]:
        """The default leading dimension, and the length of one line."""
        batch, _, inner = self._stored(shape)
        line = inner * self._unit(shape)
        return line * (batch if "batch_middle" in self.views else 1), line
