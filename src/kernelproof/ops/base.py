"""An operation as one record, and a problem as values for its keys."""

import abc
import contextlib
import enum
import functools
import math
import pkgutil
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from kernelproof.errors import InputError
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.key_values import choice, spell
from kernelproof.ops.schema import Schema, Values, format_id, key
from kernelproof.ops.suite_parts import Suite

Kernel = Callable[..., object]
GRAD = "grad"  # The input of a backward problem that holds the gradient of the output.
ANY_VALUE = (-math.inf, math.inf)
MATMUL_OPERATORS = r"\w*mm(_\w+)?|matmul"  # Of ATen. A compiler may lower other operations to them too.
_DECLARED_VALUES = {"infinities": "keep", "subnormals": "flush", "rounding": "truncate", "stream": "default"}


def values_key() -> Any:
    """Declare the key `values` in a built-in operation's class. The attribute of that name holds those of all keys."""
    description = "`extreme` adds calls whose inputs lie near the ends of their type's range."
    return key(choice("usual", "extreme"), description, "usual", name="values")


class Pass(enum.StrEnum):
    """The kinds of data that a check calls a kernel on."""

    EXACT = "exact"  # Small integers, with no rounding to hide behind.
    ACCURACY = "accuracy"  # Full mantissas, against a bound.
    SPECIAL = "special"  # NaN, Inf, subnormals, overflow and ties.


@dataclass(frozen=True)
class Lazy:
    """A function by its path, `module:name`, which is imported when it is first called.

    Listing a suite then needs only keys and sizes, and nothing loads torch before it must.
    """

    path: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._function(*arguments, **keywords)

    @functools.cached_property
    def _function(self) -> Any:
        return pkgutil.resolve_name(self.path)


@dataclass(frozen=True, eq=False)
class Op:
    """Everything that is particular to one operation."""

    name: str
    problem_class: type["Problem"]
    schema: Schema
    # (problem, xp, sampling) gives a `Sample` for each call, and a `LeftOut` for each kind of data that gets none.
    samples: Lazy
    # (problem, on_gpu) gives the `TorchCall` that the torch backends make, or raises Unsupported.
    torch_call: Lazy
    # A regular expression for the ATen operators that do the main work, without `aten::` and a leading underscore. A
    # compiler may leave the small steps around those to eager PyTorch. By default it must compile every step.
    main_operators: str = ""
    # (problem) gives a correct kernel in NumPy, which shares no code with the reference.
    numpy_kernel: Lazy | None = None
    # () gives kernels with a planted fault, and correct ones as controls, for `selftest`.
    mutants: Lazy | None = None
    # (problem) gives a forward function in plain torch for a script's fp64 reference. The default is `torch_call`.
    torch_reference: Lazy | None = None
    # (problem, evidence) gives the likely `Cause`s of wrong values.
    explain: Lazy = Lazy("kernelproof.ops.evidence:explain_by_position")
    # (kernel, problem) gives the `Caller` that hands operands to a kernel.
    caller: Lazy = Lazy("kernelproof.ops.calling:Caller")
    # () gives the `Hints` with which a search draws better problems than the schema alone allows.
    hints: Lazy | None = None
    # Its part of `smoke`, `edges` and `huge`. Without families, the last two are drawn from the schema alone.
    suites: Mapping[str, Suite] = field(default_factory=dict)
    # An id in which one of these keys is not at its default belongs to another record of the same name.
    specialised_by: Mapping[str, "Op"] = field(default_factory=dict)
    # For such another record: whether the fields are its own, where it takes more than one key's default to tell.
    is_selected: Callable[[Mapping[str, str]], bool] | None = None
    # A small problem that a GPU and the host both solve, before the GPU is trusted with this operation.
    probe: str = ""
    # A slice along this axis is a problem of its own, which keeps a script's reference small.
    free_axis: str = ""
    # The keys of the sizes that a batch-invariant kernel's results do not depend on.
    batch_keys: tuple[str, ...] = ()
    # Its reference is a user's PyTorch function: kernels get tensors, there is no exact pass, and bounds are estimates.
    has_torch_reference: bool = False

    @functools.cached_property
    def usual_keys(self) -> frozenset[str]:
        """The keys that every id has, and those that the suites name. `problems` gives any other only if asked."""
        shown = (name for name, each in self.schema.keys.items() if each.is_required or each.always_shown)
        return frozenset(shown).union(*(suite.usual_keys for suite in self.suites.values()))

    def problem(self, fields: Mapping[str, str]) -> "Problem":
        """Raises InputError for an unknown key, a bad value, or values that contradict each other."""
        if other := self.selected_by(fields):
            if lacking := [name for name in fields if name in self.schema.keys and name not in other.schema.keys]:
                chosen = next(name for name, each in self.specialised_by.items() if each is other and name in fields)
                raise InputError(f"{lacking[0]} does not go with {chosen}={fields[chosen][:80]}; leave one of them out")
            return other.problem(fields)
        given = {name: self.schema.parse(name, text) for name, text in fields.items()}
        return self.problem_class.from_given(self, given)

    def selected_by(self, fields: Mapping[str, str]) -> "Op | None":
        """The other record of this name that some keys ask for."""
        for name, other in self.specialised_by.items():
            if name not in fields:
                continue
            if other.is_selected:
                if other.is_selected(fields):
                    return other
            elif self.schema.parse(name, fields[name]) != self.schema.keys[name].default:
                return other
        return None

    def canonical(self, name: str, value: str) -> str:
        """A value as an id would spell it."""
        for other in self.specialised_by.values():
            if name in other.schema.operand_keys:
                with contextlib.suppress(InputError):
                    return other.canonical(name, value)
        try:
            return spell(self.schema.parse(name, value))
        except InputError:
            for other in self.specialised_by.values():
                with contextlib.suppress(InputError):
                    return other.canonical(name, value)
            raise


