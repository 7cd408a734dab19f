"""Where each operand of a layer or a grouped matmul lies in memory: the keys `pad_X`, `offset_X` and `view_X`."""

import abc
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from kernelproof.errors import InputError
from kernelproof.numerics.formats import Format
from kernelproof.numerics.tensor_spec import TensorSpec, tensor
from kernelproof.ops import meanings
from kernelproof.ops.base import GRAD, Op, Problem
from kernelproof.ops.key_values import MOST_ELEMENTS, Views, accepts, listed, parse_choice, parse_count
from kernelproof.ops.schema import Key, Values, same_as

VIEW_WORDS = ("step", "reversed", "transposed", "broadcast")
# For each value of a matmul's `layout`, the axes of A and of B in memory, outermost first.
A_ORDERS = {"nn": "mk", "nt": "mk", "tn": "km", "tt": "km"}
B_ORDERS = {"nn": "kn", "nt": "nk", "tn": "kn", "tt": "nk"}
_REORDERINGS = ((), ("transposed",), ("reversed",), ("reversed", "transposed"))  # The simplest comes first.
# What an id needs for an optional operand, to tell a user who places one that is absent.
_HOW_TO_GET = {
    "mask": "give mask=bool or mask=add",
    "weight": "give weight=1",
    "bias": "give bias=1",
    GRAD: "give backward=1",
    "out": "the outputs of a backward problem are its gradients",
    "sinks": "give sinks=1",
    "lse": "give lse=1",
    "cu_seqlens_q": "give varlen=1",
    "cu_seqlens_k": "give varlen=1 and no page",
    **dict.fromkeys(("block_table", "seqused_k"), "give page"),
    **dict.fromkeys(("k_scale", "v_scale"), "give kv_dtype"),
    "scale_a": "give scale",
    "scale_b": "give scale_b",
    "zeros_b": "give zeros_b=1",
    "running_mean": "give running=1 or training=0",
    "running_var": "give running=1 or training=0",
}


@accepts(f"any of {listed(VIEW_WORDS)}, joined by `+`")
def parse_view(text: str) -> Views:
    """Read the value of any `view_X` key of these operations."""
    words = {parse_choice(word.strip(), ("plain", *VIEW_WORDS)) for word in text.split("+")}
    return Views(word for word in VIEW_WORDS if word in words)


class Form(NamedTuple):
    """An operand before its own keys have placed it."""

    format: Format
    sizes: Mapping[str, int]
    layout_key: str = ""  # The key that orders its axes. Without one, they lie in their own order.
    orders: Mapping[str, Sequence[str]] = {}  # For each value of that key, the axes in memory, outermost first.
    broadcast: Collection[str] = ()  # Axes with a stride of 0.
    expandable: Mapping[str, int] | None = None  # The lengths that the view `broadcast` gives to axes of length 1.


class _Keys(NamedTuple):
    """The names of one operand's keys."""

    pad: str
    offset: str
    view: str


@functools.cache
def _keys_of(operand: str) -> _Keys:
    return _Keys(f"pad_{operand}", f"offset_{operand}", f"view_{operand}")


