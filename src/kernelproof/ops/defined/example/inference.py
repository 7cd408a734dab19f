"""Make a definition from one call's arguments: their types, shapes and strides, their domains, and the free axes."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from kernelproof.errors import InputError, about, unknown
from kernelproof.numerics.formats import BOOL
from kernelproof.ops.defined.draws.structured import Kept
from kernelproof.ops.defined.example import domains, variations
from kernelproof.ops.defined.example.axes import Axis, Pieces
from kernelproof.ops.defined.example.gates import gates_of, with_stable_values
from kernelproof.ops.defined.probing.independence import TRIED, Expansions, with_free_axes
from kernelproof.ops.defined.probing.probe import Probe
from kernelproof.ops.defined.probing.signature import outputs_of
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.binding import Binding
from kernelproof.ops.defined.spec.definition import Definition, Example, Names
from kernelproof.ops.defined.spec.inputs import TYPES, WHOLE_NUMBERS, Input, evaluate, has_shape, names_in, unused
from kernelproof.ops.defined.spec.placement import Layout

_TAIL = 8.0  # Deviations.
_LEAST_PASSED_SIZE = 4  # A smaller integer is more likely the number of an axis.
_MOST_WORK = 1 << 20  # Of a trial that is made four times as long again.


@torch.inference_mode(False)  # Its tensors would not count their versions.
def from_example(
    function: Callable[..., Any],
    binding: Binding,
    examples: Mapping[str, Tensor],
    *,
    home: Mapping[str, object],
    stated: Mapping[str, object] = MappingProxyType({}),
    sizes: Mapping[str, int] = MappingProxyType({}),
    free: Names | None = None,
    mutates: Names = (),
    clobbers: Names = (),
    backward: bool | Names = False,
    is_kernelbench: bool = False,
) -> tuple[Definition, dict[str, int]]:
    """The definition and its sizes. `stated` has what the caller says of some inputs, and `sizes` of some lengths."""
    for name in stated:
        if name not in examples:
            raise InputError(f"inputs: {unknown('input', name, examples)}")
    plain = plain_inputs(binding, examples)
    redrawn = {
        name: _stand_in(plain[name], stated[name], examples)
        for name in stated
        if plain[name].format.is_integer and not _is_made(stated[name])
    }
    bound = binding.bind(function)
    integers = [name for name, each in plain.items() if each.format.is_integer and each.format is not BOOL]
    kept_integers = [name for name in integers if name not in stated and not plain[name].is_parameter]
    raised = variations.with_zeros_raised(bound, examples, kept_integers)
    pieces = Pieces(bound, {**examples, **raised}, redrawn)
    shaped = _with_stated_shapes(plain, stated)
    dims, lengths, probe_sizes = _sizes(pieces, examples, shaped, sizes)
    ways: dict[str, list[Input]] = {}
    plain = {name: replace(spec, dims=dims[name]) for name, spec in plain.items()}
    for name, spec in plain.items():
        if name in stated:
            with about(f"the input {name}"):
                ways[name] = [_as_stated(spec, shaped.get(name), stated[name], lengths)]
        else:
            is_buffer = spec.is_parameter and not _is_trained(binding, name, examples)
            ways[name] = domains.choices(spec, examples[name], pieces.functions, is_buffer=is_buffer)
    clobbered = [clobbers] if isinstance(clobbers, str) else list(clobbers)
    mutated = [mutates] if isinstance(mutates, str) else list(mutates)
    (clobbered if is_kernelbench else mutated).extend(name for name in pieces.written if name not in clobbered)
    # An output's example may hold the answer already, or the zeros that a kernel forgets to write.
    kept_outputs = [name for name in ways if name in mutated and name not in stated and ways[name][0].make]
    junk = pieces.unread(kept_outputs) if kept_outputs else []
    ways |= {name: [domains.as_junk(plain[name])] for name in junk}
    inferred = {name: each for name, each in examples.items() if name not in (*stated, *junk)}
    require_whole_numbers(inferred)

    def definition_of(inputs: Sequence[Input], free: Names = (), example: Example | None = None) -> Definition:
        wanted = backward if example else False
        if wanted is True:  # Buffers have no gradients, and nor have masks or labels in a floating type.
            wanted = [each.name for each in inputs if _is_differentiable(each, binding, examples)]
        scratch = [name for name in clobbered if example or name in examples]
        found = Definition.of(
            bound, inputs, lengths, free=free, mutates=mutated, clobbers=scratch, backward=wanted, home=home
        )
        return replace(found, example=example, written=tuple(pieces.written))

    def probe_of(inputs: Sequence[Input]) -> Probe:
        return Probe(definition_of(inputs), tuple(inputs))

    inputs = domains.freest(list(ways.values()), functools.partial(_suit, probe_of, probe_sizes, pieces.results))
    unstated = {name: each for name, each in inferred.items() if name not in (*mutated, *clobbered)}
    inputs = variations.with_floating_masks(inputs, probe_of, probe_sizes, unstated)
    probe = probe_of(inputs)
    gates = tuple(name for name in gates_of(probe, probe_sizes) if name not in stated)
    inputs = [
        with_stable_values(probe, probe_sizes, each, examples[each.name]) if each.name in gates else each
        for each in inputs
    ]
    inputs = domains.with_exact_values(inputs, inferred)
    axes = [length for each in examples.values() for length in each.shape]
    inputs = variations.with_variations(
        inputs, probe_of, probe_sizes, lengths=axes, written=[*mutated, *clobbered], raised=raised
    )
    if free is None:
        free = _free_sizes(definition_of, inputs, probe_sizes, lengths)
    free = definition_of(inputs, free).free
    kept = [each.make for each in inputs if isinstance(each.make, Kept)]
    example = Example(
        binding,
        device_of_example(examples),
        probe_sizes,
        (*_fixed_sizes(inputs, lengths, free), *_passed_sizes(binding, inputs, lengths)),
        {dim: length for each in kept for dim, length in zip(each.dims, each.example.shape, strict=True)},
        gates,
        pieces.functions,
        is_kernelbench,
    )
    return definition_of([domains.with_free(each, free) for each in inputs], free, example), lengths


def plain_inputs(binding: Binding, examples: Mapping[str, Tensor]) -> dict[str, Input]:
    """Each example's type, lengths and layout."""
    inputs, first_of_state = {}, len(examples) - len(binding.state)
    for number, (name, each) in enumerate(examples.items()):
        if each.is_meta or each.layout != torch.strided or each.is_nested:
            raise InputError(f"the example's {name} is not a dense tensor that holds data; give one that is")
        if (fmt := TYPES.get(dtype := str(each.dtype).removeprefix("torch."))) is None:
            raise InputError(f"the example's {name} is of {dtype}; give one of {', '.join(TYPES)}")
        layout = Layout.of(each.shape, each.stride(), int(each.storage_offset()), each.itemsize)
        dims = tuple(map(str, each.shape))
        inputs[name] = Input(name, fmt, dims, "", (), layout=layout, is_parameter=number >= first_of_state)
    return inputs


