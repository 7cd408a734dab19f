"""`define`, and the problem that it makes."""

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from kernelproof.config.python_file import importable_file
from kernelproof.errors import InputError, about
from kernelproof.numerics.formats import BF16, F16, Format
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops import meanings
from kernelproof.ops.base import ANY_VALUE, Lazy, Op, Problem
from kernelproof.ops.defined.example.domains import remarks_on_values
from kernelproof.ops.defined.example.inference import from_example
from kernelproof.ops.defined.probing.independence import Output
from kernelproof.ops.defined.probing.signature import Signature, signature_of
from kernelproof.ops.defined.spec.binding import Binding
from kernelproof.ops.defined.spec.definition import Definition, Names, check_arguments, parse_inputs
from kernelproof.ops.defined.spec.inputs import Input, unused
from kernelproof.ops.defined.spec.placement import AS_IN_EXAMPLE, VIEWS, Layout, place
from kernelproof.ops.key_values import (
    MOST_ELEMENTS,
    choice,
    parse_count,
    parse_optional_format,
    parse_switch,
    parse_wide_format,
    spell,
)
from kernelproof.ops.schema import Key, Schema, Values, format_id, key

_PACKAGE = "kernelproof.ops.defined"
_SAME_VIEW = "same"  # Incoming gradients lie as the inputs do.
GRAD_VIEWS = tuple(view for view in VIEWS if view != "broadcast_others")
_edges_and_huge = Lazy(f"{_PACKAGE}.edges:edges_and_huge")


def define(
    reference: Callable[..., Any],
    *,
    example: object = None,
    inputs: Mapping[str, object] | None = None,
    sizes: Mapping[str, int] | None = None,
    free: Names | None = None,
    mutates: Names = (),
    clobbers: Names = (),
    backward: bool | Names = False,
) -> "Defined":
    """A problem for any operation, by its PyTorch reference. `check` and `assert_correct` take it.

    Args:
        reference: A function or a module, which returns a tensor or a tuple of them.
        example: The arguments of one call, in a tuple or a dict. The kernel gets the same, with other values in the
            tensors. It gives the inputs, the sizes, the free axes and what is mutated.
        inputs: For each its type, its shape and perhaps a domain: `"bf16[rows,2*half]"`, `"f32[cols] positive"`,
            `"f16[rows] finite"`, `"f32[] -1..1"`, `"i64[rows] 0..cols-1 or -100"`, `"bool[rows,cols]"`. They go to
            the reference and the kernel by position. Beside an example, a domain alone will do, for any of its tensors.
        sizes: The lengths that the shapes name.
        free: The sizes along which outputs are independent. The reference then runs on only a few indexes of them.
        mutates: The inputs that the kernel updates. The reference does so too, or returns their new values first.
        clobbers: The inputs that the kernel may leave in any state. `"grad"` stands for the incoming gradients.
        backward: Also check the gradients of the floating inputs, or of those named, through autograd.

    Raises:
        InputError: An argument is wrong, the reference raises or is random, or an axis is not free.
    """
    inputs, sizes = {} if inputs is None else inputs, {} if sizes is None else sizes
    check_arguments(reference, inputs, sizes, needs_inputs=example is None)
    home = sys._getframe(1).f_globals
    if example is None:
        parsed, free = parse_inputs(inputs), () if free is None else free
        definition = Definition.of(
            reference, parsed, sizes, free=free, mutates=mutates, clobbers=clobbers, backward=backward, home=home
        )
        return problem_of(definition, sizes)
    definition, sizes = from_example(
        reference,
        *Binding.of(reference, example),
        home=home,
        stated=inputs,
        sizes=sizes,
        free=free,
        mutates=mutates,
        clobbers=clobbers,
        backward=backward,
    )
    return problem_of(definition, sizes)