class Placed(Problem):
    """A problem whose operands each have a padding, an offset and a view of their own."""

    _padded: ClassVar[tuple[str, ...]] = ()  # The operands that follow the keys `pad` and `offset`.

    def __init_subclass__(cls, *, padded: tuple[str, ...] = (), others: tuple[str, ...] = ()) -> None:
        """Declare the keys of all operands that a problem of this class may have.

        The keys of the `padded` operands default to the keys `pad` and `offset`, which the class must declare.
        """
        if padded and not (hasattr(cls, "pad") and hasattr(cls, "offset")):
            raise TypeError(
                f"{cls.__name__} has padded={padded}, so it must declare `pad: int = key(parse_count, meanings.PAD, 0)`"
                " and `offset: int = key(parse_count, meanings.OFFSET, 0)`"
            )
        cls._padded += padded
        for operand in (*padded, *others):
            names = _keys_of(operand)
            pad, offset = (same_as("pad"), same_as("offset")) if operand in padded else (0, 0)
            setattr(cls, names.pad, Key(parse_count, meanings.PAD_X, pad, name=names.pad, operand=operand))
            setattr(cls, names.offset, Key(parse_count, meanings.OFFSET_X, offset, name=names.offset, operand=operand))
            setattr(cls, names.view, Key(parse_view, meanings.VIEW_X, Views(), name=names.view, operand=operand))

    @abc.abstractmethod
    def check_keys(self) -> None:
        """Raise InputError for values of the operation's own keys that contradict each other."""

    @abc.abstractmethod
    def input_names(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def output_names(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def form(self, operand: str) -> Form: ...

    @classmethod
    def from_given(cls, op: Op, given: Values) -> Self:
        problem = super().from_given(op, given)
        if op.schema.operand_keys.isdisjoint(given):
            return problem
        problem._check_placement(given)
        return super().from_given(op, problem._simplest_values())

    def validate(self) -> None:
        self.check_keys()
        for spec in self.operands.values():
            if math.prod(filter(None, spec.shape)) > MOST_ELEMENTS:
                raise InputError(f"the sizes of {spec.name} multiply to over 2^48; make them smaller")

    @functools.cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self._spec, self.input_names()))

    @functools.cached_property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return tuple(map(self._spec, self.output_names()))

    def fields(self, *, defaults: bool = False) -> dict[str, str]:
        fields = super().fields(defaults=defaults)
        return {name: text for name, text in fields.items() if not self._lacks_operand_of(name)} if defaults else fields

    def _spec(self, operand: str) -> TensorSpec:
        form, keys, values = self.form(operand), _keys_of(operand), self.values
        sizes, broadcast, view = form.sizes, form.broadcast, values[keys.view]
        order = form.orders[values[form.layout_key]] if form.layout_key else ()
        if view:
            order = _reordered(self._stored_axes(operand, form, values.get(form.layout_key, "")), view)
            if "broadcast" in view and form.expandable:
                sizes, broadcast = {**sizes, **form.expandable}, form.expandable
        pad, step, offset = values[keys.pad], 2 if "step" in view else 1, values[keys.offset]
        return tensor(operand, form.format, sizes, order, pad=pad, step=step, offset=offset, broadcast=broadcast)

    def _stored_axes(self, operand: str, form: Form, layout: str) -> list[str]:
        """The axes that have a stride, as a layout orders them."""
        is_expanded = "broadcast" in self.values[_keys_of(operand).view]
        broadcast = form.expandable if is_expanded and form.expandable else form.broadcast
        return [axis for axis in form.orders.get(layout, form.sizes) if axis not in broadcast]

    def _lacks_operand_of(self, key: str) -> bool:
        operand = self.op.schema.keys[key].operand
        return bool(operand) and operand not in self.operands

    def _check_placement(self, given: Values) -> None:
        for name in filter(self._lacks_operand_of, given):
            operand = self.op.schema.keys[name].operand
            way_out = _HOW_TO_GET.get(operand, "leave that key out")
            if operand.startswith("d") and _keys_of(operand[1:]).view in self.op.schema.keys:
                way_out = f"backward must ask for the gradient of {operand[1:]}"
            raise InputError(f"{name} describes {operand}, which this problem does not have; {way_out}")
        for operand in self.operands:
            key = _keys_of(operand).view
            if "broadcast" in self.values[key] and self.form(operand).expandable is None:
                raise InputError(f"only a mask can be broadcast; leave that word out of {key}")

    def _simplest_values(self) -> Values:
        """Other values for the same operands, so that one layout has one id."""
        values, forms = dict(self.values), {operand: self.form(operand) for operand in self.operands}
        used_layouts = {form.layout_key for form in forms.values()}
        for layout_key in used_layouts:
            values |= self._fewest_words({name: form for name, form in forms.items() if form.layout_key == layout_key})
        for operand, form in forms.items():
            if len(self._stored_axes(operand, form, "")) == 1:  # Nothing follows its one run.
                values[_keys_of(operand).pad] = 0
        for shared in ("pad", "offset") if self._padded else ():
            first, *others = (values[f"{shared}_{operand}"] for operand in self._padded if operand in forms)
            values[shared] = first if all(other == first for other in others) else 0
        # A key that describes nothing goes on following its default.
        unused = {name for name in values if name.startswith("layout")} - used_layouts - self.fields().keys()
        return {name: value for name, value in values.items() if not (name in unused or self._lacks_operand_of(name))}

    def _fewest_words(self, forms: Mapping[str, Form]) -> Values:
        """The layout and the views with which operands that share a layout key need the fewest words."""
        first = next(iter(forms.values()))
        layout, views = self.values.get(first.layout_key, ""), [self.values[_keys_of(name).view] for name in forms]
        reorderings = [tuple(word for word in view if word in _REORDERINGS[-1]) for view in views]
        if any(reorderings):
            wanted = [
                _reordered(self._stored_axes(name, form, layout), view)
                for (name, form), view in zip(forms.items(), views, strict=True)
            ]
            candidates = []
            for other in first.orders or [""]:
                starts = [self._stored_axes(name, form, other) for name, form in forms.items()]
                words = [each for each in map(_words_between, starts, wanted) if each is not None]
                if len(words) == len(forms):
                    candidates.append((other, words))
            layout, reorderings = min(candidates, key=lambda each: (sum(map(len, each[1])), len(each[1][0])))
        found: Values = {first.layout_key: layout} if first.layout_key else {}
        for (name, form), view, reordering in zip(forms.items(), views, reorderings, strict=True):
            kept = {"step", "broadcast"} if form.expandable else {"step"}
            words_of_view = kept.intersection(view).union(reordering)
            found[_keys_of(name).view] = Views(word for word in VIEW_WORDS if word in words_of_view)
        return found


def _reordered(axes: list[str], words: Collection[str]) -> list[str]:
    if "reversed" in words:
        axes = axes[::-1]
    return axes[:-2] + axes[-2:][::-1] if "transposed" in words else axes


def _words_between(axes: list[str], wanted: list[str]) -> tuple[str, ...] | None:
    return next((words for words in _REORDERINGS if _reordered(axes, words) == wanted), None)
