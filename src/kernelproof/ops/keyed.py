"""A problem whose id is its dataclass fields."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar, Self

from kernelproof.errors import InputError, about, unknown
from kernelproof.numerics.formats import BF16, F16, F32, F64, Format, parse_format
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import BuiltIn
from kernelproof.ops.values import MOST_ELEMENTS, parse_switch, spell

Values = dict[str, Any]
_REQUIRED = object()


def key(parse: Callable[[str], Any], default: Any = _REQUIRED, *, shown: bool = False) -> Any:
    """A default may be a function of the keys before it. With `shown`, an id has the key even at its default."""
    return dataclasses.field(metadata={"parse": parse, "default": default, "shown": shown})


def same_as(name: str) -> Callable[[Values], Any]:
    return lambda values: values[name]


def parse_wide_format(text: str) -> Format:
    if (fmt := parse_format(text)) not in (F64, F32, F16, BF16):
        raise InputError("expected f64, f32, f16 or bf16")
    return fmt


def accumulator(values: Values) -> Format:
    return F64 if values["dtype"] is F64 else F32


class Gradients(tuple[str, ...]):
    """The inputs that a backward problem is to differentiate. A lone 1 stands for all."""

    def __str__(self) -> str:
        return "+".join(self) or "0"

    @classmethod
    def parse(cls, text: str) -> "Gradients":
        try:
            return cls(["1"] * parse_switch(text))
        except InputError:
            return cls(sorted(set(text.split("+"))))

    def among(self, names: Sequence[str]) -> tuple[str, ...]:
        for name in set(self) - {"1", *names}:
            raise InputError(f"backward={self}: {unknown('input', name, names)}")
        return tuple(name for name in names if name in self or "1" in self)


@dataclasses.dataclass(frozen=True)
class Keyed(BuiltIn):
    leading: ClassVar[tuple[str, ...]] = ()  # Keys that come before those of a base class.

    @classmethod
    def key_names(cls) -> Collection[str]:
        return _specs(cls)

    @classmethod
    def from_fields(cls, fields: Mapping[str, str]) -> Self:
        values = {name: cls._parse(name, text) for name, text in fields.items()}
        specs = _specs(cls)
        if missing := [name for name, spec in specs.items() if spec["default"] is _REQUIRED and name not in values]:
            raise InputError(f"no {' or '.join(missing)} is given; docs/problems.md lists the keys of {cls.op}")
        for name, spec in specs.items():
            values.setdefault(name, _default(spec, values))
        problem = cls(**values)
        problem.validate()
        if "backward" in values and len(problem.differentiated) == len(problem.differentiable) > 0:
            problem = cls(**values | {"backward": Gradients("1")})
        for operand in (*problem.inputs, *problem.outputs):
            if math.prod(filter(None, operand.seen(batched=True)[0])) > MOST_ELEMENTS:
                raise InputError(f"the sizes of {operand.name} multiply to over 2^48; make them smaller")
        return problem

    @classmethod
    def canonical(cls, key: str, value: str) -> str:
        return spell(cls._parse(key, value))

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        values = {name: getattr(self, name) for name in _specs(type(self))}
        return {
            name: spell(values[name])
            for name, spec in _specs(type(self)).items()
            if defaults or spec["shown"] or values[name] != _default(spec, values)
        }

    def validate(self) -> None:
        """Raises InputError for values that contradict each other."""

    @property
    def differentiable(self) -> tuple[str, ...]:
        return ()

    @property
    def differentiated(self) -> tuple[str, ...]:
        gradients: Gradients = getattr(self, "backward", Gradients())
        return gradients.among(self.differentiable)

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        return {operand.name: operand for operand in (*self.inputs, *self.outputs)}

    @classmethod
    def _parse(cls, name: str, text: str) -> Any:
        if name not in _specs(cls):
            raise unknown("key", name, _specs(cls))
        with about(f"{name}={text[:80]}"):
            return _specs(cls)[name]["parse"](text)


@functools.cache
def _specs(cls: Any) -> dict[str, Mapping[str, Any]]:
    fields = sorted(dataclasses.fields(cls), key=lambda each: each.name not in cls.leading)
    return {each.name: each.metadata for each in fields}


def _default(spec: Mapping[str, Any], values: Values) -> Any:
    return spec["default"](values) if callable(spec["default"]) else spec["default"]