def require_whole_numbers(examples: Mapping[str, Tensor]) -> None:
    """Refuse integers that the tables of a check, which are fp64, cannot hold."""
    for name, each in examples.items():
        if each.dtype is torch.int64 and max(int(each.max()), -int(each.min())) > WHOLE_NUMBERS:
            raise InputError(
                f"the example's {name} has integers beyond 2^53; give smaller ones, or their halves as a view of int32"
            )


def device_of_example(examples: Mapping[str, Tensor]) -> str:
    """torch lets a scalar on the CPU meet tensors on a GPU."""
    return next((str(each.device) for each in examples.values() if not each.is_cpu), "cpu")


def _is_made(stated: object) -> bool:
    return callable(stated) or isinstance(stated, tuple)


def _stand_in(spec: Input, stated: object, examples: Mapping[str, Tensor]) -> int:
    """The value that stands for a stated range of integers, while the example is cut into small pieces.

    A range that follows the sizes shrinks with the pieces. If it ends at a plain number, they must stay large enough.
    """
    if not isinstance(stated, str):
        return 0
    with about(f"the input {spec.name}"):
        found = Input.parse(spec.name, stated) if has_shape(stated) else spec.with_domain(stated)
    if not found.range or names_in(found.range[1]) or found.is_sorted:
        return 0
    high = int(evaluate(found.range[1], {}))
    others = (each for name, each in examples.items() if name != spec.name)
    return 0 if any(high + 1 in each.shape for each in others) else high


def _is_trained(binding: Binding, name: str, examples: Mapping[str, Tensor]) -> bool:
    """Whether one of a module's tensors is a parameter, and not a buffer. Parameters come first."""
    assert binding.module is not None
    count = sum(each.numel() > 0 for each in binding.module.parameters())
    return list(examples).index(name) - (len(examples) - len(binding.state)) < count


def _is_differentiable(spec: Input, binding: Binding, examples: Mapping[str, Tensor]) -> bool:
    if spec.is_parameter:
        return spec.is_wide and _is_trained(binding, spec.name, examples)
    return spec.is_wide and not (isinstance(spec.make, Kept) or spec.is_junk)


