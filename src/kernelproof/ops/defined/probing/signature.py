"""What a reference gives, and what it does with its inputs, found by trying it."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.errors import InputError
from kernelproof.numerics.formats import Floats
from kernelproof.ops.defined.bound.ranking import Ranking
from kernelproof.ops.defined.draws import distributions, pools, values
from kernelproof.ops.defined.probing.followers import pairing_of
from kernelproof.ops.defined.probing.independence import TRIED, Expansions, Output, with_free_axes
from kernelproof.ops.defined.probing.probe import Probe, TooManyCalls, smaller_sizes
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.definition import Definition
from kernelproof.ops.defined.spec.inputs import Input
from kernelproof.ops.defined.spec.pairing import Pairing
from kernelproof.targets.host import free_memory_bytes

_BYTES_PER_VALUE = 24  # In fp64 as it is drawn, in its own type, and in what the reference makes of it.
_SHAPE_DRAWS = 4  # Further sets of values, on which the outputs must keep their shapes.
# With more input values or calls of torch than these, the reference is tried at smaller sizes.
_MOST_VALUES, _MOST_VALUES_AFTER_EXAMPLE, _MOST_CALLS = 1 << 18, 1 << 12, 1000


@dataclass(frozen=True, slots=True)
class Signature:
    """What the reference gives."""

    outputs: tuple[Output, ...]
    keys: tuple[object, ...]  # Of the dict that the reference returns, if it does.
    why_only_on_host: str = ""  # Empty if it is safe to try on a GPU.
    with_unread: tuple[str, ...] = ()  # The inputs that have elements which no output depends on.
    # How many codes the free axes can have, multiplied, before they cost more than the weights that they share.
    cheap_codes: int = 0
    pools: Mapping[str, bool] = field(default_factory=dict)  # The sizes that are only looked up, and if written to.
    disputed: Mapping[str, str] = field(default_factory=dict)  # Distributions that no call has, with the reasons.
    open_order: str = ""  # What to tell the user, if the reference computes with an order that torch leaves open.
    pairing: Pairing | None = None  # One that the definition does not have yet.


def signature_of(
    definition: Definition,
    inputs: tuple[Input, ...],
    fixed: tuple[tuple[str, int], ...],
    differentiated: tuple[str, ...],
    lengths: Mapping[str, int],
) -> Signature:
    """Try the reference on the CPU. `fixed` has the sizes that are not free, and `lengths` has all."""
    probe = Probe(definition, inputs, differentiated)
    real = dict(fixed) | dict.fromkeys(definition.free, TRIED)
    with _on_one_thread():
        sizes = _probe_sizes(probe, real)
    is_dear = _count(probe, sizes) > _MOST_VALUES  # The reference takes no small sizes.
    with contextlib.nullcontext() if is_dear else _on_one_thread():
        return _signature_at(probe, sizes, real, lengths, is_dear)


@contextlib.contextmanager
def _on_one_thread() -> Iterator[None]:
    """Small tensors gain nothing from torch's threads, which spin for minutes if other processes have the cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _signature_at(
    probe: Probe, sizes: dict[str, int], real: dict[str, int], lengths: Mapping[str, int], is_dear: bool
) -> Signature:
    """Try the reference at `sizes`, and say what follows for the `real` ones."""
    definition, inputs, differentiated = probe.definition, probe.inputs, probe.differentiated
    outputs, keys = outputs_of(probe, sizes)
    with probe.blamed(sizes):
        for draw in range(1, 2 if is_dear else 1 + _SHAPE_DRAWS):
            for output, again in zip(outputs, probe.run(probe.draw(sizes, draw)).outputs.values(), strict=False):
                reference.require_shape(output.name, again.shape, output.shape(sizes))
    outputs = with_free_axes(probe, sizes, outputs)
    if differentiated and not any(output.has_grad for output in outputs):
        raise InputError(f"the reference has no gradient for {differentiated[0]}; leave backward out")
    _require_values(outputs, sizes)
    expansions = Expansions(probe, sizes, outputs)
    expansions.verify_repeatable()
    growth = max(sum(expansions.verify_free(name, lengths[name]) for name in definition.free), 1)
    recording, small = expansions.recording, expansions.small
    cheap_codes = int(max(recording.work - TRIED * growth, 0) / growth)
    outputs = tuple(map(as_ranked, outputs, recording.rankings))
    outputs, found_pools = _with_pools(probe, sizes, lengths, outputs)
    with probe.blamed(sizes):
        unread = {name: mask for name, mask in recording.unread_elements(small, len(outputs)).items() if mask.any()}
        pairing = None
        if recording.open_order and definition.pairing is None:
            pairing = pairing_of(outputs, lambda: probe.run(probe.draw(sizes)).outputs)
    why_only_on_host = _why_only_on_host(probe, sizes, small.values, unread)
    if recording.may_index_out_of_range and not why_only_on_host:
        why_only_on_host = "the reference indexes with integers that it makes from floats"
    if sizes != real:
        real |= {name: min(real[name], pools.codes_for(name, inputs, real, is_written=True)) for name in found_pools}
        outputs, cheap_codes = _at_real_sizes(probe, real, outputs), _shared_per_index(probe, real)
    arguments = (each for each in inputs if not each.is_parameter)
    with_unread = [each.name for each in arguments if each.name in unread or found_pools.keys() & set(each.dims)]
    disputed, open_order = recording.disputed, recording.open_order
    return Signature(
        outputs, keys, why_only_on_host, tuple(with_unread), cheap_codes, found_pools, disputed, open_order, pairing
    )


def as_ranked(output: Output, ranking: Ranking | None) -> Output:
    if ranking is None:
        return output
    distinct_axis = ranking.axis if ranking.holds_indexes else None
    return replace(output, distinct_axis=distinct_axis, is_ranked=ranking.has_intact_keys)


