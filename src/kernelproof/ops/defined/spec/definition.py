"""The arguments of `define`, checked."""

import keyword
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kernelproof.errors import InputError, about, unknown
from kernelproof.ops.defined.spec.binding import Binding
from kernelproof.ops.defined.spec.inputs import Input, names_in, unused
from kernelproof.ops.defined.spec.pairing import Pairing
from kernelproof.ops.schema import COMMON_KEYS

# The keys of an id, besides the sizes.
SETTINGS = ("dtype", "view", "grad_view", "backward", "tf32", "tf32_conv", "partials", "finite", *COMMON_KEYS)
Names = str | Iterable[str]


@dataclass(frozen=True, eq=False)
class Example:
    """What a definition has learnt from an example, besides its inputs and sizes."""

    binding: Binding
    device: str
    probe_sizes: Mapping[str, int]  # Small ones that the reference takes.
    fixed_sizes: tuple[str, ...]  # `edges` leaves them alone: a module, kept values or an argument needs them.
    kept_sizes: Mapping[str, int]  # The lengths of the axes of inputs that keep the example's values.
    gates: tuple[str, ...]  # The inputs that stay near the example's values, since a recurrence would explode.
    functions: frozenset[str]  # The torch functions that the reference calls.
    is_kernelbench: bool  # It comes from one of that benchmark's files, whose candidates should replace some of them.


@dataclass(frozen=True, eq=False)
class Definition:
    """What all the problems of one call of `define` share."""

    reference: Callable[..., Any]
    inputs: tuple[Input, ...]
    sizes: tuple[str, ...]
    free: tuple[str, ...]
    mutates: tuple[str, ...]
    clobbers: tuple[str, ...]
    differentiable: tuple[str, ...]  # Empty unless it asks for gradients.
    home: Mapping[str, object] = field(repr=False)  # The globals of the module that made it.
    example: Example | None = None
    written: tuple[str, ...] = ()  # The reference is known to write to these, which a batch norm leaves no sign of.
    pairing: Pairing | None = None
    # A definition may hold a module and examples of gigabytes, so caches must not keep it alive.
    identity: object = field(default_factory=object, init=False, repr=False)
    signatures: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(
        cls,
        reference: Callable[..., Any],
        inputs: Sequence[Input],
        sizes: Mapping[str, int],
        *,
        free: Names,
        mutates: Names,
        clobbers: Names,
        backward: bool | Names,
        home: Mapping[str, object],
    ) -> "Definition":
        names, floating = [each.name for each in inputs], [each.name for each in inputs if each.is_wide]
        if isinstance(backward, bool):
            wanted = tuple(floating) if backward else ()
        else:
            wanted = _among("backward", backward, floating)
        clobberable = [*names, unused("grad", names)] if wanted else names
        if backward and not wanted:
            raise InputError("backward=True needs a floating input; leave it out")
        definition = cls(
            reference,
            tuple(inputs),
            tuple(sizes),
            _among("free", free, sizes),
            _among("mutates", mutates, names),
            _among("clobbers", clobbers, clobberable),
            tuple(name for name in names if name in wanted),
            home,
        )
        definition._check_sizes()
        return definition

    @property
    def varied_sizes(self) -> tuple[str, ...]:
        return tuple(name for name in self.sizes if not (self.example and name in self.example.fixed_sizes))

    def _check_sizes(self) -> None:
        used = {name for each in self.inputs for text in (*each.dims, *each.range) for name in names_in(text)}
        for name in self.sizes:
            if name in SETTINGS:
                raise InputError(f"{name} is reserved, as a key of every problem; give the size another name")
            if name not in used:
                lacking = "".join(f"; also, sizes has no {each}" for each in sorted(used - set(self.sizes))[:1])
                raise InputError(f"no input uses the size {name}; write it in a shape, or leave it out{lacking}")
        for each in self.inputs:
            for text in (*(dim for dim in each.dims if dim not in self.free), *each.range):
                for name in names_in(text).intersection(self.free):
                    raise InputError(
                        f"{name} cannot be free, since {each.name} has it in {text!r}; a free size may stand only "
                        "alone, as the length of an axis"
                    )
            if (each.is_unique or each.is_sorted) and each.dims and each.dims[-1] in self.free:
                raise InputError(
                    f"{each.dims[-1]} cannot be free, since {each.name} is unique or sorted along it, and a free axis "
                    "repeats values; take it out of free="
                )


def parse_inputs(inputs: Mapping[str, object]) -> list[Input]:
    parsed = []
    for name, text in inputs.items():
        with about(f"the input {name}"):
            parsed.append(Input.parse(name, text))
    return parsed


def check_arguments(reference: object, inputs: object, sizes: object, *, needs_inputs: bool) -> None:
    if not callable(reference):
        raise InputError(f"the reference must be callable; got {type(reference).__name__}")
    if isinstance(reference, type):
        raise InputError(f"the reference is a class; give an instance, as in {reference.__name__}()")
    if not isinstance(inputs, Mapping) or not isinstance(sizes, Mapping) or (needs_inputs and not inputs):
        raise InputError(
            "give the arguments of one call, as in example=(x, 1e-6), or two dicts, as in "
            "inputs={'x': 'bf16[rows,64]'}, sizes={'rows': 1000}"
        )
    for name in (*inputs, *sizes):
        if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
            raise InputError(f"{name!r} cannot name an input or a size; use a Python identifier")


def _among(argument: str, given: Names, known: Iterable[str]) -> tuple[str, ...]:
    if not isinstance(given, Iterable):
        raise InputError(f"{argument} is {given!r}; give a list of names")
    names = tuple(dict.fromkeys([given] if isinstance(given, str) else map(str, given)))
    for name in names:
        if name not in known:
            raise InputError(f"{argument}: {unknown('name', name, list(known) or ['(there is none)'])}")
    return names