def _with_stated_shapes(plain: Mapping[str, Input], stated: Mapping[str, object]) -> dict[str, Input]:
    """The inputs for which the caller has given a type and a shape too."""
    shaped = {}
    for name in (name for name in stated if has_shape(stated[name])):
        with about(f"the input {name}"):
            spec = shaped[name] = Input.parse(name, stated[name])
            if (spec.format, len(spec.dims)) != (plain[name].format, len(plain[name].dims)):
                raise InputError(
                    f"the example is {plain[name].format}[{','.join(plain[name].dims)}]; make the two agree"
                )
    return shaped


def _sizes(
    pieces: Pieces, examples: Mapping[str, Tensor], shaped: Mapping[str, Input], given: Mapping[str, int]
) -> tuple[dict[str, tuple[str, ...]], dict[str, int], dict[str, int]]:
    """The axes of each input by the names of sizes, and those sizes: in the example, and in its pieces."""
    by_length: dict[int, list[Axis]] = {}
    for name, example in examples.items():
        for number, length in enumerate(example.shape):
            by_length.setdefault(length, []).append((name, number))
    groups = [
        group for length, axes in sorted(by_length.items(), reverse=True) if length > 1 for group in pieces.groups(axes)
    ]
    pieces.lighten(groups)
    groups += [[(name, at)] for name, each in shaped.items() for at in range(len(each.dims))]
    dims = {name: list(map(str, example.shape)) for name, example in examples.items()}
    lengths, probe_sizes, named = dict(given), dict(given), set[Axis]()
    first = next(iter(examples))
    for group in sorted(groups, key=lambda group: (list(examples).index(group[0][0]), group[0][1], -len(group))):
        name, number = group[0]
        if named.issuperset(group):
            continue
        named.update(group)
        stated = [shaped[each].dims[at] for each, at in group if each in shaped]
        if stated:
            size = stated[0]
        elif name == first:
            size = unused(("rows", "cols")[number] if examples[name].ndim == 2 else f"dim{number}", list(lengths))
        else:
            size = unused(f"{name}_dim{number}", list(lengths))
        for each, at in group:
            dims[each][at] = size
        if size.isidentifier():
            lengths.setdefault(size, examples[name].shape[number])
            probe_sizes[size] = pieces.tensors[name].shape[number]
    for name, spec in shaped.items():
        with about(f"the input {name}"):
            if (shape := spec.shape(lengths)) != tuple(examples[name].shape):
                raise InputError(f"its shape comes to {shape}, and the example's is {tuple(examples[name].shape)}")
        dims[name] = list(spec.dims)
    return {name: tuple(each) for name, each in dims.items()}, lengths, probe_sizes


def _as_stated(spec: Input, shaped: Input | None, stated: object, lengths: Mapping[str, int]) -> Input:
    if shaped is not None:
        found = replace(shaped, layout=spec.layout, is_parameter=spec.is_parameter)
    elif callable(stated):
        return replace(spec, make=stated)
    elif isinstance(stated, tuple) and len(stated) == 2 and isinstance(stated[0], str) and callable(stated[1]):
        found = spec.with_domain(*stated)
    elif isinstance(stated, str):
        found = spec.with_domain(stated)
    else:
        raise InputError("expected a domain such as '0..999' or 'positive', or a function of the sizes and a generator")
    if found.range and found.format.is_integer and not names_in(found.range[1]):
        # An index that reaches to the end of an axis must follow that axis to other lengths.
        ends = [name for name, length in lengths.items() if length - 1 == evaluate(found.range[1], {})]
        if ends := [name for name in ends if name not in found.dims]:
            return replace(found, range=(found.range[0], f"{ends[0]}-1", *found.range[2:]))
    return found


def _suit(
    probe_of: Callable[[Sequence[Input]], Probe],
    sizes: Mapping[str, int],
    own_results: Sequence[Tensor],
    inputs: Sequence[Input],
) -> bool:
    """Whether the reference takes these inputs, and gives results as finite as those for the example's own values."""
    probe = probe_of(inputs)
    try:
        with reference.blamed():
            drawn = probe.draw(sizes)
            unbounded = [each for each in inputs if each.is_drawn_freely and not each.range and each.format.has_inf]
            negated = {each.name: -drawn[each.name] for each in unbounded if not each.domain}
            # A few values seldom reach the tails that millions do. There a result may overflow, but must be a number.
            stretched = {each.name: _TAIL * drawn[each.name] for each in unbounded}
            ordinary, other, extreme = (probe.run(drawn | each).outputs.values() for each in ({}, negated, stretched))
    except InputError:
        return False
    if not _are_finite(own_results):
        return True
    return _are_finite([*ordinary, *other]) and not any(_comparable(each).isnan().any() for each in extreme)


