"""Find the outputs that go with the indexes of an unsorted top-k, by giving its picks another order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from kernelproof.ops.defined.probing.independence import Output
from kernelproof.ops.defined.spec.pairing import Pairing

_NEARER = 8  # Times, that sorting must bring the two results. A sum over the picks may differ in its rounding.


class _RolledPicks(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Moves each pick of an unsorted top-k to the next place."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = operator(*arguments, **(keywords or {}))
        if operator is not torch.ops.aten.topk.default:
            return result
        given = dict(zip(("self", "k", "dim", "largest", "sorted"), arguments, strict=False)) | (keywords or {})
        return result if given.get("sorted", True) else tuple(each.roll(1, given.get("dim", -1)) for each in result)


def pairing_of(outputs: Sequence[Output], run: Callable[[], Mapping[str, Tensor]]) -> Pairing | None:
    """`run` gives the reference's outputs, each time for the same inputs."""
    plain = run()
    with _RolledPicks():  # type: ignore[no-untyped-call]
        rolled = run()
    moved = [each for each in outputs if not each.is_ranked and _distance(plain[each.name], rolled[each.name])]
    for indexes in outputs:
        if not indexes.is_ranked or indexes.distinct_axis is None:
            continue
        followers = []
        for name in (each.name for each in moved):
            if plain[name].shape != plain[indexes.name].shape or plain[name].itemsize == 1:
                continue
            alone = Pairing(indexes.name, indexes.distinct_axis, (name,))
            one, other = (alone.sorted_followers(each)[name] for each in (plain, rolled))
            if _NEARER * _distance(one, other) < _distance(plain[name], rolled[name]):
                followers.append(name)
        if followers:
            return Pairing(indexes.name, indexes.distinct_axis, tuple(followers))
    return None


def _distance(one: Tensor, other: Tensor) -> float:
    return float((one.detach().double() - other.detach().double()).nan_to_num(0, 0, 0).abs().sum())