class Problem(abc.ABC):
    """One case of an operation: its operands, and the arguments that a kernel gets. `str()` gives its id."""

    positional: tuple[str, ...]  # The inputs that a kernel gets by position.
    # A suite leaves the problem out for a kernel whose signature lacks one of the further outputs.
    kernel_names_every_output: ClassVar[bool] = False

    rounding: str = key(
        choice("nearest", "truncate"),
        "`truncate` declares that the cast to an output's type may round towards zero.",
        "nearest",
    )
    stream: str = key(
        choice("current", "default"), "`default` declares that the kernel works only on the default stream.", "current"
    )

    def __init__(self, op: Op, values: Values) -> None:
        self.op = op
        self.values = values

    @classmethod
    def from_given(cls, op: Op, given: Values) -> Self:
        problem = cls(op, op.schema.with_defaults(given))
        problem.validate()
        # They are final now, and plain attributes are faster than `Key`s.
        vars(problem).update(problem.values, values=problem.values)
        return problem

    @abc.abstractmethod
    def validate(self) -> None:
        """Raise InputError for values that contradict each other."""

    @property
    @abc.abstractmethod
    def inputs(self) -> tuple[TensorSpec, ...]: ...

    @property
    @abc.abstractmethod
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The outputs, in the order in which a kernel returns those that it does not take by name."""

    @abc.abstractmethod
    def may_be_zero(self, output: str) -> bool:
        """Whether an output's right value is empty, or within rounding of zero, whatever the data."""

    @property
    def in_place(self) -> Mapping[str, str]:
        """The input's name of each output that is also an input. That input is not among `inputs`."""
        return {}

    @property
    def clobbered(self) -> tuple[str, ...]:
        """The inputs that a kernel may leave in any state."""
        return ()

    @property
    def differentiated(self) -> tuple[str, ...]:
        """The inputs whose gradients a backward problem asks for."""
        return ()

    @property
    def batch_keys(self) -> tuple[str, ...]:
        """The sizes along which outputs are independent of each other, and which a caller varies from call to call."""
        return tuple(name for name in self.op.batch_keys if name in self.values)

    def may_shift(self, batch_key: str) -> bool:
        """Whether any run of a batch's entries makes a problem of its own, and not only the first ones."""
        return True

    @property
    def summed_inputs(self) -> dict[str, tuple[float, float]]:
        """The floating inputs whose values go into sums, each with the least and the largest value that it may hold."""
        names = [name for name in (*self.positional, GRAD) if name in self.operands]
        return {name: ANY_VALUE for name in names if self.operands[name].format.has_nan}

    @property
    def has_extreme_values(self) -> bool:
        """Whether its check has further calls, with inputs near the ends of their type's range."""
        return self.values.get("values") == "extreme"

    @property
    def longest_dot_product(self) -> int:
        """The most terms in one output, for an operation whose outputs are sums of products."""
        return 0

    @property
    def scalars(self) -> Mapping[str, object]:
        """Numbers and settings that a kernel may take by keyword."""
        return {}

    @property
    def usual_scalars(self) -> Mapping[str, object]:
        """A kernel need not take a scalar that has this value."""
        return {}

    @property
    def named_arguments(self) -> list[str]:
        """The inputs and scalars that a kernel gets by name."""
        further = [spec.name for spec in self.inputs if spec.name not in (*self.positional, GRAD)]
        return [*further, *self.in_place.values(), *self.scalars]

    @property
    def needed_arguments(self) -> list[str]:
        """The named arguments that a kernel must take, which are all but the scalars that have their usual value."""
        scalars, usual = self.scalars, self.usual_scalars
        return [name for name in self.named_arguments if name not in usual or usual[name] != scalars[name]]

    @property
    def parameters_of_a_claim(self) -> list[str]:
        """The parameters that a kernel must have if a suite or a search is to give it this problem."""
        further_outputs = self.outputs[1:] if self.kernel_names_every_output else ()
        return [*self.needed_arguments, *(spec.name for spec in further_outputs)]

    @property
    def usual_device(self) -> str:
        """Where a check runs if it names no device."""
        return "cpu"

    @property
    def remark(self) -> str:
        """What every verdict's note says of the problem."""
        return ""

    @property
    def name(self) -> str:
        return self.op.name

    @property
    def output(self) -> TensorSpec:
        return self.outputs[0]

    @functools.cached_property
    def operands(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in (*self.inputs, *self.outputs)}

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        """The keys and values of the id, in order; with `defaults`, those that it leaves out too."""
        return self.op.schema.spell(self.values, defaults=defaults)

    def from_fields(self, fields: Mapping[str, str]) -> "Problem":
        """Another problem of the same operation."""
        return self.op.problem(fields)

    def declaring(self, names: Iterable[str]) -> "Problem":
        """The same problem with those of these kinds of cheaper arithmetic that apply to it."""
        problem = self
        for name in names:
            if (value := problem._declared_value(name)) is not None:
                with contextlib.suppress(InputError):  # Its types rule this kind out, as f16 does TF32.
                    problem = self.from_fields(problem.fields() | {name: value})
        return problem

    def matches(self, wanted: Mapping[str, Collection[str]]) -> bool:
        """Whether each key has one of the wanted values, which are spelled by `Op.canonical`."""
        fields = self.fields(defaults=True)
        return all(fields.get(name) in values for name, values in wanted.items())

    def is_asked_for(self, wanted: Mapping[str, Collection[str]]) -> bool:
        """Whether a selection that it matches should have it. Features that few kernels have must be asked for."""
        return self.op.has_torch_reference or self.fields().keys() - wanted.keys() <= self.op.usual_keys

    def in_file(self) -> "Problem | None":
        """The same problem under an id that a command line can load, if there is one."""
        return self

    def source(self) -> str:
        """A Python expression for the problem, as `check` takes it."""
        return f'"{self}"'

    def _declared_value(self, name: str) -> str | None:
        fields = self.fields(defaults=True)
        if name not in fields:
            return None
        if name not in ("partials", "logits"):
            return _DECLARED_VALUES.get(name, "1")
        narrow = fields["out"] if name == "partials" and "out" in fields else fields["dtype"]
        return narrow if narrow in ("f16", "bf16") else None

    @functools.cached_property
    def stable_id(self) -> str:
        """An id that does not depend on how the problem was reached."""
        return format_id(self.op.name, self.fields())

    @functools.cached_property
    def data_id(self) -> str:
        """The id that seeds the data. It has no declarations, so that declaring one does not draw other data."""
        return format_id(self.op.name, {name: text for name, text in self.fields().items() if name not in DECLARATIONS})

    def __str__(self) -> str:
        return self.stable_id

    def __repr__(self) -> str:
        return f"<{self}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Problem) and self.op is other.op and self.values == other.values

    def __hash__(self) -> int:
        return hash((self.op, frozenset(self.values.items())))
