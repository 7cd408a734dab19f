"""Put into words, and into a small map, where the wrong values are."""

import math

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.formats import Format
from kernelproof.results.outcome import Picture
from kernelproof.verify.mismatches import Mismatches

_TILES = (8, 16, 32, 64, 128, 256)
_MOST_RUNS = 4  # Listed for one axis.
_SCANNED = 1 << 22  # Of an axis, from its first wrong entry, when looking for a pattern.


def describe(found: Mismatches) -> list[tuple[str, str]]:
    """The labelled lines of a diagnosis that say where, and how badly."""
    spec = found.output
    if spec.is_matrix:
        touched = found.touched[-len(spec.axes) :]
        where = ", ".join(_axis(along, name) for along, name in zip(touched, spec.axes, strict=True))
        where = ": ".join(filter(None, (where, _tile_edge(found))))
    else:
        where = ", ".join(_unfolded(found)) or "its one value"
    lines = [("where", where), ("worst", _worst(found))]
    if found.grid.size > 1 and (spec.is_matrix or len(spec.axes) == 2) and found.count < spec.size:
        lines.append(("map", _map(found)))
    return lines


def _unfolded(found: Mismatches) -> list[str]:
    """Say which indexes of each of a tensor's own axes hold wrong values."""
    spec, texts = found.output, {}
    for fold, touched in zip(spec.folds, found.touched, strict=True):
        box = touched.reshape([spec.shape[axis] for axis in fold])
        for number, axis in enumerate(fold):
            along = np.asarray(box.any(axis=tuple(set(range(len(fold))) - {number})))
            texts[axis] = f"every {spec.axes[axis]}" if along.all() else _axis(along, spec.axes[axis])
    if len(texts) > 2 and all(touched.all() for touched in found.touched):
        return ["at every index of every axis"]
    return [texts[axis] for axis in sorted(texts)]


def _plural(axis: str) -> str:
    if len(axis) == 1 or axis[-1].isdigit() or axis.endswith("s"):
        return f"{axis} indexes"
    return f"{axis}es" if axis.endswith("ch") else f"{axis}s"


def _axis(touched: NDArray[np.bool_], one: str) -> str:
    count, first, many = int(np.count_nonzero(touched)), int(touched.argmax()), _plural(one)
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


def _tile_edge(found: Mismatches) -> str | None:
    """Whether the wrong values lie in the last, partial tiles, and start where those start."""
    _, rows, cols = found.examples.positions.T
    _, m, n = found.output.folded_shape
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


def _worst(found: Mismatches) -> str:
    worst, fmt = found.worst, found.output.format
    index = ", ".join(map(str, found.output.unfold(worst.positions[0])))
    got, low, high = (_number(float(values[0]), fmt) for values in (worst.got, worst.low, worst.high))
    among = f" (the worst of {found.examined:,} sampled)" if found.examined < found.count else ""
    return f"{found.output.name}[{index}] = {got}, allowed: {_allowed(low, high)}{among}"


def _allowed(low: str, high: str) -> str:
    """An interval in words. It may go round through NaN, which sorts above Inf and below -Inf."""
    if low == high:
        return f"exactly {low}"
    if (low, high) == ("Inf", "-Inf"):
        return "NaN or Inf"
    return f"{low} or {high}" if "NaN" in (low, high) else f"{low} to {high}"


def _number(value: float, fmt: Format) -> str:
    """Spell a value with enough digits to tell it from its neighbours."""
    if math.isnan(value):
        return "NaN"
    if value.is_integer() and abs(value) < 1e10:
        return str(int(value))
    return f"{value:.{math.ceil(fmt.precision * math.log10(2)) + 1}g}".replace("inf", "Inf")


def picture(found: Mismatches) -> Picture:
    rows = ["".join("." if not share else "#" if share >= 0.5 else "x" for share in row) for row in found.grid]
    spec = found.output
    if spec.is_matrix:
        return Picture(rows, f"{spec.folded_shape[1]} rows", f"{spec.folded_shape[2]} columns")
    down, across = (" × ".join(f"{spec.shape[axis]} {spec.axes[axis]}" for axis in fold) for fold in spec.folds[1:])
    return Picture(rows, down, across)


def _map(found: Mismatches) -> str:
    lines = picture(found).rows
    _, m, n = found.output.folded_shape
    legend = [f"{m} × {n}", "# mostly wrong, x some wrong"]
    if len(lines) == 1:
        legend = ["; ".join(legend)]
    return "\n".join(f"{line}  {note}".rstrip() for line, note in zip(lines, legend + [""] * len(lines), strict=False))
