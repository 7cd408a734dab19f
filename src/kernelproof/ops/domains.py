"""The values that a key can take, sorted into the kinds that kernels treat differently.

A search draws each key from its domain. Most keys get theirs from their parser, and a `Hint` tells what that cannot.
"""

import abc
import functools
import math
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.numerics.formats import FORMATS, parse_format
from kernelproof.ops import key_values
from kernelproof.ops.base import GRAD
from kernelproof.ops.placement import VIEW_WORDS, parse_view
from kernelproof.ops.schema import COMMON_KEYS, Key, Schema

GRID_LIMIT = 65535  # Of a GPU grid's second and third axis.
_TILES = (16, 32, 64, 128, 256)
_TINY_SHARE = 0.07
_LEAST_LONG, _MOST_LONG = 1025, 40_000

EMPTY, ONE, TINY = "empty", "one", "tiny"
WHOLE_TILES, PAST_A_TILE, SHORT_OF_A_TILE = "whole tiles", "one past a tile", "one short of a tile"
ALIGNED, RAGGED = "a multiple of 8", "ragged"
LONG_AND_ALIGNED, LONG_AND_RAGGED, BEYOND_A_GRID = "long and aligned", "long and ragged", "beyond a grid"
SHORT_KINDS = (ONE, TINY, WHOLE_TILES, PAST_A_TILE, SHORT_OF_A_TILE, ALIGNED, RAGGED)
LONG_KINDS = (LONG_AND_ALIGNED, LONG_AND_RAGGED, BEYOND_A_GRID)
_REMAINDERS = {WHOLE_TILES: 6, PAST_A_TILE: 2, SHORT_OF_A_TILE: 1, ALIGNED: 3, RAGGED: 4}  # With their weights.
# Libraries have most of their kernels for these types, and shortcuts for a scalar of zero. Other kinds weigh 1.
_USUAL_KINDS = {"bf16": 3, "f16": 3, "f32": 2, "zero": 2}


@dataclass
class Drawing:
    """What the keys of one problem share while they are drawn."""

    rng: random.Random
    fields: dict[str, str] = field(default_factory=dict)  # Those that have been drawn so far.
    is_aligned: bool = False  # A library's fastest kernels need all sizes to be multiples of 16 at once.
    scale: float = 1.0  # The usual sizes are raised to this power.
    tiny_share: float = _TINY_SHARE  # Of the usual sizes, so many are below 7 even among aligned ones.


class Domain(abc.ABC):
    """The values of one key, as an id spells them."""

    @property
    @abc.abstractmethod
    def kinds(self) -> tuple[str, ...]: ...

    @abc.abstractmethod
    def draw(self, drawing: Drawing, kind: str | None) -> str:
        """A value of one kind, or else a usual one."""

    @abc.abstractmethod
    def kinds_of(self, text: str) -> tuple[str, ...]:
        """The kinds that a drawn value belongs to."""

    def without(self, default: str) -> "Domain":
        """The same without a key's default, which a problem has anyway when that key is not drawn."""
        return self


class Sized(Domain):
    """A domain of lengths, which can grow until an operand is huge."""

    @abc.abstractmethod
    def lengthened(self, text: str, factor: float, drawing: Drawing) -> str:
        """A value that is a little more than `factor` times as long."""


@dataclass(frozen=True)
class Listed(Domain):
    """A few values, by their kinds."""

    values: Mapping[str, tuple[str, ...]]

    @classmethod
    def of(cls, *texts: str) -> "Listed":
        """Values that are each a kind of their own."""
        return cls({text: (text,) for text in texts})

    @functools.cached_property
    def kinds(self) -> tuple[str, ...]:
        return tuple(self.values)

    def draw(self, drawing: Drawing, kind: str | None) -> str:
        if kind is None:
            (kind,) = drawing.rng.choices(self.kinds, [_USUAL_KINDS.get(each, 1) for each in self.kinds])
        return drawing.rng.choice(self.values[kind])

    def kinds_of(self, text: str) -> tuple[str, ...]:
        return tuple([kind for kind, texts in self.values.items() if text in texts])

    def without(self, default: str) -> "Listed":
        others = {kind: tuple(text for text in texts if text != default) for kind, texts in self.values.items()}
        return Listed({kind: texts for kind, texts in others.items() if texts})


