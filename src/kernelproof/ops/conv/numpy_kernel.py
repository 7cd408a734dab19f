"""A correct convolution in NumPy. It works on strided slices, and shares nothing with the reference."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.extreme import wide_dtype

Array = NDArray[Any]


def kernel(problem: Conv) -> Callable[..., object]:
    working, spans, groups = wide_dtype(problem, problem.arithmetic.acc), problem.spans, problem.groups
    margins = [(0, 0)] * 3 + [(span.padding, span.padding + span.stride + span.dilation) for span in spans]
    inside: Any = (..., *(slice(span.padding, span.padding + span.wide) for span in spans))
    windows: dict[Any, Any] = {
        (..., *tap): (
            ...,
            *(
                slice(t * s.dilation, t * s.dilation + s.narrow * s.stride, s.stride)
                for t, s in zip(tap, spans, strict=True)
            ),
        )
        for tap in np.ndindex(problem.per_axis("filter"))
    }

    def split(image: Array) -> Array:
        return image.astype(working).reshape(len(image), groups, image.shape[1] // groups, *image.shape[2:])

    def flat(image: Array) -> Array:
        return image.reshape(*image.shape[:3], int(np.prod(image.shape[3:])))

    def to_narrow(wide: Array, w: Array) -> Array:
        padded = np.pad(wide, margins)
        total: Any = sum(w[tap] @ flat(padded[window]) for tap, window in windows.items())
        return np.reshape(total, (len(wide), *w.shape[:2], *(span.narrow for span in spans)))

    def to_wide(narrow: Array, w: Array) -> Array:
        padded = np.pad(np.zeros((len(narrow), groups, w.shape[2], *(span.wide for span in spans)), working), margins)
        for tap, window in windows.items():
            padded[window] += (w[tap].swapaxes(1, 2) @ flat(narrow)).reshape(padded[window].shape)
        return np.asarray(padded[inside])

    def to_filter(wide: Array, narrow: Array, like: Array) -> Array:
        padded, result = np.pad(wide, margins), np.empty_like(like)
        for tap, window in windows.items():
            result[tap] = (flat(narrow) @ flat(padded[window]).swapaxes(2, 3)).sum(0)
        return result

    @np.errstate(all="ignore")
    def conv(x: Array, w: Array, bias: Array | None = None, grad: Array | None = None, **settings: object) -> object:
        filters = w.astype(working).reshape(groups, len(w) // groups, *w.shape[1:])
        onward, back = (to_wide, to_narrow) if problem.transposed else (to_narrow, to_wide)
        if grad is None:
            out = onward(split(x), filters).reshape(len(x), problem.k, *problem.output_size)
            return (out if bias is None else out + bias.astype(working).reshape(-1, *[1] * len(spans))).astype(x.dtype)
        g = split(grad)
        gradients: dict[str, Callable[[], Array]] = {
            "x": lambda: back(g, filters).reshape(x.shape),
            "w": lambda: to_filter(*((g, split(x)) if problem.transposed else (split(x), g)), filters).reshape(w.shape),
            "bias": lambda: flat(g).sum((0, 3)).ravel(),
        }
        return tuple(gradients[name]().astype(x.dtype) for name in problem.differentiated)

    return conv
