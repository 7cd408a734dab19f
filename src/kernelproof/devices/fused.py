"""Gather and compare in one pass over a large array, with a Triton kernel. The verdicts are those of the plain path."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from kernelproof.devices.base import Array
from kernelproof.devices.sweep import Sweeper
from kernelproof.numerics.expansion import Patch, Table
from kernelproof.numerics.formats import Format, Specials
from kernelproof.numerics.intervals import Intervals

_WRITE, _DIFFERS, _OUTSIDE = (tl.constexpr(mode) for mode in range(3))
_TILE = (1, 1024)  # One row at a time keeps the table's row in cache: twice as fast as (4, 512) on an H100.
_RUN_TIME = ("height", "width", "batch_step", "row_step", "rows_step", "cols_step", "cols_start", "table_width")


@triton.jit(do_not_specialize=_RUN_TIME, do_not_specialize_on_alignment=("bits", "col_step"))  # type: ignore[untyped-decorator]
def _sweep(  # type: ignore[no-untyped-def]
    bits, maps, table, limits, flag,
    height, width, batch_step, row_step, col_step, rows_step, cols_step, cols_start, table_width,
    MODE: tl.constexpr, KEY_BITS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLS: tl.constexpr,
):  # fmt: skip
    tile, across, down = tl.program_id(0), tl.cdiv(width, TILE_COLS), tl.cdiv(height, TILE_ROWS)
    batch = tile // across // down
    i = tile // across % down * TILE_ROWS + tl.arange(0, TILE_ROWS)
    j = tile % across * TILE_COLS + tl.arange(0, TILE_COLS)
    inside = (i < height)[:, None] & (j < width)[None, :]
    p = tl.load(maps + batch * rows_step + i, mask=i < height, other=0)
    q = tl.load(maps + cols_start + batch * cols_step + j, mask=j < width, other=0)
    cells = p[:, None] * table_width + q[None, :]
    lines = bits + batch.to(tl.int64) * batch_step + i.to(tl.int64) * row_step
    places = lines[:, None] + (j.to(tl.int64) * col_step)[None, :]
    entries = tl.load(table + cells)
    if MODE == _WRITE:
        tl.store(places, entries, mask=inside)
    else:
        x = tl.load(places, mask=inside)
        if MODE == _DIFFERS:
            wrong = x != entries
        else:
            if KEY_BITS:  # As `intervals.sort_keys`.
                x = tl.where(x < 0, x ^ ((1 << KEY_BITS) - 1), x)
            wrong = (x - entries).to(entries.dtype) > tl.load(limits + cells)
        tl.store(flag, 1, mask=tl.max((wrong & inside).to(tl.int32)) > 0)


class FusedSweeper(Sweeper):
    is_fused = True
    fewest_elements = 1 << 22  # Smaller patches are not worth compiling for.
    # Triton may lack a C compiler, or not know a new chip. The plain path needs neither.
    failure: Exception | None = None

    def _write(self, bits: Array, patch: Patch[Table]) -> None:
        if not self._launch(_WRITE, bits, patch, [patch.content]):
            super()._write(bits, patch)

    def _differs(self, bits: Array, patch: Patch[Table]) -> list[Array]:
        return self._launch(_DIFFERS, bits, patch, [patch.content]) or super()._differs(bits, patch)

    def _outside(self, bits: Array, fmt: Format, answer: Patch[Intervals]) -> list[Array]:
        if fmt.specials is Specials.FNUZ:
            return super()._outside(bits, fmt, answer)
        key_bits = 0 if fmt.is_integer else 8 * fmt.itemsize - 1
        tables = [answer.content.start, answer.content.limit]
        return self._launch(_OUTSIDE, bits, answer, tables, key_bits) or super()._outside(bits, fmt, answer)

    def _launch(
        self, mode: Any, bits: Array, patch: Patch[Any], tables: Sequence[Table], key_bits: int = 0
    ) -> list[Array]:
        """The flag that the kernel sets; none if this patch is left to the plain path."""
        count, height, width = patch.shape
        if FusedSweeper.failure or count * height * width < self.fewest_elements:
            return []
        box, rows, cols, turned = self._turned(bits, patch)
        count, height, width = box.shape
        tiles = count * triton.cdiv(height, _TILE[0]) * triton.cdiv(width, _TILE[1])
        if tiles >= 2**31 or (self.fewest_elements and 8 * width < _TILE[1]):
            return []
        rows, cols = (codes[:1] if codes.strides[0] == 0 else codes for codes in (rows, cols))
        maps = self.device.upload(np.concatenate([rows.ravel(), cols.ravel()]))
        sources = [self.device.resident(table, turned) for table in tables]
        flag = maps if mode is _WRITE else maps.new_zeros((), dtype=torch.bool)
        steps = (height * (len(rows) > 1), width * (len(cols) > 1), rows.size, sources[0].shape[1])
        try:
            with torch.cuda.device(box.get_device()):
                _sweep[(tiles,)](
                    box,
                    maps,
                    sources[0],
                    sources[-1],
                    flag,
                    height,
                    width,
                    *box.stride(),
                    *steps,
                    mode,
                    key_bits,
                    *_TILE,
                )
        except Exception as error:
            FusedSweeper.failure = error
            return []
        return [flag]
