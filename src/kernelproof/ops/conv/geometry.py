"""How many codes each axis of a convolution has, and the maps of its positions in one call."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from kernelproof.numerics.arrays import Array, Arrays
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.conv.windows import Codes, Windows, flat_taps, walk
from kernelproof.ops.sample import Sample

_IMAGE_CODES, _GROUP_CODES, _CHANNEL_CODES = 4, 8, 16
_BUDGET = 1 << 16  # Elements of a small image, unless the shortest runs have more.
_SHORTEST_RUN, _LONGEST_RUN = 5, 60


@dataclass(frozen=True)
class Positions:
    """The maps of an image's spatial axes."""

    xp: Arrays
    on_host: list[Codes]

    @functools.cached_property
    def maps(self) -> list[Array]:
        return [self.xp.asarray(codes) for codes in self.on_host]

    @functools.cached_property
    def lengths(self) -> list[int]:
        """How many codes each axis has."""
        return [int(codes.max()) + 1 for codes in self.on_host]

    @functools.cached_property
    def copies(self) -> Array:
        """How often each flat position code occurs in an image, as a column."""
        return self.xp.asarray(functools.reduce(np.multiply.outer, self._counts).reshape(-1, 1))

    @property
    def squared_copies(self) -> float:
        return math.prod(float(counts @ counts) for counts in self._counts)

    @property
    def count(self) -> int:
        return math.prod(map(len, self.on_host))

    @property
    def _counts(self) -> list[Array]:
        return [np.bincount(codes).astype(np.float64) for codes in self.on_host]


@dataclass(frozen=True)
class Slide:
    """Windows over one side's codes: what their taps read, and the positions of the other side that they make."""

    taps: Array
    positions: Positions


class Geometry:
    """Every axis that is not summed over has a few codes, and so do positions."""

    def __init__(self, problem: Conv, sample: Sample) -> None:
        xp, full = sample.xp, sample.sampling.full
        self._xp, self._spans = xp, problem.spans

        def codes(length: int, most: int) -> int:
            return length if full else min(length, most)

        # The channels of x are summed over on the way forward, and those of the output on the way to dx.
        x_members, out_members = problem.c // problem.groups, problem.k // problem.groups
        self.images, self.groups = codes(problem.n, _IMAGE_CODES), codes(problem.groups, _GROUP_CODES)
        self.x_members = codes(x_members, _CHANNEL_CODES) if problem.backward else x_members
        self.out_members = out_members if "x" in problem.differentiated else codes(out_members, _CHANNEL_CODES)
        others = max(self.images * self.groups * max(self.x_members, self.out_members), 1)
        room = (_BUDGET / others) ** (1 / len(self._spans))
        by_span = {}  # An image's axes are often alike.
        for span in dict.fromkeys(self._spans):
            # Runs are of odd and even lengths in turn, so positions that share a code seldom do so in the next call.
            longest = min(max(int(room / span.stride), _SHORTEST_RUN), _LONGEST_RUN) + sample.call.number % 2
            walked = walk(span, span.wide if full else longest, sample.next_key())
            by_span[span] = walked, Windows.over(walked, span.reads(), each_its_own=full)
        self.wide = Positions(xp, [by_span[span][0] for span in self._spans])
        self.down = self._slide([by_span[span][1] for span in self._spans], self.wide)

    @functools.cached_property
    def up(self) -> Slide:
        """The way from the narrow side back to the wide one, whose positions then need more codes."""
        narrow = self.down.positions
        pairs = zip(narrow.on_host, self._spans, strict=True)
        return self._slide([Windows.over(codes, span.read_by()) for codes, span in pairs], narrow)

    def _slide(self, windows: list[Windows], source: Positions) -> Slide:
        taps = self._xp.asarray(flat_taps(windows, source.lengths).T).T  # A position's taps lie side by side.
        return Slide(taps, Positions(self._xp, [axis.map for axis in windows]))
