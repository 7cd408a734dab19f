"""`define`, and the problem that it makes."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kernelproof.config.python_file import importable_file
from kernelproof.errors import InputError, about, unknown
from kernelproof.numerics.formats import BF16, F16, Format
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import LeftOut, Pass, Problem, Sampling, Trial, format_id
from kernelproof.ops.defined import edges, trials
from kernelproof.ops.defined.definition import SETTINGS, Definition, Names
from kernelproof.ops.defined.inputs import Input, unused
from kernelproof.ops.defined.placement import VIEWS, place
from kernelproof.ops.defined.signature import Output, Signature, signature_of
from kernelproof.ops.keyed import parse_wide_format
from kernelproof.ops.values import MOST_ELEMENTS, choice, parse_count, parse_optional_format, parse_switch, spell

_PARSERS: dict[str, Callable[[str], Any]] = dict(
    zip(SETTINGS, (parse_wide_format, choice(*VIEWS), parse_switch, parse_switch, parse_optional_format), strict=True)
)


def define(
    reference: Callable[..., Any],
    *,
    inputs: Mapping[str, str],
    sizes: Mapping[str, int] | None = None,
    free: Names = (),
    mutates: Names = (),
    clobbers: Names = (),
    backward: bool | Names = False,
) -> "Defined":
    """A problem for any operation, by its PyTorch reference. `check` and `assert_correct` take it.

    Args:
        reference: Gets CPU tensors by position, as the kernel will, and returns a tensor or a tuple of them.
        inputs: For each its type, its shape and perhaps a domain: `"bf16[rows,2*half]"`, `"f32[cols] positive"`,
            `"f16[rows] finite"`, `"f32[] -1..1"`, `"i64[rows] 0..cols-1 or -100"`, `"bool[rows,cols]"`.
        sizes: The lengths that the shapes name.
        free: The sizes along which outputs are independent. The reference then runs on only a few indexes of them.
        mutates: The inputs that the kernel updates. The reference does so too, or returns their new values first.
        clobbers: The inputs that the kernel may leave in any state. `"grad"` stands for the incoming gradients.
        backward: Also check the gradients of the floating inputs, or of those named, through autograd.

    Raises:
        InputError: An argument is wrong, the reference raises, or an axis is not free.
    """
    sizes = {} if sizes is None else sizes
    home = sys._getframe(1).f_globals
    definition = Definition.of(
        reference, inputs, sizes, free=free, mutates=mutates, clobbers=clobbers, backward=backward, home=home
    )
    return Defined(definition, (), None).at(**sizes, backward=bool(definition.differentiable))


@dataclass(frozen=True, repr=False)
class Defined(Problem):
    """What `define` returns. Only `at`, `edges` and `sizes` are public."""

    definition: Definition
    lengths: tuple[int, ...]
    dtype: Format | None  # Of the first wide floating input, and of all that have its type.
    view: str = VIEWS[0]
    backward: bool = False
    tf32: bool = False
    partials: Format | None = None
    origin: str = field(default="", compare=False)  # FILE.py:NAME, if it was loaded by that.
    stated: tuple[str, ...] = field(default=(), compare=False)  # The settings that NAME has, which an id must give.

    is_defined = True
    repeated = Pass.ACCURACY
    way_out = "keep the inputs where the reference is accurate, or let it compute in f32"

    def at(self, /, **keys: object) -> "Defined":
        """The same with other sizes, or another `dtype`, `view`, `backward`, `tf32` or `partials`."""
        given = {
            key: str(operator.index(value)) if hasattr(value, "__index__") else spell(value)
            for key, value in keys.items()
        }
        return self.from_fields((self.fields() if self.lengths else {}) | self._backward | given)

    def edges(self, *, views: Sequence[str] = VIEWS[1:], memory_bytes: int | None = None) -> list["Defined"]:
        """Cases that find faults, for `pytest.mark.parametrize`.

        Args:
            views: The layouts besides the contiguous one that the kernel claims.
            memory_bytes: The room for cases past 2^31 elements. The default is the GPU's memory, or none.
        """
        return [
            *edges.edges(self, views),
            *edges.huge(self, edges.gpu_bytes() if memory_bytes is None else memory_bytes),
        ]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.definition.sizes, self.lengths, strict=True))

    def from_fields(self, fields: Mapping[str, str]) -> "Defined":
        values = {key: self._parse(key, text) for key, text in fields.items()}
        if missing := [name for name in self.definition.sizes if name not in values]:
            raise InputError(f"no {' or '.join(missing)} is given")
        lengths = tuple(values.pop(name) for name in self.definition.sizes)
        problem = replace(
            Defined(self.definition, lengths, self._main_type, origin=self.origin, stated=self.stated), **values
        )
        problem._validate()
        return problem

    def canonical(self, key: str, value: str) -> str:
        return spell(self._parse(key, value))

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        usual = Defined(self.definition, (), None)
        settings = {
            key: getattr(self, key)
            for key in SETTINGS
            if defaults or key in self.stated or getattr(self, key) != getattr(usual, key)
        }
        return {key: spell(value) for key, value in (self.sizes | settings).items()} | self._backward

    @functools.cached_property
    def specs(self) -> tuple[Input, ...]:
        swaps = {self._main_type: self.dtype} if self.dtype else {}
        return tuple(replace(each, format=swaps.get(each.format, each.format)) for each in self.definition.inputs)

    @property
    def results(self) -> tuple[Output, ...]:
        """Of the forward call."""
        return self.signature.outputs

    @functools.cached_property
    def signature(self) -> Signature:
        fixed = tuple(pair for pair in self.sizes.items() if pair[0] not in self.definition.free)
        return signature_of(self.definition, self.specs, fixed, self.differentiated)

    @functools.cached_property
    def grads(self) -> dict[str, str]:
        """For each output that autograd starts from, the input that holds its gradient."""
        names = [each.name for each in self.results if each.has_grad]
        return {name: unused("grad" if len(names) == 1 else f"grad_{name}", self.positional) for name in names}

    @functools.cached_property
    def gradients(self) -> dict[str, str]:
        """For each output that is a gradient, the input that it is of."""
        return {unused(f"d{name}", self.positional): name for name in self.differentiated}

    @functools.cached_property
    def dims(self) -> dict[str, tuple[str | int, ...]]:
        """For each axis of each operand, its free size or its length."""
        free, dims = self.definition.free, {each.name: each.dims for each in self.results}
        for each in self.specs:
            dims[each.name] = tuple(
                dim if dim in free else n for dim, n in zip(each.dims, each.shape(self.sizes), strict=True)
            )
        return dims | {
            name: dims[of] for name, of in (*self.gradients.items(), *((b, a) for a, b in self.grads.items()))
        }

    @functools.cached_property
    def summed(self) -> list[str]:
        """The free sizes that some gradient sums over."""
        return [name for name in self.definition.free if any(name not in self.dims[each] for each in self.gradients)]

    @functools.cached_property
    def operands(self) -> dict[str, Operand]:
        given, made = {each.name: each.format for each in self.specs}, {each.name: each.format for each in self.results}
        given |= {grad: made[of] for of, grad in self.grads.items()}
        made |= {name: given[of] for name, of in self.gradients.items()}
        operands = {name: place(name, fmt, self.dims[name], self.sizes) for name, fmt in made.items()}
        for number, (name, fmt) in enumerate(given.items()):
            operands[name] = place(name, fmt, self.dims[name], self.sizes, self.view, number)
        return operands

    @property
    def inputs(self) -> tuple[Operand, ...]:
        return tuple(
            self.operands[name] for name in (*self.positional, *self.grads.values()) if name not in self.in_place
        )

    @property
    def outputs(self) -> tuple[Operand, ...]:
        return tuple(self.operands[name] for name in (*(each.name for each in self.results), *self.gradients))

    @property
    def positional(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.definition.inputs)

    @property
    def in_place(self) -> Mapping[str, str]:
        return {name: name for name in self.definition.mutates}

    @property
    def clobbered(self) -> tuple[str, ...]:
        clobbers = self.definition.clobbers
        return (*clobbers, *(self.grads.values() if unused("grad", self.positional) in clobbers else ()))

    @property
    def differentiated(self) -> tuple[str, ...]:
        return self.definition.differentiable * self.backward

    @property
    def scalars(self) -> Mapping[str, object]:
        return {}

    def may_be_zero(self, output: str) -> bool:
        return False

    def trials(self, sampling: Sampling) -> Iterator[Trial]:
        return (each for each in self.planned(sampling) if not isinstance(each, LeftOut))

    def planned(self, sampling: Sampling) -> Iterator[Trial | LeftOut]:
        return trials.planned(self, sampling)

    def estimated(self, trial: Trial) -> str:
        assert isinstance(trial, trials.DefinedTrial)
        caught, unchecked = [], []
        for each in self.outputs:
            found = trial.estimate(each.name)
            if not each.format.is_integer:
                caught.append(f"{_share(trials.smallest_caught(found, each.format))} in {each.name}")
            if share := float(found.undefined.mean()):
                unchecked.append(f"any value will do for {_share(share) if share < 1 else 'all'} of {each.name}")
        shown = [f"9 of 10 values would show a relative error of {', '.join(caught)}"] * bool(caught)
        return "; ".join(
            ["estimated", *shown, *unchecked, *["gradients are not compared at NaN and Inf"] * self.backward]
        )

    @property
    def name(self) -> str | None:
        """What the module that defined it calls it."""
        names = self.definition.home.items()
        return next(
            (name for name, each in names if isinstance(each, Defined) and each.definition is self.definition), None
        )

    @property
    def located(self) -> "Defined | None":
        """With an id that a command line can load."""
        if self.origin:
            return self
        file = importable_file(self.definition.home)
        named = self.definition.home[self.name] if self.name else None
        return self.reached_by(f"{file}:{self.name}", named) if file and isinstance(named, Defined) else None

    def reached_by(self, origin: str, named: "Defined") -> "Defined":
        return replace(self, origin=origin, stated=tuple(named.fields().keys() & {"view", "tf32", "partials"}))

    @property
    def op(self) -> str:
        own = getattr(self.definition.reference, "__name__", "")
        return self.origin.rpartition(":")[2] or self.name or (own if own.isidentifier() else "defined")

    @property
    def __name__(self) -> str:  # pytest takes it for the test's id.
        return str(self)

    def __str__(self) -> str:
        return format_id(self.origin or self.op, self.fields())

    def __repr__(self) -> str:
        return f"<{self}>"

    @property
    def _main_type(self) -> Format | None:
        return next((each.format for each in self.definition.inputs if each.is_wide), None)

    @property
    def _backward(self) -> dict[str, str]:
        """Shown even when it is off, since the definition has it on."""
        return {"backward": spell(self.backward)} if self.definition.differentiable else {}

    def _parse(self, key: str, text: str) -> Any:
        if key not in (*self.definition.sizes, *SETTINGS):
            raise unknown("key", key, (*self.definition.sizes, *SETTINGS))
        with about(f"{key}={text[:80]}"):
            return _PARSERS.get(key, parse_count)(text.strip().lower())

    def _validate(self) -> None:
        if self.backward and not self.definition.differentiable:
            raise InputError("backward=1 needs backward=True in the definition")
        if self.dtype and not self._main_type:
            raise InputError(f"dtype={self.dtype} needs a floating input; leave it out")
        if self.partials not in (None, F16, BF16):
            raise InputError(f"partials={self.partials}: expected f16 or bf16")
        for each in self.specs:
            with about(f"the input {each.name}"):
                each.limits(self.sizes)
                if math.prod(each.shape(self.sizes)) > MOST_ELEMENTS:
                    raise InputError("its sizes multiply to over 2^48; make them smaller")
        _ = self.results


def _share(share: float) -> str:
    """Rounded up."""
    if not share < 1:
        return "over 100%"
    unit = 10.0 ** (math.floor(math.log10(share)) - 1)
    share = math.ceil(share / unit) * unit
    return f"{100 * share:.3g}%" if share >= 1e-3 else f"{share:.1e}"