@dataclass(frozen=True)
class Count(Sized):
    """A length. Most are below `usual`, and at or beside a multiple of a tile."""

    usual: int
    may_be_long: bool = True  # False for a length that is short in any real problem.

    @property
    def kinds(self) -> tuple[str, ...]:
        return (EMPTY, ONE, TINY, *_REMAINDERS, *(LONG_KINDS if self.may_be_long else ()))

    def draw(self, drawing: Drawing, kind: str | None) -> str:
        rng = drawing.rng
        size = round(self.usual ** (drawing.scale * rng.random() ** 0.6))
        if kind is None and rng.random() < drawing.tiny_share:  # As when a model decodes.
            kind = rng.choice([ONE, TINY])
        if kind is None:
            if drawing.is_aligned and self.usual >= 2 * _TILES[0]:
                return str(_whole_tiles(rng, size))
            if size < 7:
                return str(size)
            (kind,) = rng.choices(list(_REMAINDERS), list(_REMAINDERS.values()))
        if kind in (EMPTY, ONE, TINY):
            return str({EMPTY: 0, ONE: 1, TINY: rng.randrange(2, 7)}[kind])
        if kind == BEYOND_A_GRID:
            return str(GRID_LIMIT + rng.choice([1, 2, 2, 9, rng.randrange(GRID_LIMIT) + 1]))
        if kind in LONG_KINDS:
            least = self._least_long
            size = round(least * (max(_MOST_LONG / least, 1.0)) ** rng.random())
            kind = rng.choice([WHOLE_TILES, ALIGNED, ALIGNED] if kind == LONG_AND_ALIGNED else [PAST_A_TILE, RAGGED])
        return str(_with_remainder(rng, size, kind))

    def kinds_of(self, text: str) -> tuple[str, ...]:
        size = int(text)
        if size < 7:
            return (TINY if size > 1 else ONE if size else EMPTY,)
        if size > GRID_LIMIT:
            return (BEYOND_A_GRID,)
        if size >= self._least_long:
            return (LONG_AND_RAGGED if size % 8 else LONG_AND_ALIGNED,)
        return ({0: WHOLE_TILES, 1: PAST_A_TILE, 15: SHORT_OF_A_TILE, 8: ALIGNED}.get(size % 16, RAGGED),)

    def lengthened(self, text: str, factor: float, drawing: Drawing) -> str:
        # Whole tiles lie beyond the limit, and then perhaps a partial one.
        size = math.ceil(int(text) * factor)
        size += min(_TILES[2], size // 8)
        return str(_with_remainder(drawing.rng, size, drawing.rng.choice([ALIGNED, RAGGED])) if size > 64 else size + 1)

    @property
    def _least_long(self) -> int:
        return min(max(_LEAST_LONG, 2 * self.usual), GRID_LIMIT // 2)


@dataclass(frozen=True)
class ImageSize(Sized):
    """One to three lengths, as in 56x56. A kind of length is that of one axis."""

    usual: tuple[int, int, int] = (600, 48, 14)  # For each number of axes.

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("1d", "2d", "3d", *Count(1).kinds[1:])

    def draw(self, drawing: Drawing, kind: str | None) -> str:
        is_rank = kind in ("1d", "2d", "3d")
        rank = int(kind[0]) if kind and is_rank else drawing.rng.choice([1, 2, 2, 2, 3])
        axis = Count(self.usual[rank - 1])
        lengths = [axis.draw(drawing, None) for _ in range(rank)]
        if kind and not is_rank:
            lengths[drawing.rng.randrange(rank) if kind in LONG_KINDS else -1] = axis.draw(drawing, kind)
        return "x".join(lengths)

    def kinds_of(self, text: str) -> tuple[str, ...]:
        lengths = text.split("x")
        axis = Count(self.usual[len(lengths) - 1])
        (longest,) = axis.kinds_of(max(lengths, key=int))
        return (f"{len(lengths)}d", *((longest,) if longest in LONG_KINDS else axis.kinds_of(lengths[-1])))

    def lengthened(self, text: str, factor: float, drawing: Drawing) -> str:
        """All axes grow alike, as those of a real image do."""
        lengths = text.split("x")
        return "x".join(Count(1).lengthened(length, factor ** (1 / len(lengths)), drawing) for length in lengths)


@dataclass(frozen=True)
class PerAxis(Domain):
    """One of a few numbers for all axes of the key `size`, or another one for each."""

    numbers: tuple[str, ...]

    @property
    def kinds(self) -> tuple[str, ...]:
        return (*dict.fromkeys(self.numbers), "uneven")

    def draw(self, drawing: Drawing, kind: str | None) -> str:
        if kind == "uneven" or (kind is None and drawing.rng.random() < 0.25):
            return "x".join(drawing.rng.choice(self.numbers) for _ in drawing.fields["size"].split("x"))
        return kind or drawing.rng.choice(self.numbers)

    def kinds_of(self, text: str) -> tuple[str, ...]:
        first, *others = set(text.split("x"))
        return ("uneven" if others else first,)


@dataclass(frozen=True)
class Parts(Domain):
    """Lengths that lie end to end, as in 3+0+5."""

    length: Count

    @property
    def kinds(self) -> tuple[str, ...]:
        return ("one", "few", "many", "aligned", "ragged", "empty first", "empty last", "empty between")

    def draw(self, drawing: Drawing, kind: str | None) -> str:
        rng = drawing.rng
        kind = kind or rng.choice(self.kinds)
        count = 1 if kind == "one" else rng.randrange(17, 130) if kind == "many" else rng.randrange(3, 9)
        is_aligned = kind == "aligned" or (drawing.is_aligned and kind != "ragged")
        each = Drawing(rng, is_aligned=is_aligned, scale=drawing.scale)
        lengths = [self.length.draw(each, None) for _ in range(count)]
        if kind.startswith("empty"):
            lengths[{"empty first": 0, "empty last": -1}.get(kind, count // 2)] = "0"
        return "+".join(lengths)

    def kinds_of(self, text: str) -> tuple[str, ...]:
        lengths = list(map(int, text.split("+")))
        holds = {
            "one": len(lengths) == 1,
            "few": 1 < len(lengths) <= 16,
            "many": len(lengths) > 16,
            "aligned": not any(length % 8 for length in lengths),
            "ragged": any(length % 8 for length in lengths),
            "empty first": not lengths[0],
            "empty last": not lengths[-1],
            "empty between": 0 in lengths[1:-1],
        }
        return tuple(kind for kind, is_true in holds.items() if is_true)


@dataclass(frozen=True)
class Hint:
    """How one key is searched."""

    domain: Domain | None = None  # The default is that of its parser.
    share: float | None = None  # Of the problems that get the key. With 0, none does. A required key is in all.
    # Keys without which it makes no sense. Each has the kind that it must be of, or None for any but the default.
    needs: Mapping[str, str | None] = field(default_factory=dict)
    divides: tuple[str, ...] = ()  # The sizes that are made multiples of it.
    # No argument tells a kernel of it, so only a backend that sees the whole problem can be expected to follow it.
    is_unspoken: bool = False


class Effort(NamedTuple):
    """What a check of a problem takes, beyond filling and searching its operands."""

    products: float  # The kernel's multiply-adds.
    solved: float  # The values of the small problem, in all.


class Hints(NamedTuple):
    """What an operation tells a search beyond its schema. It may leave any key out."""

    keys: Mapping[str, Hint]
    effort: Callable[[Any], Effort]
    weight: float = 1.0  # A factor on its share of the problems, where several operations are searched at once.


NEVER = Hint(share=0.0)
ELEMENTS_BETWEEN = Listed({"odd": ("1", "1", "3", "7"), "even": ("2", "4"), "aligned": ("8", "16", "64")})
_FLOATS = tuple(name for name, fmt in FORMATS.items() if fmt.has_nan)
_SCALARS = {
    "zero": ("0",),
    "one": ("1",),
    "negative": ("-1", "-2", "-0.25", "-1.3"),
    "whole": ("2", "3"),
    "fraction": ("0.5", "0.7", "0.3"),
    "small": ("0.01", "0.001"),
    "large": ("37.5", "100"),
}
_BY_PARSER: dict[Callable[[str], object], Domain] = {
    key_values.parse_count: Count(64),
    key_values.parse_scalar: Listed(_SCALARS),
    key_values.parse_switch: Listed.of("0", "1"),
    parse_format: Listed.of(*FORMATS),
    key_values.parse_optional_format: Listed.of(*_FLOATS),
    key_values.parse_wide_format: Listed.of("f64", "f32", "f16", "bf16"),
    key_values.Gradients.parse: Listed.of("1"),
    parse_view: Listed.of(*VIEW_WORDS),
    key_values.parse_sizes: ImageSize(),
    key_values.parse_image_layout: Listed.of("nchw", "nhwc"),
    key_values.parse_groups: Parts(Count(200)),
    key_values.parse_bounds: Listed({"from zero": ("0..6", "0..1"), "around zero": ("-1..1", "-0.3..2.7")}),
}


def hint_for(key: Key, schema: Schema, given: Mapping[str, Hint]) -> Hint:
    """A key's own hint, with what the schema implies for all that it leaves open."""
    hint = given.get(key.name) or (NEVER if key.name in COMMON_KEYS else Hint())  # No kernel is told of those.
    needs = dict(hint.needs)
    if key.operand in schema.keys and schema.keys[key.operand].default in (False, "none"):  # That key adds the operand.
        needs.setdefault(key.operand, None)
    elif "backward" in schema.keys and (key.operand == GRAD or key.operand.startswith("d")):
        needs.setdefault("backward", None)
    siblings = [given[name].domain for name, other in schema.keys.items() if other.parse is key.parse and name in given]
    domain = hint.domain or _implied_domain(key) or next(filter(None, siblings), None)
    return replace(hint, domain=domain, needs=needs, is_unspoken=hint.is_unspoken or key.name in DECLARATIONS)


def _implied_domain(key: Key) -> Domain | None:
    if isinstance(key.parse, functools.partial) and "choices" in key.parse.keywords:
        return Listed.of(*key.parse.keywords["choices"])
    if key.parse is key_values.parse_count and (key.operand or key.name in ("pad", "offset")):
        return ELEMENTS_BETWEEN
    return _BY_PARSER.get(key.parse)


def _whole_tiles(rng: random.Random, size: int) -> int:
    """The next multiple of a tile that is not much larger than the size."""
    fitting = [tile for tile in _TILES if tile <= 2 * size] or [_TILES[0]]
    tile = rng.choice(fitting[-3:])
    return -(-size // tile) * tile


def _with_remainder(rng: random.Random, size: int, kind: str) -> int:
    if kind in (ALIGNED, RAGGED):
        remainder = 8 if kind == ALIGNED else rng.choice([2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14])
        rounded = size // 16 * 16 + remainder
        return rounded if rounded >= max(size, 7) else rounded + 16
    return _whole_tiles(rng, size) + {WHOLE_TILES: 0, PAST_A_TILE: 1, SHORT_OF_A_TILE: -1}[kind]