def problem_of(
    definition: Definition, sizes: Mapping[str, int], kind: type["Defined"] | None = None, samples: Lazy | None = None
) -> "Defined":
    varied = definition.varied_sizes  # An id leaves the others out, as long as they are the example's.
    size = Key(parse_count, "A length that the shapes of the inputs name.")
    keys = [replace(size, name=n) if n in varied else replace(size, name=n, default=sizes[n]) for n in definition.sizes]
    op = Op(
        "defined",
        kind or Defined,
        Schema([*keys, *Schema.of(Defined, "").keys.values()], page="docs/reference/define.md"),
        samples=samples or Lazy(f"{_PACKAGE}.checking.samples:samples"),
        torch_call=Lazy(f"{_PACKAGE}.checking.torch_call:torch_call"),
        explain=Lazy(f"{_PACKAGE}.checking.causes:explain"),
        caller=Lazy(f"{_PACKAGE}.checking.calling:DefinedCaller"),
        has_torch_reference=True,
    )
    view = AS_IN_EXAMPLE if any(each.layout for each in definition.inputs) else VIEWS[0]
    fields = _spelled({**sizes, "view": view, "backward": bool(definition.differentiable)})
    problem = (kind or Defined)(op, {}, definition).from_fields(fields)
    if (pairing := problem.signature.pairing) is not None:
        return problem_of(replace(definition, pairing=pairing), sizes, kind, samples)
    return problem


