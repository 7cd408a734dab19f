"""Outputs whose values go with the indexes of an unsorted top-k, as a router's weights go with its experts."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class Pairing:
    """The order of the pairs is free, so both the reference's and the kernel's values are compared by rising index."""

    indexes: str  # The output that holds them. It keeps its order, since its picks are judged by their ranks.
    axis: int
    followers: tuple[str, ...]

    def sorted_followers(self, outputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        order = outputs[self.indexes].argsort(dim=self.axis, stable=True)
        return {name: outputs[name].gather(self.axis, order) for name in self.followers}

    def fits(self, outputs: Mapping[str, object]) -> bool:
        """Whether a kernel's results can be sorted. If they cannot, the usual check of their shapes says why."""
        given = [outputs[name] for name in (self.indexes, *self.followers)]
        tensors = [each for each in given if isinstance(each, Tensor) and each.ndim > self.axis]
        if len(tensors) < len(given) or any(each.itemsize == 1 for each in tensors[1:]):  # torch cannot gather FP8.
            return False
        return len({(each.shape, each.device) for each in tensors}) == 1

    def source(self, outputs: str) -> list[str]:
        """Lines of Python that sort the followers in the dict which is called `outputs`."""
        order = f"{outputs}[{self.indexes!r}].argsort(dim={self.axis}, stable=True)"
        return [f"{outputs}[{name!r}] = {outputs}[{name!r}].gather({self.axis}, {order})" for name in self.followers]

    def __str__(self) -> str:
        followers = " and ".join(self.followers)
        return f"the order of {self.indexes} is free, so the check sorts {followers} by {self.indexes} to compare it"
