"""Put into words, and into a small map, where the wrong values are."""

import math

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Format
from kernelproof.numerics.layout import Axes
from kernelproof.results.outcome import Picture
from kernelproof.verify.survey import Survey

_TILES = (8, 16, 32, 64, 128, 256)
_MOST_RUNS = 4  # Listed for one axis.
_SCANNED = 1 << 22  # Of an axis, from its first wrong entry, when looking for a pattern.
_AXES = (("batch", "batches"), ("row", "rows"), ("column", "columns"))


def describe(found: Survey, *, batched: bool) -> list[tuple[str, str]]:
    """The labelled lines of a diagnosis that say where, and how badly."""
    if found.output.axes:
        where = ", ".join(_unfolded(found, found.output.axes)) or "its one value"
    else:
        axes = [_axis(touched, *names) for touched, names in zip(found.touched, _AXES, strict=True)]
        where = ": ".join(filter(None, (", ".join(axes if batched else axes[1:]), _tile_edge(found))))
    lines = [("where", where), ("worst", _worst(found, batched))]
    if (
        found.grid.size > 1
        and (not found.output.axes or len(found.output.axes.shape) == 2)
        and found.count < found.output.size
    ):
        lines.append(("map", _map(found)))
    return lines


def _unfolded(found: Survey, axes: Axes) -> list[str]:
    texts = {}
    for fold, touched in zip(axes.folds, found.touched, strict=True):
        box = touched.reshape([axes.shape[axis] for axis in fold])
        for number, axis in enumerate(fold):
            name, along = axes.names[axis], np.asarray(box.any(axis=tuple(set(range(len(fold))) - {number})))
            texts[axis] = (
                f"every {name}"
                if along.all()
                else _axis(
                    along,
                    name,
                    f"{name} indexes"
                    if len(name) == 1 or name[-1].isdigit()
                    else f"{name}{'e' * name.endswith('ch')}s",
                )
            )
    if len(texts) > 2 and all(touched.all() for touched in found.touched):
        return ["at every index of every axis"]
    return [texts[axis] for axis in sorted(texts)]


def _axis(touched: NDArray[np.bool_], one: str, many: str) -> str:
    count, first = int(np.count_nonzero(touched)), int(touched.argmax())
    if count == 1:
        return f"{one} {first}"
    if count == len(touched):
        return f"all {count} {many}"
    last = len(touched) - 1 - int(touched[::-1].argmax())
    if count == last - first + 1:
        return f"{many} {first}-{last}"
    indexes = first + np.flatnonzero(touched[first : first + _SCANNED])
    gaps = np.diff(indexes)
    if count > 3 and len(gaps) > 2 and (gaps == gaps[0]).all():
        return f"{many} {first}, {indexes[1]}, ... {last} (every {gaps[0]})"
    breaks = np.flatnonzero(gaps > 1)
    if len(breaks) >= _MOST_RUNS or len(indexes) < count:
        return f"{count} {many} from {first} to {last}"
    runs = zip(indexes[np.r_[0, breaks + 1]], indexes[np.r_[breaks, -1]], strict=True)
    return f"{many} " + " and ".join(str(start) if start == end else f"{start}-{end}" for start, end in runs)


def _tile_edge(found: Survey) -> str | None:
    """Whether the wrong values lie in the last, partial tiles, and start where those start."""
    _, rows, cols = found.sample.positions.T
    _, m, n = found.output.shape
    for tile in _TILES if found.count > 1 else ():
        row_edge, col_edge = (length - length % tile if length > tile else length for length in (m, n))
        in_rows, in_cols = rows >= row_edge, cols >= col_edge
        if (in_rows | in_cols).all():
            spanned = [
                name
                for name, edge, alone, touched in (
                    ("rows", row_edge, in_rows & ~in_cols, found.touched[1]),
                    ("columns", col_edge, in_cols & ~in_rows, found.touched[2]),
                )
                if edge < len(touched) and touched[edge] and alone.any()
            ]
            if spanned:
                return f"the last, partial tile of {tile} {' and '.join(spanned)}"
    return None


def _worst(found: Survey, batched: bool) -> str:
    worst, fmt = found.worst, found.output.format
    axes, position = found.output.axes, worst.positions[0]
    index = ", ".join(map(str, axes.unfold(position) if axes else position[not batched :]))
    got, low, high = (_number(float(values[0]), fmt) for values in (worst.got, worst.low, worst.high))
    allowed = (
        f"exactly {low}" if low == high else "NaN or Inf" if (low, high) == ("Inf", "-Inf") else f"{low} to {high}"
    )
    among = f" (the worst of {found.examined:,} sampled)" if found.examined < found.count else ""
    return f"{found.output.name}[{index}] = {got}, allowed: {allowed}{among}"


def _number(value: float, fmt: Format) -> str:
    """With enough digits to tell neighbours apart."""
    if math.isnan(value):
        return "NaN"
    if value.is_integer() and abs(value) < 1e10:
        return str(int(value))
    return f"{value:.{math.ceil(fmt.precision * math.log10(2)) + 1}g}".replace("inf", "Inf")


def picture(found: Survey) -> Picture:
    rows = ["".join("." if not share else "#" if share >= 0.5 else "x" for share in row) for row in found.grid]
    if (axes := found.output.axes) is None:
        return Picture(rows, f"{found.output.shape[1]} rows", f"{found.output.shape[2]} columns")
    down, across = (" × ".join(f"{axes.shape[axis]} {axes.names[axis]}" for axis in fold) for fold in axes.folds[1:])
    return Picture(rows, down, across)


def _map(found: Survey) -> str:
    lines = picture(found).rows
    _, m, n = found.output.shape
    legend = [f"{m} × {n}", "# mostly wrong, x some wrong"]
    if len(lines) == 1:
        legend = ["; ".join(legend)]
    return "\n".join(f"{line}  {note}".rstrip() for line, note in zip(lines, legend + [""] * len(lines), strict=False))
