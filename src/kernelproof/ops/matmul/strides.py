"""The keys that say how one matrix lies in memory, such as `lda` and `view_a`, and the strides that they give."""

from typing import NamedTuple

from kernelproof.errors import InputError
from kernelproof.numerics.tensor_spec import Triple
from kernelproof.ops.key_values import Views, accepts, listed, parse_choice, parse_count
from kernelproof.ops.schema import Values

_AXES = ("batch", "rows", "cols")
VIEWS = (
    "step",
    "batch_middle",
    "batch_inner",
    *(f"{verb}_{axis}" for verb in ("broadcast", "flip") for axis in _AXES),
)


class MemoryKeys(NamedTuple):
    """The names of one matrix's keys."""

    ld: str
    stride: str
    offset: str
    view: str


MEMORY_KEYS = {x: MemoryKeys(f"ld{x}", f"stride_{x}", f"offset_{x}", f"view_{x}") for x in "abcd"}


class Steps(NamedTuple):
    """Distances in memory, before broadcasts and flips. A line is a row, or a column if the matrix is column-major."""

    batch: int
    line: int  # The leading dimension.
    element: int
    shortest_line: int  # The least that the leading dimension can be.


class Padding(int):
    """A leading dimension or a batch stride written as `+N`: that much more than the default."""

    def __str__(self) -> str:
        return f"+{int(self)}"


@accepts("a count, or `+N` for N more than the default")
def parse_ld(text: str) -> int:
    return Padding(parse_count(text[1:])) if text.startswith("+") else parse_count(text)


@accepts(f"any of {listed(VIEWS)}, joined by `+`")
def parse_views(text: str) -> Views:
    words = {parse_choice(word.strip().replace("-", "_"), ("plain", *VIEWS)) for word in text.split("+")}
    return Views(view for view in VIEWS if view in words)


@accepts("two to four letters, as in `nt`")
def parse_layout(text: str) -> str:
    """Read a letter each for A, B, C and D. Two letters leave C and D row-major, and a third is for both."""
    if not (2 <= len(text) <= 4 and set(text) <= set("nt")):
        raise InputError("expected n (row-major) or t (column-major) for A, B and, optionally, the output, as in nt")
    return shortest_layout(full_layout(text))


def full_layout(layout: str) -> str:
    return layout + {2: "nn", 3: layout[-1], 4: ""}[len(layout)]


def shortest_layout(letters: str) -> str:
    if letters[2] != letters[3]:
        return letters
    return letters[:3] if letters[3] == "t" else letters[:2]


def steps_of(values: Values, letter: str, shape: Triple, column_major: bool) -> Steps:
    """A key that is None takes the least value that the others allow."""
    keys = MEMORY_KEYS[letter]
    views = values[keys.view]
    batches, rows, columns = shape[0] or 1, shape[1] or 1, shape[2] or 1  # BLAS counts an empty axis as one.
    if views:
        stored = zip(_AXES, (batches, rows, columns), strict=True)
        batches, rows, columns = (1 if f"broadcast_{axis}" in views else length for axis, length in stored)
    lines, line_length = (columns, rows) if column_major else (rows, columns)
    gap = 2 if "step" in views else 1
    element = gap * batches if "batch_inner" in views else gap
    shortest = line_length * element
    line = values[keys.ld]
    if line is None:
        line = shortest * batches if "batch_middle" in views else shortest
    batch = values[keys.stride]
    if batch is None:
        batch = gap if "batch_inner" in views else shortest if "batch_middle" in views else lines * line
    return Steps(batch, line, element, shortest)


def strides_of(values: Values, letter: str, shape: Triple, column_major: bool) -> Triple:
    batch, line, element, _ = steps_of(values, letter, shape, column_major)
    strides = [batch, element, line] if column_major else [batch, line, element]
    for view in values[MEMORY_KEYS[letter].view]:
        verb, _, axis = view.partition("_")
        if verb in ("broadcast", "flip"):
            strides[_AXES.index(axis)] *= 0 if verb == "broadcast" else -1
    return strides[0], strides[1], strides[2]


def normalise(values: Values, letter: str, shape: Triple, column_major: bool) -> None:
    """Check one matrix's keys, and drop what says nothing, so that one layout has one id."""
    keys = MEMORY_KEYS[letter]
    views, ld, stride = values[keys.view], values[keys.ld], values[keys.stride]
    if not views and ld is None and stride is None:
        return
    if "batch_middle" in views and "batch_inner" in views:
        raise InputError(f"{keys.view}={views}: batch_middle contradicts batch_inner; keep one of the two")
    views = {*views, "broadcast_batch"} if stride == 0 and not isinstance(stride, Padding) else views
    values[keys.view] = Views(view for view in VIEWS if view in views and (shape[0] > 1 or "batch" not in view))
    values[keys.ld] = values[keys.stride] = None

    default = steps_of(values, letter, shape, column_major)
    if isinstance(ld, Padding):
        ld = default.line + ld
    if ld is not None and ld < default.shortest_line:
        line = "column" if column_major else "row"
        raise InputError(
            f"{keys.ld}={ld} is shorter than a {line} of {letter.upper()}; give {default.shortest_line} or more"
        )
    if ld != default.line:
        values[keys.ld] = ld
    least_stride = steps_of(values, letter, shape, column_major).batch
    if isinstance(stride, Padding):
        stride = least_stride + stride
    if shape[0] > 1 and "broadcast_batch" not in views and stride != least_stride:
        values[keys.stride] = stride
