"""Call a function or a module as an example calls it, given only the tensors, by position."""

import contextlib
import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import LayerNorm, Module, RMSNorm
from torch.utils._pytree import TreeSpec, tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_unflatten

from kernelproof.errors import InputError
from kernelproof.ops.defined.spec.inputs import unused
from kernelproof.ops.defined.spec.tensors import imported

_TENSOR = object()  # Stands for an input among the arguments.


@dataclass(frozen=True, eq=False)
class Binding:
    """The arguments of an example. The inputs are its tensors, and then a module's parameters and buffers."""

    leaves: tuple[object, ...]
    structure: TreeSpec  # Of the arguments by position and those by keyword.
    module: Module | None  # The reference, if it is one.
    state: Mapping[str, tuple[int, ...]]  # The shapes of that module's parameters and buffers, by their own names.
    argument_names: tuple[Sequence[str], Sequence[str]]  # The reference's, of those by position and by keyword.
    constructor_arguments: tuple[Any, ...] = ()  # For a kernel that is given as a module's class.

    @classmethod
    def of(cls, reference: Callable[..., Any], example: object) -> tuple["Binding", dict[str, Tensor]]:
        """The binding, and the example's tensors under the names of their inputs."""
        positional, keywords = tree_map(imported, _arguments(example))
        module = module_of(reference)
        names = _parameter_names(reference, len(positional))
        tensors: dict[str, Tensor] = {}
        leaves: list[object] = []
        for (kind, argument, *inner), leaf in tree_flatten_with_path((positional, keywords))[0]:
            is_input = isinstance(leaf, Tensor) and leaf.numel() > 0
            if is_input:
                name = names[argument.idx] if kind.idx == 0 else argument.key  # type: ignore[attr-defined]
                tensors[unused(_identifier("_".join([name, *map(str, inner)])), list(tensors))] = leaf.detach()
            leaves.append(_TENSOR if is_input else leaf)
        state = _state_of(module) if module is not None else {}
        for name, tensor in state.items():
            if torch.nn.parameter.is_lazy(tensor):
                raise InputError(f"the module's {name} has no shape yet; call the module once first")
            tensors[unused(_identifier(name), list(tensors))] = tensor.detach()
        if not tensors:
            raise InputError("the example has no tensor with any elements; give the arguments of one call, in a tuple")
        shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
        structure = tree_flatten((positional, keywords))[1]
        return cls(tuple(leaves), structure, module, shapes, (names[: len(positional)], list(keywords))), tensors

    @property
    def has_only_inputs(self) -> bool:
        """Whether the example is just tensors by position, so that a plain function needs no binding."""
        positional, keywords = tree_unflatten(self.leaves, self.structure)
        return self.module is None and not keywords and all(each is _TENSOR for each in positional)

    def arrays_in(self, example: object) -> list[Any]:
        """The example's inputs as it has them. `of` gives a copy of an array that torch cannot take as it lies."""
        leaves = zip(tree_leaves(_arguments(example)), self.leaves, strict=True)
        return [given for given, leaf in leaves if leaf is _TENSOR]

    def made_with(self, arguments: Sequence[Any]) -> "Binding":
        return replace(self, constructor_arguments=tuple(arguments))

    def bind(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A function of the inputs by position. Keywords, such as `out`, are passed on."""
        count = sum(leaf is _TENSOR for leaf in self.leaves)
        module = module_of(function)
        takes_state = module is None and self.takes_state(function)
        if module is None and not takes_state:
            module = self.module  # The function may call it.
        sources = {} if module is None else self._sources(module)

        def bound(*inputs: Tensor, **further: Tensor) -> Any:
            device, given = inputs[0].device, iter(inputs)
            leaves = [next(given) if leaf is _TENSOR else _moved(leaf, device) for leaf in self.leaves]
            positional, keywords = tree_unflatten(leaves, self.structure)
            if module is None:
                return function(*positional, *inputs[count:], **keywords, **further)
            with _holding(module, {name: inputs[count + at] for name, at in sources.items()}, device):
                return function(*positional, **keywords, **further)

        bound.__name__ = getattr(function, "__name__", type(function).__name__)
        return bound

    def takes_state(self, function: Callable[..., Any]) -> bool:
        """Whether a plain function names a parameter for each of the module's tensors, after the example's own."""
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):
            return bool(self.state)
        named = sum(each.kind <= each.POSITIONAL_OR_KEYWORD for each in parameters)
        return bool(self.state) and named >= self.structure.child(0).num_children + len(self.state)

    def held_besides(self, module: Module) -> list[str]:
        """The names of a kernel's floating tensors that stand for none of the reference's, so no call sets them."""
        if self.module is None or not self.state:
            return []
        own = _state_of(module)
        replaced, shared = {id(own[name]) for name in self._sources(module)}, _floats_of(self.module)
        return [name for name, each in _floats_of(module).items() if id(each) not in replaced and name not in shared]

    def _sources(self, module: Module) -> dict[str, int]:
        """Map the name of each tensor of a module to the place of the reference's tensor that it stands for."""
        own, sources = {name: tuple(each.shape) for name, each in _state_of(module).items()}, dict[str, int]()
        places = {name: at for at, name in enumerate(self.state)}

        def is_same(ours: str, theirs: str) -> bool:
            return ours == theirs

        def is_wrapped(ours: str, theirs: str) -> bool:
            is_nested = ours.endswith(f".{theirs}") or theirs.endswith(f".{ours}")
            return is_nested and own[ours] == self.state[theirs]

        def is_alike(ours: str, theirs: str) -> bool:
            return own[ours] == self.state[theirs]

        for fits in (is_same, is_wrapped, is_alike):
            for theirs, at in list(places.items()):
                if (ours := next((name for name in own if name not in sources and fits(name, theirs)), None)) is None:
                    continue
                if own[ours] != self.state[theirs]:
                    raise InputError(
                        f"the kernel's {ours} has the shape {own[ours]}, and the reference's {self.state[theirs]}; "
                        "make both modules with the same arguments"
                    )
                sources[ours] = at
                del places[theirs]
        needed = dict(self.module.named_parameters()) if self.module is not None else {}
        if lacking := [name for name in places if name in needed]:
            raise InputError(
                f"the kernel has no parameter for the reference's {lacking[0]}, of the shape {self.state[lacking[0]]}; "
                "give it one of that name"
            )
        return sources


@contextlib.contextmanager
def as_kernelbench_builds(device: torch.device) -> Iterator[None]:
    """Give each module the same random numbers, so that tensors which are no parameters are the same in all."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        torch.manual_seed(0)
        yield


def module_of(function: object) -> Module | None:
    """The module that a callable is, or is a method of."""
    owner = getattr(function, "__self__", function)
    return owner if isinstance(owner, Module) else None


def parameters_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """The parameters that a call of a function or a module goes to; none, if Python cannot tell."""
    try:
        return inspect.signature(function.forward if isinstance(function, Module) else function).parameters
    except (TypeError, ValueError):
        return {}


def _arguments(example: object) -> tuple[list[Any], dict[str, Any]]:
    if isinstance(example, Mapping):
        return [], dict(example)
    return list(example) if isinstance(example, tuple | list) else [example], {}


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    named = [name for name, each in parameters_of(function).items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    return [*named, *(f"x{number}" for number in range(len(named), count))]


def _identifier(text: str) -> str:
    name = re.sub(r"[\W_]+", "_", text).strip("_")
    return name if name.isidentifier() else f"x{name}"


def _state_of(module: Module) -> dict[str, Tensor]:
    state: dict[str, Tensor] = dict(module.named_parameters()) | dict(module.named_buffers())
    return {name: each for name, each in state.items() if torch.nn.parameter.is_lazy(each) or each.numel()}


def _floats_of(module: Module) -> dict[str, Tensor]:
    """The floating tensors that a module holds in any way, by the names of their attributes."""
    found = {}
    for path, part in module.named_modules():
        attributes = {name: each for name, each in vars(part).items() if name not in ("_parameters", "_buffers")}
        for name, value in (attributes | part._parameters | part._buffers).items():
            for each in tree_leaves(value):
                if isinstance(each, Tensor) and each.is_floating_point():
                    found[f"{path}.{name}".lstrip(".")] = each
    return found


def _moved(value: object, device: torch.device) -> object:
    return value.to(device) if isinstance(value, Tensor) else value


@contextlib.contextmanager
def _holding(module: Module, tensors: Mapping[str, Tensor], device: torch.device) -> Iterator[None]:
    """Put tensors in place of a module's own of these names, wherever it holds them, and its others on the device."""
    own = _state_of(module)
    replacements = {id(own[name]): tensor for name, tensor in tensors.items()}
    held: list[tuple[Any, str, Tensor]] = [
        (place, name, value)
        for part in module.modules()
        for place in (part._parameters, part._buffers, vars(part))
        for name, value in place.items()
        if isinstance(value, Tensor)
    ]
    # A norm states the shape of its weight a second time, and so could not be tried on a small piece of that.
    norms = {part: part.normalized_shape for part in module.modules() if isinstance(part, LayerNorm | RMSNorm)}
    try:
        for place, name, value in held:
            place[name] = replacements[id(value)] if id(value) in replacements else value.to(device)
        for norm, shape in norms.items():
            if isinstance(weight := norm._parameters.get("weight"), Tensor) and weight.ndim == len(shape):
                norm.normalized_shape = tuple(weight.shape)
        yield
    finally:
        for place, name, value in held:
            place[name] = value
        for norm, shape in norms.items():
            norm.normalized_shape = shape
