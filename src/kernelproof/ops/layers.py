"""What attention, convolutions and norms have in common: wide types, gradients, and inputs that are padded."""

import abc
import functools
from collections.abc import Mapping, Sequence

from kernelproof.numerics.dot_products import default_accumulator
from kernelproof.numerics.formats import Format
from kernelproof.ops.key_values import Gradients
from kernelproof.ops.placement import Form, Placed
from kernelproof.ops.schema import KEYS_PAGE, Derived

ACCUMULATOR = Derived(lambda values: default_accumulator(values["dtype"]), "`f32`; `f64` for f64")


class Layer(Placed):
    """A problem with the keys `dtype`, `backward`, `pad` and `offset`."""

    dtype: Format
    backward: Gradients
    pad: int
    offset: int

    @property
    @abc.abstractmethod
    def differentiable(self) -> tuple[str, ...]:
        """The inputs that have a gradient."""

    @functools.cached_property
    def differentiated(self) -> tuple[str, ...]:
        return self.backward.among(self.differentiable)

    def validate(self) -> None:
        super().validate()
        if self.differentiated == self.differentiable:  # One problem has one id.
            self.values["backward"] = Gradients(["1"])

    def output_names(self) -> Sequence[str]:
        return [f"d{name}" for name in self.differentiated] or ["out"]


def image_form(fmt: Format, channels: Mapping[str, int], size: Sequence[int], layout_key: str) -> Form:
    """A batch of images, or a filter. `channels` has its first two axes."""
    sizes = {**channels, **dict(zip("dhw"[-len(size) :], size, strict=True))}
    return Form(fmt, sizes, layout_key, _image_orders(*sizes))


@functools.cache
def _image_orders(first: str, channel: str, *spatial: str) -> dict[str, Sequence[str]]:
    return {"nchw": (first, channel, *spatial), "nhwc": (first, *spatial, channel)}


def keys_advice(op: str) -> str:
    return f"{KEYS_PAGE} lists the keys of {op}"
