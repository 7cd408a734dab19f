"""Where a defined problem's operands lie in memory, and what their axes are called."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from kernelproof.numerics.formats import Format
from kernelproof.numerics.tensor_spec import TensorSpec, tensor

VIEWS = ("contiguous", "padded", "stepped", "transposed", "offset", "channels_last", "broadcast", "broadcast_others")
AS_IN_EXAMPLE = "example"  # One more view, in which each input has the layout of its example.
_ALIGNMENT_BYTES = 16  # Of the widest vector load.
_NUMBERED_AXIS = re.compile(r"dim\d+$")  # A size from an example, which is named for an axis of some other tensor.


@dataclass(frozen=True, slots=True)
class Layout:
    """The strides of an example, in a form that serves other sizes too. Distances count elements."""

    order: tuple[int, ...]  # The axes, outermost first.
    broadcast: tuple[int, ...]
    step: int  # Between neighbours.
    row_axes: int  # How many of the innermost axes lie between two gaps; 0 if there are no gaps.
    gap: int
    offset: int

    @classmethod
    def of(cls, shape: Sequence[int], strides: Sequence[int], offset: int, itemsize: int) -> "Layout | None":
        """The result is None for a contiguous and aligned tensor. Of several gaps, it keeps the innermost."""
        broadcast = tuple(axis for axis, length in enumerate(shape) if length > 1 and not strides[axis])
        stored = [axis for axis, length in enumerate(shape) if length > 1 and strides[axis]]
        stored.sort(key=lambda axis: -strides[axis])
        step = strides[stored[-1]] if stored else 1
        row_axes, gap, extent = 0, 0, step
        for count, axis in enumerate(reversed(stored)):
            if strides[axis] != extent:
                if strides[axis] > extent - step:  # Elements that overlap, as after `unfold`, get places of their own.
                    row_axes, gap = count, strides[axis] - extent
                break
            extent *= shape[axis]
        offset %= _ALIGNMENT_BYTES // itemsize
        if stored == sorted(stored) and step == 1 and not (broadcast or row_axes or offset):
            return None
        order = (*(axis for axis in range(len(shape)) if axis not in stored), *stored)
        return cls(order, broadcast, step, row_axes, gap, offset)


def place(
    name: str,
    fmt: Format,
    dims: Sequence[str | int],
    sizes: Mapping[str, int],
    view: str | Layout = VIEWS[0],
    number: int = 0,
    broadcast_axes: Collection[int] = (),
) -> TensorSpec:
    """Lay out an operand. Inputs differ in their strides by their `number`, so that one's used for another shows."""
    names = _axis_names(dims, sizes)
    lengths = {axis: sizes[dim] if isinstance(dim, str) else dim for axis, dim in zip(names, dims, strict=True)}
    broadcast = [names[axis] for axis in broadcast_axes]
    match view:
        case Layout(order=order, step=step, offset=offset):
            axes = [names[axis] for axis in order]
            dense = tensor(name, fmt, lengths, axes, step=step, offset=offset, broadcast=broadcast)
            return _with_gaps(dense, view) if view.row_axes else dense
        case "padded" if len(dims) > 1:
            return tensor(name, fmt, lengths, pad=16 * (1 + number))
        case "stepped":
            return tensor(name, fmt, lengths, step=2 + number % 2)
        case "transposed":
            return tensor(name, fmt, lengths, [*names[:-2], *reversed(names[-2:])])
        case "offset":
            return tensor(name, fmt, lengths, offset=1)
        case "channels_last" if len(dims) > 3:  # With three axes, that is `transposed`.
            return tensor(name, fmt, lengths, [names[0], *names[2:], names[1]])
    return tensor(name, fmt, lengths, broadcast=broadcast)


def _with_gaps(dense: TensorSpec, layout: Layout) -> TensorSpec:
    """Gaps must come between rows, so the axes inside them make the columns."""
    outer, inner = (
        tuple(axis for axis in part if dense.shape[axis] > 1 and dense.strides[axis])
        for part in (layout.order[: -layout.row_axes], layout.order[-layout.row_axes :])
    )
    rows, columns = (math.prod(dense.shape[axis] for axis in fold) for fold in (outer, inner))
    width = layout.step * columns
    row_stride = width + layout.gap
    strides = [stride // width * row_stride if axis in outer else stride for axis, stride in enumerate(dense.strides)]
    return replace(
        dense,
        strides=tuple(strides),
        folds=((), outer, inner),
        folded_shape=(1, rows, columns),
        folded_strides=(rows * row_stride, row_stride, layout.step),
    )


def _axis_names(dims: Sequence[str | int], sizes: Mapping[str, int]) -> list[str]:
    """A name for each axis, in the singular, as a diagnosis needs them."""
    names: list[str] = []
    for axis, dim in enumerate(dims):
        fitting = [dim] if isinstance(dim, str) else [name for name, size in sizes.items() if size == dim]
        is_telling = len(fitting) == 1 and not _NUMBERED_AXIS.search(fitting[0])
        name = fitting[0] if is_telling else ("row", "column")[axis] if len(dims) == 2 else f"dim{axis}"
        name = name.removesuffix("s") if len(name) > 3 else name
        names.append(f"{name}{axis}" if name in names else name)
    return names