class Defined(Problem):
    """What `define` returns. Only `at`, `edges` and `sizes` are public."""

    # Its keys are the definition's sizes, and then these.
    dtype: Format | None = key(
        parse_wide_format, "The type of the first wide floating input, and of all others of its type.", None
    )
    view: str = key(choice(*VIEWS, AS_IN_EXAMPLE), "How the inputs lie in memory.", VIEWS[0])
    grad_view: str = key(choice(_SAME_VIEW, *GRAD_VIEWS), "How the incoming gradients lie in memory.", _SAME_VIEW)
    backward: bool = key(parse_switch, "Check the gradients too.", False)
    tf32: bool = key(parse_switch, meanings.TF32, False)
    tf32_conv: bool = key(parse_switch, "Declares that convolutions alone may use TF32.", False)
    partials: Format | None = key(parse_optional_format, "Declares that any step may round to this type.", None)
    finite: bool = key(parse_switch, "No input holds NaN or Inf.", False)

    def __init__(
        self, op: Op, values: Values, definition: Definition, origin: str = "", stated: Sequence[str] = ()
    ) -> None:
        super().__init__(op, values)
        self.definition = definition
        self.positional = tuple(each.name for each in definition.inputs)
        self._origin = origin  # FILE.py:NAME, if it was loaded by that.
        self._stated = stated  # The settings that NAME has, which an id must give even at their defaults.

    def at(self, /, **keys: object) -> "Defined":
        """The same with other sizes, or another `dtype`, `view`, `backward` or declaration."""
        return self.from_fields(self.fields() | _spelled(keys))

    def edges(
        self,
        *,
        views: Sequence[str] = VIEWS[1:],
        grad_views: Sequence[str] | None = None,
        memory_bytes: int | None = None,
    ) -> list["Defined"]:
        """Cases that find faults, for `pytest.mark.parametrize`.

        Args:
            views: The layouts besides the contiguous one that the kernel claims.
            grad_views: Those of the incoming gradients, beside contiguous inputs. The default is `views`.
            memory_bytes: The room for cases past 2^31 elements. The default is the GPU's memory, or none.
        """
        cases: list[Defined] = _edges_and_huge(self, views, views if grad_views is None else grad_views, memory_bytes)
        return cases

    @property
    def sizes(self) -> dict[str, int]:
        return {name: self.values[name] for name in self.definition.sizes}

    def from_fields(self, fields: Mapping[str, str]) -> Self:
        given = {name: self.op.schema.parse(name, text.strip().lower()) for name, text in fields.items()}
        values = self.op.schema.with_defaults({"dtype": self._main_type, **given})
        problem = type(self)(self.op, values, self.definition, self._origin, self._stated)
        problem.validate()
        return problem

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        shown, everything = super().fields(defaults=defaults), super().fields(defaults=True)
        fields = {name: text for name, text in everything.items() if name in shown or name in self._stated}
        if self.definition.differentiable:  # It is shown even when it is off, since the definition has it on.
            fields["backward"] = everything["backward"]
        return fields

    @functools.cached_property
    def specs(self) -> tuple[Input, ...]:
        swaps = {self._main_type: self.dtype} if self.dtype else {}
        specs = (replace(each, format=swaps.get(each.format, each.format)) for each in self.definition.inputs)
        return tuple(replace(each, domain="finite") if self.finite and each.is_unbounded else each for each in specs)

    @property
    def results(self) -> tuple[Output, ...]:
        """The outputs of the forward call."""
        return self.signature.outputs

    @functools.cached_property
    def signature(self) -> Signature:
        fixed = tuple(pair for pair in self.sizes.items() if pair[0] not in self.definition.free)
        known, key = self.definition.signatures, (self.specs, fixed, self.differentiated)
        if key not in known:
            known[key] = signature_of(self.definition, *key, self.sizes)
        return known[key]  # type: ignore[no-any-return]

    @functools.cached_property
    def grads(self) -> dict[str, str]:
        """The input that holds the gradient of each output that autograd starts from."""
        names = [each.name for each in self.results if each.has_grad]
        return {name: unused("grad" if len(names) == 1 else f"grad_{name}", self.positional) for name in names}

    @functools.cached_property
    def gradients(self) -> dict[str, str]:
        """The differentiated input of each output that is a gradient."""
        return {unused(f"d{name}", self.positional): name for name in self.differentiated}

    @functools.cached_property
    def dims(self) -> dict[str, tuple[str | int, ...]]:
        """The axes of each operand, as the name of a free size or a pool's, or as a length."""
        named, dims = (*self.definition.free, *self.signature.pools), {each.name: each.dims for each in self.results}
        for each in self.specs:
            pairs = zip(each.dims, each.shape(self.sizes), strict=True)
            dims[each.name] = tuple(dim if dim in named else length for dim, length in pairs)
        dims |= {gradient: dims[name] for gradient, name in self.gradients.items()}
        return dims | {grad: dims[name] for name, grad in self.grads.items()}

    @functools.cached_property
    def summed(self) -> list[str]:
        """The free sizes that some gradient sums over."""
        return [name for name in self.definition.free if any(name not in self.dims[each] for each in self.gradients)]

    @functools.cached_property
    def broadcast_axes(self) -> dict[str, tuple[int, ...]]:
        """The axes with a stride of zero, of each input that the view broadcasts: its first free one, or its first."""
        names, grads = (*self.positional, *self.grads.values()), tuple(self.grads.values())
        # A module's own tensors keep their layout, and values that follow a rule would no longer follow it.
        fixed = {each.name for each in self.specs if each.is_parameter or not each.is_drawn_freely}
        chosen = {"broadcast": names[:1], "broadcast_others": names[1:]}.get(self.view, ())
        if self.grad_view != _SAME_VIEW:
            chosen = (
                *(name for name in chosen if name not in grads),
                *(grads if self.grad_view == "broadcast" else ()),
            )
        axes = {}
        for name in (each for each in chosen if each not in fixed):
            # Along a summed axis an incoming gradient has signs of its own, so that its copies cancel.
            barred = () if name in self.positional else self.summed
            long = [
                (dim not in self.definition.free, axis)
                for axis, dim in enumerate(self.dims[name])
                if dim not in barred and (self.values[dim] if isinstance(dim, str) else dim) > 1
            ]
            is_of_a_sum = name in grads and self.grad_view == "broadcast"  # As after `out.sum().backward()`.
            axes[name] = tuple(axis for _, axis in (long if is_of_a_sum else sorted(long)[:1]))
        if self.view == AS_IN_EXAMPLE:
            axes |= {each.name: each.layout.broadcast for each in self.specs if each.layout}
        return {name: each for name, each in axes.items() if each and name not in (*self.in_place, *self.clobbered)}

    @functools.cached_property
    def operands(self) -> dict[str, TensorSpec]:
        given, made = {each.name: each.format for each in self.specs}, {each.name: each.format for each in self.results}
        given |= {grad: made[of] for of, grad in self.grads.items()}
        made |= {name: given[of] for name, of in self.gradients.items()}
        operands = {name: place(name, fmt, self.dims[name], self.sizes) for name, fmt in made.items()}
        views: dict[str, str | Layout] = {}
        if self.view == AS_IN_EXAMPLE:
            views |= {each.name: each.layout for each in self.specs if each.layout}
        else:  # A module lays its own tensors out.
            views |= {each.name: VIEWS[0] for each in self.specs if each.is_parameter}
        if self.grad_view != _SAME_VIEW:
            views |= dict.fromkeys(self.grads.values(), self.grad_view)
        for number, (name, fmt) in enumerate(given.items()):
            view, broadcast = views.get(name, self.view), self.broadcast_axes.get(name, ())
            operands[name] = place(name, fmt, self.dims[name], self.sizes, view, number, broadcast)
        return operands

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(
            self.operands[name] for name in (*self.positional, *self.grads.values()) if name not in self.in_place
        )

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(self.operands[name] for name in (*(each.name for each in self.results), *self.gradients))

    @property
    def in_place(self) -> Mapping[str, str]:
        return {name: name for name in self.definition.mutates}

    @property
    def clobbered(self) -> tuple[str, ...]:
        clobbers = self.definition.clobbers
        return (*clobbers, *(self.grads.values() if unused("grad", self.positional) in clobbers else ()))

    @property
    def differentiated(self) -> tuple[str, ...]:
        return self.definition.differentiable if self.backward else ()

    @property
    def batch_keys(self) -> tuple[str, ...]:
        return tuple(self.definition.free[:1])

    @property
    def summed_inputs(self) -> dict[str, tuple[float, float]]:
        found = dict.fromkeys(self.grads.values(), ANY_VALUE)
        for each in (each for each in self.specs if each.format.has_nan and each.is_drawn_freely):
            usual = (each.format.smallest_normal, math.inf) if each.domain == "positive" else ANY_VALUE
            low, high, *_ = each.held_limits(self.sizes) or usual
            found[each.name] = float(low), float(high)
        return found

    def may_be_zero(self, output: str) -> bool:
        """Picks are judged by their ranks too, so no interval of theirs needs to rule out zero."""
        return any(each.name == output and each.is_ranked for each in self.results)

    @property
    def usual_device(self) -> str:
        return self.definition.example.device if self.definition.example else super().usual_device

    @property
    def remark(self) -> str:
        example, remarks = self.definition.example, list[str]()
        if example:
            remarks += remarks_on_values(example, self.specs)
        unsettled = [each.name for each in self.results if not self.may_be_zero(each.name)]
        if (pairing := self.definition.pairing) is not None:
            remarks.append(str(pairing))
            unsettled = [name for name in unsettled if name not in pairing.followers]
        else:
            unsettled += self.gradients
        if self.signature.open_order and unsettled:
            remarks.append(self.signature.open_order)
        if example and example.is_kernelbench:
            allowed = {"the default stream": self.stream == "default", "TF32 in convolutions": self.tf32_conv}
            if declared := " and ".join(what for what, is_declared in allowed.items() if is_declared):
                remarks.append(f"as KernelBench does, it allows {declared}")
        return "; ".join(remarks)

    @property
    def name(self) -> str:
        own = getattr(self.definition.reference, "__name__", "")
        return self._origin.rpartition(":")[2] or self._variable or (own if own.isidentifier() else self.op.name)

    def in_file(self) -> "Defined | None":
        if self._origin:
            return self
        file, variable = importable_file(self.definition.home), self._variable
        named = self.definition.home[variable] if variable else None
        return self.reached_by(f"{file}:{variable}", named) if file and isinstance(named, Defined) else None

    def reached_by(self, origin: str, named: "Defined") -> "Defined":
        """The same problem with the id `origin`, under which a file has the problem `named`."""
        stated = tuple(named.fields().keys() - {"dtype", "backward"})
        return Defined(self.op, self.values, self.definition, origin, stated)

    def source(self) -> str:
        keys = (f"{name}={text}" if text.isdigit() else f'{name}="{text}"' for name, text in self.fields().items())
        return f"{self._variable or 'problem'}.at({', '.join(keys)})"

    @property
    def __name__(self) -> str:  # pytest takes it for the test's id.
        return str(self)

    def __str__(self) -> str:
        return format_id(self._origin or self.name, self.fields())

    @property
    def _variable(self) -> str | None:
        """What the module that defined it calls it."""
        home = self.definition.home.items()
        return next((name for name, each in home if isinstance(each, Defined) and each.op is self.op), None)

    @property
    def _main_type(self) -> Format | None:
        return next((each.format for each in self.definition.inputs if each.is_wide), None)

    def validate(self) -> None:
        if self.backward and not self.definition.differentiable:
            raise InputError("backward=1 needs backward=True in the definition")
        if self.view == AS_IN_EXAMPLE and not self.definition.example:
            raise InputError("view=example needs example= in the definition")
        if self.dtype and not self._main_type:
            raise InputError(f"dtype={self.dtype} needs a floating input; leave it out")
        if self.partials not in (None, F16, BF16):
            raise InputError(f"partials={self.partials}: expected f16 or bf16")
        for each in self.specs:
            with about(f"the input {each.name}"):
                each.limits(self.sizes)
                if math.prod(each.shape(self.sizes)) > MOST_ELEMENTS:
                    raise InputError("its sizes multiply to over 2^48; make them smaller")
        _ = self.results  # Trying the reference is the last check.


def _spelled(keys: Mapping[str, object]) -> dict[str, str]:
    return {
        name: str(operator.index(value)) if hasattr(value, "__index__") else spell(value)
        for name, value in keys.items()
    }