def outputs_of(probe: Probe, sizes: Mapping[str, int]) -> tuple[tuple[Output, ...], tuple[object, ...]]:
    """The outputs of one run, with plain lengths for their axes, and the keys if they came in a dict."""
    with probe.blamed(sizes):
        ran = probe.run(probe.draw(sizes))
        return described(ran), ran.call.keys


def described(ran: reference.Ran) -> tuple[Output, ...]:
    return tuple(
        Output(name, reference.format_of(each), tuple(each.shape), each.requires_grad and each.itemsize > 1)
        for name, each in ran.outputs.items()
    )


def _count(probe: Probe, sizes: Mapping[str, int]) -> float:
    """The number of input values, which is infinite for sizes that the definition refuses."""
    try:
        return sum(math.prod(each.shape(sizes)) for each in probe.inputs)
    except InputError:
        return math.inf


def _probe_sizes(probe: Probe, real: dict[str, int]) -> dict[str, int]:
    """The real sizes if they are cheap, and otherwise the smallest that the reference takes."""
    example, free = probe.definition.example, probe.definition.free
    cost = functools.partial(_count, probe)
    if cost(real) <= (_MOST_VALUES_AFTER_EXAMPLE if example else _MOST_VALUES):
        with contextlib.suppress(TooManyCalls), probe.blamed(real):
            probe.run(probe.draw(real), most_calls=_MOST_CALLS)
            return real
    known = (
        [{name: size if name in free else min(size, example.probe_sizes[name]) for name, size in real.items()}]
        if example
        else []
    )
    others = smaller_sizes(real, [name for name in real if name not in free], cost)
    return next(filter(probe.accepts, itertools.chain(known, others)), real)


def _with_pools(
    probe: Probe, sizes: Mapping[str, int], lengths: Mapping[str, int], outputs: tuple[Output, ...]
) -> tuple[tuple[Output, ...], dict[str, bool]]:
    definition, found = probe.definition, {}
    written = (*definition.mutates, *definition.clobbers, *probe.differentiated)
    for name in pools.candidates(probe.inputs, definition.free):
        is_written = any(name in each.dims and each.name in written for each in probe.inputs)
        own = {**sizes, name: pools.codes_for(name, probe.inputs, sizes, is_written=True)}
        with contextlib.suppress(InputError):
            plain = outputs_of(probe, own)[0]
            # The axes that have names keep them, and the others have their lengths for this pool.
            plain = tuple(_with_lengths(each, other.dims) for each, other in zip(outputs, plain, strict=True))
            expansions = Expansions(probe, own, plain, [name])
            for one_place in dict.fromkeys((is_written, True)):  # A reference may also return a pool that is new.
                if named := expansions.looked_up(name, lengths[name], is_written=one_place):
                    pairs = zip(named, outputs, strict=True)
                    outputs = tuple(_with_lengths(each, other.shape(sizes)) for each, other in pairs)
                    found[name] = one_place
                    break
    return outputs, found


def _with_lengths(output: Output, shape: Sequence[str | int]) -> Output:
    return replace(output, dims=tuple(d if isinstance(d, str) else n for d, n in zip(output.dims, shape, strict=True)))


def _why_only_on_host(
    probe: Probe, sizes: Mapping[str, int], ordinary: Mapping[str, Floats], unread: Mapping[str, Floats]
) -> str:
    why = ""
    for distribution, draws in distributions.special_draws(probe.inputs, sizes, probe.definition.free, unread).items():
        try:
            with reference.blamed():
                if draws and distribution == distributions.UNREAD:
                    probe.run(values.with_poison(HOST, probe.inputs, ordinary, unread))
                elif draws:
                    probe.run(probe.draw(sizes, 1, distribution))
        except InputError:  # On a GPU, an operator's own check of its values would end the process.
            why = f"the reference raises for {distribution}"
    return "the reference takes values out of a tensor with tolist" if probe.has_listed_values else why


def _at_real_sizes(probe: Probe, sizes: Mapping[str, int], outputs: Sequence[Output]) -> tuple[Output, ...]:
    """Tensors without data give the shapes at no cost, unless the reference needs values."""
    try:
        with reference.blamed():
            tensors = {
                each.name: torch.empty(each.shape(sizes), dtype=getattr(torch, each.format.array_name), device="meta")
                for each in probe.inputs
            }
            real = described(reference.run(probe.definition, tensors, ()))
    except InputError as error:
        if _BYTES_PER_VALUE * _count(probe, sizes) > free_memory_bytes():
            raise InputError(f"{error}; it was given tensors without values, since real ones do not fit") from None
        real = outputs_of(probe, sizes)[0]
    if [len(each.dims) for each in real] != [len(each.dims) for each in outputs]:
        raise InputError("the number of the reference's outputs, or of their axes, depends on the sizes; keep it fixed")
    found = tuple(_with_lengths(each, other.dims) for each, other in zip(outputs, real, strict=True))
    _require_values(found, sizes)
    return found


def _shared_per_index(probe: Probe, sizes: Mapping[str, int]) -> int:
    """How much larger the inputs without a free axis are than one index of the others."""
    free = probe.definition.free
    counts = {each: math.prod(each.shape({**sizes, **dict.fromkeys(free, 1)})) for each in probe.inputs}
    shared = sum(count for each, count in counts.items() if set(free).isdisjoint(each.dims))
    return shared // max(sum(counts.values()) - shared, 1)


def _require_values(outputs: Sequence[Output], sizes: Mapping[str, int]) -> None:
    for output in outputs:
        if not math.prod(output.shape(sizes)):
            raise InputError(f"the reference's {output.name} is empty, so there is nothing to check; raise the sizes")
