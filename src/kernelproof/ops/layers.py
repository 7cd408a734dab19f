"""What attention, convolutions and norms have in common: wide types, gradients, and inputs that are padded."""

import abc
import functools
import math
from collections.abc import Iterable, Mapping, Sequence

from kernelproof.errors import InputError
from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.formats import Format
from kernelproof.numerics.tensor_spec import TensorSpec, tensor
from kernelproof.ops.base import Problem
from kernelproof.ops.key_values import MOST_ELEMENTS, Gradients
from kernelproof.ops.schema import Derived

ACCUMULATOR = Derived(lambda values: default_accumulator(values["dtype"]))


class Layer(Problem):
    """A problem with the keys `dtype`, `backward`, `pad` and `offset`."""

    dtype: Format
    backward: Gradients
    pad: int
    offset: int

    @property
    @abc.abstractmethod
    def differentiable(self) -> tuple[str, ...]:
        """The inputs that have a gradient."""

    @abc.abstractmethod
    def check_keys(self) -> None:
        """Raise InputError for values of the operation's own keys that contradict each other."""

    @functools.cached_property
    def differentiated(self) -> tuple[str, ...]:
        return self.backward.among(self.differentiable)

    def validate(self) -> None:
        self.check_keys()
        if self.differentiated == self.differentiable:  # One problem has one id.
            self.values["backward"] = Gradients(["1"])
        refuse_oversized(self.operands.values())

    def tensor_spec(
        self,
        name: str,
        sizes: Mapping[str, int],
        order: Sequence[str] = (),
        *,
        is_input: bool,
        broadcast: Sequence[str] = (),
    ) -> TensorSpec:
        """A tensor of the problem's type. `pad` and `offset` apply to inputs alone."""
        if not is_input:
            return tensor(name, self.dtype, sizes, order)
        return tensor(name, self.dtype, sizes, order, pad=self.pad, offset=self.offset, broadcast=broadcast)


def refuse_oversized(specs: Iterable[TensorSpec]) -> None:
    for spec in specs:
        if math.prod(filter(None, spec.shape)) > MOST_ELEMENTS:
            raise InputError(f"the sizes of {spec.name} multiply to over 2^48; make them smaller")


def keys_advice(op: str) -> str:
    return f"docs/problems.md lists the keys of {op}"
