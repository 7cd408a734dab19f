"""Where a defined problem's operands lie in memory, and what their axes are called."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from kernelproof.numerics.formats import Format
from kernelproof.numerics.layout import Operand, tensor

VIEWS = ("contiguous", "padded", "stepped", "transposed", "offset")


def place(
    name: str, fmt: Format, dims: Sequence[str | int], sizes: Mapping[str, int], view: str = VIEWS[0], number: int = 0
) -> Operand:
    """Inputs differ in their strides by their `number`, so that one's used for another shows."""
    names = _axis_names(dims, sizes)
    lengths = {axis: sizes[dim] if isinstance(dim, str) else dim for axis, dim in zip(names, dims, strict=True)}
    operand = tensor(
        name,
        fmt,
        lengths,
        [*names[:-2], *names[-2:][::-1]] if view == "transposed" else (),
        pad=16 * (1 + number) * (view == "padded" and len(dims) > 1),
        offset=int(view == "offset"),
    )
    if view != "stepped" or operand.axes is None:
        return operand
    step, (batch, row, col) = 2 + number % 2, operand.strides
    axes = replace(operand.axes, strides=tuple(step * stride for stride in operand.axes.strides))
    return replace(operand, strides=(step * batch, step * row, step * col), axes=axes)


def _axis_names(dims: Sequence[str | int], sizes: Mapping[str, int]) -> list[str]:
    """In the singular, as a diagnosis needs them."""
    names: list[str] = []
    for axis, dim in enumerate(dims):
        fitting = [dim] if isinstance(dim, str) else [name for name, size in sizes.items() if size == dim]
        name = fitting[0] if len(fitting) == 1 else ("row", "column")[axis] if len(dims) == 2 else f"dim{axis}"
        name = name.removesuffix("s") if len(name) > 3 else name
        names.append(f"{name}{axis}" if name in names else name)
    return names
