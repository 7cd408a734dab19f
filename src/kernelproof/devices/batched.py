"""Write, or compare, all the operands of a call and their guards in one launch, with no wait for the device."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from kernelproof.devices.base import Array, Device
from kernelproof.devices.buffer import Region
from kernelproof.numerics.expansion import Codes, Patch, Table
from kernelproof.numerics.formats import Format
from kernelproof.numerics.intervals import Intervals

_FILL, _FILLED, _WRITE, _DIFFERS, _OUTSIDE = (tl.constexpr(mode) for mode in range(5))
_FIELDS = tl.constexpr(18)  # Of a task, as `Sweeps._add` lists them.
_MOST_TASKS = 64
_TILE_BITS = 12


@triton.jit  # type: ignore[untyped-decorator]
def _tile(task, words, number, flag, BITS: tl.constexpr, TILE_BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    mode, shift = tl.load(task + 2), tl.load(task + 3).to(tl.int32)
    height, width = tl.load(task + 4).to(tl.int32), tl.load(task + 5).to(tl.int32)
    across, down = ((width - 1) >> shift) + 1, ((height - 1) >> (TILE_BITS - shift)) + 1
    batch, lane = number // across // down, tl.arange(0, 1 << TILE_BITS)
    i = (number // across % down << (TILE_BITS - shift)) + (lane >> shift)
    j = (number % across << shift) + (lane & ((1 << shift) - 1))
    inside = (i < height) & (j < width)
    places = tl.load(task + 6).to(tl.pointer_type(BITS)) + batch * tl.load(task + 7)
    places += i * tl.load(task + 8) + j * tl.load(task + 9)
    wrong = lane < 0
    if mode <= _FILLED:
        value = tl.load(task + 10).to(BITS)
        if mode == _FILL:
            tl.store(places, value, mask=inside)
        else:
            wrong = tl.load(places, mask=inside) != value
    else:
        maps = words.to(tl.pointer_type(tl.int32))
        p = tl.load(maps + (tl.load(task + 11) + batch * tl.load(task + 12)) + i, mask=inside, other=0)
        q = tl.load(maps + (tl.load(task + 13) + batch * tl.load(task + 14)) + j, mask=inside, other=0)
        cells = p * tl.load(task + 15).to(tl.int32) + q
        entries = tl.load(tl.load(task + 16).to(tl.pointer_type(BITS)) + cells)
        if mode == _WRITE:
            tl.store(places, entries, mask=inside)
        else:
            x = tl.load(places, mask=inside)
            if mode == _DIFFERS:
                wrong = x != entries
            else:  # As `intervals.sort_keys`.
                keys = tl.where(x < 0, x ^ tl.load(task + 10).to(BITS), x)
                wrong = (keys - entries).to(BITS) > tl.load(tl.load(task + 17).to(tl.pointer_type(BITS)) + cells)
    tl.store(flag, 1, mask=tl.max((wrong & inside).to(tl.int32)) > 0)


@triton.jit(do_not_specialize=("first", "count", "slot"))  # type: ignore[untyped-decorator]
def _sweep(words, flags, first, count, slot, MOST_TASKS: tl.constexpr, TILE_BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    tile, tasks = tl.program_id(0), tl.arange(0, MOST_TASKS)
    starts = tl.load(words + (first + tasks) * _FIELDS, mask=tasks < count, other=1 << 31)
    task = words + (first + tl.sum((starts <= tile).to(tl.int32)) - 1) * _FIELDS
    number, itemsize = tile - tl.load(task).to(tl.int32), tl.load(task + 1)
    if itemsize == 1:
        _tile(task, words, number, flags + slot, tl.int8, TILE_BITS)
    elif itemsize == 2:
        _tile(task, words, number, flags + slot, tl.int16, TILE_BITS)
    elif itemsize == 4:
        _tile(task, words, number, flags + slot, tl.int32, TILE_BITS)
    else:
        _tile(task, words, number, flags + slot, tl.int64, TILE_BITS)


class Sweeps:
    """Stages of tasks, uploaded once and launched any number of times. Within a stage they run in any order."""

    def __init__(self, device: Device, stages: int) -> None:
        self._device = device
        self._stages: list[list[tuple[int, list[int]]]] = [[] for _ in range(stages)]  # With its number of tiles.
        self._maps: dict[tuple[int, tuple[int, ...]], tuple[int, Codes]] = {}  # Each with its start.
        self._length = 0
        self._tables: list[Array] = []  # The tasks hold only their addresses.
        self._launches: list[list[tuple[int, int, int]]] = []
        self._words: Array = None

    def fill(self, stage: int, region: Region, bits: int, *, compare: bool = False) -> None:
        self._add(stage, _FILLED if compare else _FILL, region, bits)

    def gather(self, stage: int, region: Region, patches: Iterable[Patch[Table]], *, compare: bool = False) -> None:
        for patch in patches:
            self._add_patch(stage, _DIFFERS if compare else _WRITE, region, patch, [patch.content])

    def judge(self, stage: int, region: Region, fmt: Format, answers: Iterable[Patch[Intervals]]) -> None:
        """Not for FNUZ."""
        flips = 0 if fmt.is_integer else (1 << 8 * fmt.itemsize - 1) - 1
        for each in answers:
            self._add_patch(stage, _OUTSIDE, region, each, [each.content.start, each.content.limit], flips)

    def launch(self, stage: int, flags: Array, slot: int) -> None:
        """A comparison that fails sets `flags[slot]`."""
        if self._words is None:
            self._upload()
        with torch.cuda.device(flags.get_device()):
            for tiles, first, count in self._launches[stage]:
                _sweep[(tiles,)](self._words, flags, first, count, slot, _MOST_TASKS, _TILE_BITS, num_warps=8)

    def _add_patch(
        self, stage: int, mode: Any, region: Region, patch: Patch[Any], tables: Sequence[Table], value: int = 0
    ) -> None:
        box, maps = region.part(patch.origin, patch.shape), [patch.rows, patch.cols]
        turned = box.is_turned
        sources = [self._device.resident(table, turned) for table in tables]
        self._tables += sources
        places = [each for codes in (maps[::-1] if turned else maps) for each in self._place(codes)]
        self._add(
            stage, mode, box, value, [*places, sources[0].shape[1], sources[0].data_ptr(), sources[-1].data_ptr()]
        )

    def _place(self, codes: Codes) -> tuple[int, int]:
        """Where a map starts, and its step from batch to batch. Operands share their maps."""
        codes = codes[:1] if codes.strides[0] == 0 else codes
        if (key := (codes.__array_interface__["data"][0], (*codes.shape, *codes.strides))) not in self._maps:
            self._maps[key] = self._length, codes
            self._length += codes.size
        return self._maps[key][0], codes.shape[1] * (len(codes) > 1)

    def _add(self, stage: int, mode: Any, region: Region, value: int, maps: Sequence[int] = (0,) * 7) -> None:
        order = (0, 2, 1) if region.is_turned else (0, 1, 2)
        (count, height, width), steps = ([each[axis] for axis in order] for each in (region.shape, region.strides))
        shift = min((width - 1).bit_length(), _TILE_BITS)
        if tiles := count * -(-height >> _TILE_BITS - shift) * -(-width >> shift):
            task = [0, region.itemsize, mode.value, shift, height, width, region.address, *steps, value, *maps]
            self._stages[stage].append((tiles, task))

    def _upload(self) -> None:
        tasks: list[list[int]] = []
        for stage in self._stages:
            self._launches.append([])
            for start in range(0, len(stage), _MOST_TASKS):
                total, first = 0, len(tasks)
                for tiles, task in stage[start : start + _MOST_TASKS]:
                    task[0], total = total, total + tiles
                    tasks.append(task)
                self._launches[-1].append((total, first, len(tasks) - first))
        table = np.array(tasks, np.int64).reshape(-1, _FIELDS.value)
        table[:, [11, 13]] += 2 * table.size  # The maps follow the tasks, in words of half the size.
        maps = [codes.ravel() for _, codes in self._maps.values()]
        words = np.concatenate(
            [table.ravel().view(np.int32), *maps, np.zeros(self._length % 2, np.int32)], dtype=np.int32
        )
        self._words = self._device.upload(words.view(np.int64))
