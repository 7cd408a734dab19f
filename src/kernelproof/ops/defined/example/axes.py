"""Find which axes of an example's tensors must have one length, by trying the reference on small pieces of them."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from kernelproof.errors import InputError
from kernelproof.ops.defined.probing.contents import Contents, watching
from kernelproof.ops.defined.probing.probe import caps_below, smaller_sizes
from kernelproof.ops.defined.spec import reference
from kernelproof.ops.defined.spec.calls import listed
from kernelproof.ops.defined.spec.missing_operators import with_missing_operators
from kernelproof.ops.defined.spec.own_operators import CalledFunctions

Axis = tuple[str, int]  # An input's name, and the number of one of its axes.
_INDEXES, _CHEAP = (torch.int32, torch.int64), 1 << 12
_DEAR, _FEW = 1 << 19, 4  # Values of a piece or of the results, and the length that such pieces are cut to.
_ADVICE = "The reference is called with torch tensors, and must also work on the CPU, where `define` tries it"
_MOST_TRIALS = 80  # In search of the groups among the axes of one length.


class Pieces:
    """The least corner of each example that the reference takes, on the CPU.

    Attributes:
        tensors: Those corners.
        results: What the reference gives for them.
        functions: The names of the torch functions that it calls.
        written: The inputs that the reference writes to.
    """

    def __init__(
        self, function: Callable[..., Any], examples: Mapping[str, Tensor], redrawn: Mapping[str, int]
    ) -> None:
        """The integers in `redrawn` have a range of their own, and the value there stands for them."""
        self._function, self._examples, self._redrawn = function, examples, redrawn
        lengths = {str(length): length for each in examples.values() for length in each.shape}

        def cost(capped: Mapping[str, int]) -> float:
            return sum(math.prod(capped[str(length)] for length in each.shape) for each in examples.values())

        # Cutting may leave an index out of range, which a few of torch's operators do not check.
        has_indexes = any(each.dtype in _INDEXES and redrawn.get(name) != 0 for name, each in examples.items())
        self._may_cut = not has_indexes or cost(lengths) > _CHEAP
        found, self._alone = self._first_accepted(
            map(self._cut, smaller_sizes(lengths, lengths if self._may_cut else (), cost))
        )
        self.tensors: dict[str, Tensor] = found or self._cut(lengths)
        given = {name: each.clone() for name, each in self.tensors.items()}
        with reference.blamed(", given the example,", advice=_ADVICE):
            self.results = self._run(given, called := CalledFunctions())
        self._result_count = sum(each.numel() for each in self.results)  # For the pieces as they are now.
        self.functions = frozenset(called.names)
        self.written = [name for name, each in given.items() if each._version or _differs(each, self.tensors[name])]
        axes = [(name, number) for name, each in examples.items() for number in range(each.ndim)]
        self._alone += [axis for axis in axes if self._shorten([axis], most_trials=1)]  # It makes other trials cheap.

    def groups(self, axes: Sequence[Axis]) -> list[list[Axis]]:
        """Split axes of one length into the least groups that can grow alone. Those that cannot are left out."""
        groups = [[axis] for axis in axes if axis in self._alone]
        rest, count, trials = [axis for axis in axes if axis not in self._alone], 1, _MOST_TRIALS
        if not rest:
            return groups
        name, number = rest[0]
        is_cut = self.tensors[name].shape[number] < self._examples[name].shape[number]
        if not (is_cut or self._can_grow(rest)):
            return groups
        while 2 * count <= len(rest) and trials > 0:
            for part in itertools.islice(itertools.combinations(rest, count), trials):
                trials -= 1
                if self._can_grow(part):
                    groups.append(list(part))
                    rest = [axis for axis in rest if axis not in part]
                    break
            else:
                count += 1
        groups = self._with_followers(rest, groups)
        for group in groups:
            self._shorten(group)
        return groups

    def lighten(self, groups: Sequence[Sequence[Axis]]) -> None:
        """If the reference needs some axes so long that its results are large, cut the others further than usual."""
        if self._may_cut and self._result_count > _DEAR:
            for group in groups:
                self._cut_to(group, _FEW)

    def unread(self, names: Sequence[str]) -> list[str]:
        """Return the names in `names` of the inputs whose initial values the reference never reads."""
        given = {name: each.clone() for name, each in self.tensors.items()}
        watched = {name: Contents(given[name]) for name in names}
        with reference.blamed(", given the example,", advice=_ADVICE):
            self._run(given, watching(watched.values()))
        return [name for name, each in watched.items() if not each.is_read]

    def _with_followers(self, rest: list[Axis], groups: list[list[Axis]]) -> list[list[Axis]]:
        """Add the remaining axes as a group, joined with the groups that must be at least as long.

        A loop over the steps of one input takes a longer second input too, but a kernel expects one length for both.
        """
        if not groups or self._can_grow(rest) or not self._can_grow([*rest, *itertools.chain(*groups)]):
            return [*groups, rest]
        followers, others = list(groups), list[list[Axis]]()
        for group in groups:
            fewer = [each for each in followers if each is not group]
            if self._can_grow([*rest, *itertools.chain(*fewer)]):
                followers, others = fewer, [*others, group]
        names = list(self._examples)
        return [*others, sorted([*rest, *itertools.chain(*followers)], key=lambda axis: (names.index(axis[0]), axis))]

    def _first_accepted(self, pieces: Iterable[dict[str, Tensor]]) -> tuple[dict[str, Tensor], list[Axis]]:
        """The first pieces that the reference takes, and the axis that has been cut alone in them, if one has.

        A batch may only happen to be as long as an axis that must stay, so large pieces are first tried with it cut.
        """
        for tensors in pieces:
            name, first = next(iter(tensors.items()))
            for cap in caps_below(len(first))[:1] if first.numel() > _DEAR else ():
                if self._accepts(lighter := {**tensors, name: first[:cap]}):
                    return lighter, [(name, 0)]
            if self._accepts(tensors):
                return tensors, []
        return {}, []

    def _shorten(self, group: Sequence[Axis], *, most_trials: int | None = None) -> bool:
        """A length that the reference needs may have kept others long, which only happened to equal it."""
        name, number = group[0]
        caps = caps_below(self.tensors[name].shape[number])[: most_trials if self._may_cut else 0]
        return any(self._cut_to(group, cap) for cap in caps)

    def _cut_to(self, group: Sequence[Axis], cap: int) -> bool:
        tensors = dict(self.tensors)
        for name, number in group:
            tensors[name] = tensors[name].narrow(number, 0, min(cap, tensors[name].shape[number])).contiguous()
        if (results := self._results_for(tensors)) is not None:
            self.tensors, self._result_count = tensors, sum(each.numel() for each in results)
        return results is not None

    def _cut(self, capped: Mapping[str, int]) -> dict[str, Tensor]:
        pieces = {}
        for name, example in self._examples.items():
            piece = example[tuple(slice(capped[str(length)]) for length in example.shape)]
            piece = piece.to("cpu", memory_format=torch.contiguous_format, copy=True)
            pieces[name] = piece.fill_(self._redrawn[name]) if name in self._redrawn else piece
        return pieces

    def _can_grow(self, axes: Sequence[Axis]) -> bool:
        tensors = dict(self.tensors)
        for name, number in axes:
            tensors[name] = torch.cat([tensors[name]] * 2, number)
        return self._accepts(tensors)

    def _accepts(self, tensors: Mapping[str, Tensor]) -> bool:
        return self._results_for(tensors) is not None

    def _results_for(self, tensors: Mapping[str, Tensor]) -> list[Tensor] | None:
        given = {name: each.clone() for name, each in tensors.items()}
        try:
            with reference.blamed():
                results = self._run(given)
        except InputError:
            return None
        # torch resizes an `out` that does not fit, where any other argument would be refused.
        is_resized = any(given[name].numel() != each.numel() for name, each in tensors.items())
        return results if not is_resized and all(each.numel() for each in results) else None

    def _run(
        self, tensors: Mapping[str, Tensor], watcher: AbstractContextManager[object] | None = None
    ) -> list[Tensor]:
        widening = with_missing_operators(tensors.values())
        with torch.no_grad(), torch.device("cpu"), widening, watcher or contextlib.nullcontext():
            return [each for each in listed(self._function(*tensors.values())) if isinstance(each, Tensor)]


def _differs(one: Tensor, other: Tensor) -> bool:
    """Some operators, such as a batch norm, write to a tensor without counting its version up."""
    return one.shape != other.shape or not torch.equal(*(each.reshape(-1).view(torch.uint8) for each in (one, other)))