def _are_finite(tensors: Iterable[Tensor]) -> bool:
    return all(_comparable(each).isfinite().all() for each in tensors if each.layout == torch.strided)


def _comparable(tensor: Tensor) -> Tensor:
    """torch has few operators for FP8."""
    return tensor.float() if tensor.itemsize == 1 else tensor


def _free_sizes(
    definition_of: Callable[[Sequence[Input], Names], Definition],
    inputs: Sequence[Input],
    sizes: Mapping[str, int],
    lengths: Mapping[str, int],
) -> list[str]:
    """Take each size in turn, and keep it if it is free together with those before it. `lengths` are the real ones."""
    free: list[str] = []
    ordered = {dim for each in inputs if isinstance(each.make, Kept) for dim in _sorted_dims(each.make)}
    made = {dim for each in inputs if each.make and not isinstance(each.make, Kept) for dim in each.dims}
    for name in (name for name in sizes if name not in ordered | made):
        with contextlib.suppress(InputError):
            probe = Probe(definition_of(inputs, [name]), tuple(inputs))
            tried = {**sizes, **dict.fromkeys([*free, name], TRIED)}
            outputs = with_free_axes(probe, tried, outputs_of(probe, tried)[0])
            if any(name in output.dims for output in outputs):
                Expansions(probe, tried, outputs).verify_free(name, lengths[name])
                free.append(name)
    for name in [name for name in sizes if name not in free]:
        probe = Probe(definition_of(inputs, free), tuple(inputs))
        free = _free_beside(probe, {**sizes, **dict.fromkeys(free, TRIED)}, name, lengths[name])
    return free


def _free_beside(probe: Probe, sizes: Mapping[str, int], name: str, length: int) -> list[str]:
    """The free sizes that stay so as another one grows. A window over two axes shows only once one of them is long."""
    free, longest = list(probe.definition.free), None
    with contextlib.suppress(InputError):
        while free and sizes[name] < length:
            sizes = {**sizes, name: min(4 * sizes[name], length)}
            longest = Expansions(probe, sizes, with_free_axes(probe, sizes, outputs_of(probe, sizes)[0]))
            if not longest.recording.makes_positions:
                return free
            if longest.recording.work > _MOST_WORK or longest.recording.is_slow_on_host:
                break
    return [each for each in free if longest is None or longest.is_free(each)]


def _sorted_dims(kept: Kept) -> list[str]:
    """The axis of a list of integers that is in order, which a kernel may rely on though the reference does not."""
    values = kept.example
    is_list = values.ndim == 1 and not values.is_floating_point() and values.dtype is not torch.bool
    return list(kept.dims) if is_list and bool((values.long().diff() >= 0).all()) else []


def _fixed_sizes(inputs: Sequence[Input], sizes: Collection[str], free: Collection[str]) -> tuple[str, ...]:
    """The sizes of a module's tensors, and those that kept values may depend on: with indexes or lengths, any."""
    kept = [each for each in inputs if isinstance(each.make, Kept) and not each.is_parameter]
    has_indexes = any(each.format.is_integer and each.format is not BOOL for each in kept)
    needed = set(sizes) if has_indexes else {dim for each in kept for dim in each.dims}
    built_in = {dim for each in inputs if each.is_parameter for dim in each.dims}
    return tuple(name for name in sizes if name in built_in or (name in needed and name not in free))


def _passed_sizes(binding: Binding, inputs: Sequence[Input], sizes: Mapping[str, int]) -> list[str]:
    """The sizes that a number may state: an argument such as `n_cols` or a stride, or the end of a range of lengths."""
    ranges = [each.range for each in inputs if each.format.is_integer and each.range and not each.is_junk]
    ends = [int(high) for _, high, *_ in ranges if high.isdigit()]
    numbers = {leaf for leaf in (*binding.leaves, *ends) if isinstance(leaf, int) and leaf >= _LEAST_PASSED_SIZE}
    passed = set[str]()
    for each in inputs:
        shape = each.shape(sizes)
        for start, stop in itertools.combinations(range(len(shape) + 1), 2):
            if math.prod(shape[start:stop]) in numbers:
                passed.update(name for dim in each.dims[start:stop] for name in names_in(dim))
    return [name for name in sizes if name in passed]
