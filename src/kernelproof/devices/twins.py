"""A short cut for large NumPy outputs: rows that have one code are usually the same bit for bit."""

import numpy as np

from kernelproof.devices.base import Array
from kernelproof.devices.sweep import Sweeper
from kernelproof.numerics.expansion import Patch, Table
from kernelproof.numerics.formats import Format
from kernelproof.numerics.intervals import Intervals

_FEWEST_TWINS = 8  # Of each code, on average.
_MOST_BYTES = 32 << 20  # Of the rows that stand for the others.


class TwinSweeper(Sweeper):
    fewest_elements = 1 << 20

    def _outside(self, bits: Array, fmt: Format, answer: Patch[Intervals]) -> list[Array]:
        """If every row equals the first of its code, only those need the intervals. Equality costs half as much."""
        box, rows, cols, turned = self._turned(bits, answer)
        (_, height, width), codes = box.shape, answer.content.reference.shape[turned]
        if (
            height * width < self.fewest_elements
            or height < _FEWEST_TWINS * codes
            or codes * box[0, 0].nbytes > _MOST_BYTES
        ):
            return super()._outside(bits, fmt, answer)
        flags, in_order = [], np.arange(width, dtype=np.int32)[None]
        for matrix, down, across in zip(box, rows, cols, strict=True):
            used, firsts, twin = np.unique(down, return_index=True, return_inverse=True)
            leaders = matrix[firsts]
            if not any(
                self._differs(matrix[None], Patch((0, 0, 0), twin.astype(np.int32)[None], in_order, Table(leaders)))
            ):
                matrix, down = leaders, used
            maps = (across[None], down[None]) if turned else (down[None], across[None])
            flags += super()._outside(
                (matrix.T if turned else matrix)[None], fmt, Patch((0, 0, 0), *maps, answer.content)
            )
        return flags
