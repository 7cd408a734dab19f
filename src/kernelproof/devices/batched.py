"""Write, or compare, all the operands of a call and their guards in one launch, with no wait for the device."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from kernelproof.devices.base import Array, Device
from kernelproof.devices.regions import Region
from kernelproof.numerics.expansion import Codes, Patch, Table
from kernelproof.numerics.formats import I32, Format
from kernelproof.numerics.intervals import Intervals

_FILL, _ADD_OTHERS, _SUBTRACT_OTHERS, _WRITE, _DIFFERS, _OUTSIDE = (tl.constexpr(mode) for mode in range(6))
_FIELDS = tl.constexpr(19)  # Of a task, as `Sweeps._add` lists them.
_MOST_TASKS = 64  # In one launch.
_LANE_BITS = 10
# Many threads with few elements each: with twice the lanes and no limit on registers, an H200 takes twice as long.
_OPTIONS = {"num_warps": 8} | ({} if torch.version.hip else {"maxnreg": 40})
_MOST_ROUNDS, _FEWEST_TILES = 16, 2048  # A tile takes several rounds of lanes, once there are tiles to fill the chip.
_MOST_BYTES = 128 << 20  # Of tables and maps.
_COUNTERS = 256  # On a page.


@triton.jit  # type: ignore[untyped-decorator]
def _tile(task, words, number, counter, BITS: tl.constexpr, LANE_BITS: tl.constexpr, ONE_ROW: tl.constexpr):  # type: ignore[no-untyped-def]
    mode, shift, rows = tl.load(task + 2), tl.load(task + 3).to(tl.int32), tl.load(task + 4).to(tl.int32)
    height, width = tl.load(task + 5).to(tl.int32), tl.load(task + 6).to(tl.int32)
    across, down = ((width - 1) >> shift) + 1, (height - 1) // rows + 1
    batch, top, lane = number // across // down, number // across % down * rows, tl.arange(0, 1 << LANE_BITS)
    end, step = tl.minimum(top + rows, height), 1 << (LANE_BITS - shift)
    below = 0 if ONE_ROW else lane >> shift
    j = (number % across << shift) + (lane if ONE_ROW else lane & ((1 << shift) - 1))
    columns = tl.load(task + 7).to(tl.pointer_type(BITS)) + batch * tl.load(task + 8) + j * tl.load(task + 10)
    row_step, value, found = tl.load(task + 9), tl.load(task + 11).to(BITS), tl.zeros_like(lane)
    if mode <= _SUBTRACT_OTHERS:
        for row in range(top, end, step):
            places = columns + (row + below) * row_step
            inside = j < width if ONE_ROW else (j < width) & (row + below < end)
            if mode == _FILL:
                tl.store(places, value, mask=inside)
            else:
                found += (inside & (tl.load(places, mask=inside) != value)).to(tl.int32)
    else:
        maps = words.to(tl.pointer_type(tl.int32))
        p = maps + tl.load(task + 12) + batch * tl.load(task + 13)
        q = tl.load(maps + tl.load(task + 14) + batch * tl.load(task + 15) + j, mask=j < width, other=0)
        table_width, table = tl.load(task + 16).to(tl.int32), tl.load(task + 17).to(tl.pointer_type(BITS))
        limits = tl.load(task + 18).to(tl.pointer_type(BITS))
        for row in range(top, end, step):
            places = columns + (row + below) * row_step
            inside = j < width if ONE_ROW else (j < width) & (row + below < end)
            cells = tl.load(p + tl.minimum(row + below, end - 1)) * table_width + q
            entries = tl.load(table + cells)
            if mode == _WRITE:
                tl.store(places, entries, mask=inside)
            elif mode == _DIFFERS:
                found += (inside & (tl.load(places, mask=inside) != entries)).to(tl.int32)
            else:  # As `intervals.sort_keys`.
                x = tl.load(places, mask=inside)
                keys = tl.where(x < 0, x ^ value, x)
                found += (inside & ((keys - entries).to(BITS) > tl.load(limits + cells))).to(tl.int32)
    total = tl.sum(found).to(tl.int64)
    tl.atomic_add(counter, tl.where(mode == _SUBTRACT_OTHERS, -total, total), mask=total > 0, sem="relaxed")


@triton.jit  # type: ignore[untyped-decorator]
def _typed(task, words, number, counter, BITS: tl.constexpr, LANE_BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    if tl.load(task + 3) == LANE_BITS:
        _tile(task, words, number, counter, BITS, LANE_BITS, True)
    else:
        _tile(task, words, number, counter, BITS, LANE_BITS, False)


@triton.jit(do_not_specialize=("first", "count", "slot"))  # type: ignore[untyped-decorator]
def _sweep(words, counters, first, count, slot, MOST_TASKS: tl.constexpr, LANE_BITS: tl.constexpr):  # type: ignore[no-untyped-def]
    tile, tasks = tl.program_id(0), tl.arange(0, MOST_TASKS)
    starts = tl.load(words + (first + tasks) * _FIELDS, mask=tasks < count, other=1 << 31)
    task = words + (first + tl.sum((starts <= tile).to(tl.int32)) - 1) * _FIELDS
    number, itemsize = tile - tl.load(task).to(tl.int32), tl.load(task + 1)
    if itemsize == 1:
        _typed(task, words, number, counters + slot, tl.int8, LANE_BITS)
    elif itemsize == 2:
        _typed(task, words, number, counters + slot, tl.int16, LANE_BITS)
    elif itemsize == 4:
        _typed(task, words, number, counters + slot, tl.int32, LANE_BITS)
    else:
        _typed(task, words, number, counters + slot, tl.int64, LANE_BITS)


class TooLarge(Exception):
    """A launch needs all its tables at once, where the plain path takes one at a time."""


class Counters:
    """Of wrong elements, on the device."""

    def __init__(self, device: Device) -> None:
        self._device, self._pages, self._count = device, list[Array](), 0

    def new(self) -> tuple[Array, int]:
        """Its page, and its place there."""
        if not (slot := self._count % _COUNTERS):
            self._pages.append(torch.zeros(_COUNTERS, dtype=torch.int64, device=self._device.name))
        self._count += 1
        return self._pages[-1], slot

    def latest(self) -> int:
        return int(self._pages[-1][(self._count - 1) % _COUNTERS])

    def all(self) -> list[int]:
        return [count for page in self._pages for count in page.tolist()][: self._count]


class Sweeps:
    """Stages of tasks, uploaded once and launched any number of times. Within a stage they run in any order."""

    def __init__(self, device: Device, stages: int) -> None:
        self._device = device
        self._stages: list[list[tuple[int, list[int]]]] = [[] for _ in range(stages)]  # With its number of tiles.
        self._maps: dict[tuple[int, tuple[int, ...]], tuple[int, Codes]] = {}  # Each with its start.
        self._length = 0
        self._tables: dict[int, Array] = {}  # The tasks hold only their addresses.
        self._table_bytes = 0
        self._launches: list[list[tuple[int, int, int]]] = []
        self._words: Array = None

    def fill(self, stage: int, region: Region, bits: int) -> None:
        self._add(stage, _FILL, region, bits)

    def count_others(self, stage: int, region: Region, bits: int, *, subtract: bool = False) -> None:
        """Padding can have any shape. What is wrong there is the count in all of a buffer, less that in its operand."""
        self._add(stage, _SUBTRACT_OTHERS if subtract else _ADD_OTHERS, region, bits)

    def gather(self, stage: int, region: Region, patches: Iterable[Patch[Table]], *, check: int | None = None) -> None:
        """The stage `check` counts the elements that have changed."""
        for patch in patches:
            box = region.part(patch.origin, patch.shape).stored()
            sources = self._sources(box, patch, [patch.content])
            self._add(stage, _WRITE, box, 0, sources)
            if check is not None:
                self._add(check, _DIFFERS, box, 0, sources)

    def judge(self, stage: int, region: Region, fmt: Format, answers: Iterable[Patch[Intervals]]) -> None:
        """Not for FNUZ."""
        flips = 0 if fmt.is_integer else (1 << 8 * fmt.itemsize - 1) - 1
        for each in answers:
            box = region.part(each.origin, each.shape)
            self._add(stage, _OUTSIDE, box, flips, self._sources(box, each, [each.content.start, each.content.limit]))

    def launch(self, stage: int, counter: tuple[Array, int]) -> None:
        if self._words is None:
            self._upload()
        page, slot = counter
        for tiles, first, count in self._launches[stage]:
            with torch.cuda.device(page.get_device()):
                _sweep[(tiles,)](self._words, page, first, count, slot, _MOST_TASKS, _LANE_BITS, **_OPTIONS)

    def _sources(self, box: Region, patch: Patch[Any], tables: Sequence[Table]) -> list[int]:
        """The fields of a task that say where its maps and tables are."""
        turned = box.is_turned
        copies = [self._device.resident(table, turned) for table in tables]
        for copy in copies:
            self._table_bytes += copy.nbytes * (id(copy) not in self._tables)
            self._tables[id(copy)] = copy
        outer, inner = (patch.cols, patch.rows) if turned else (patch.rows, patch.cols)
        fields = [*self._place(outer), *self._place(inner), copies[0].shape[1]]
        if self._table_bytes + 4 * self._length > _MOST_BYTES:
            raise TooLarge
        return [*fields, copies[0].data_ptr(), copies[-1].data_ptr()]

    def _place(self, codes: Codes) -> tuple[int, int]:
        """Where a map starts, and its step from batch to batch. Operands share their maps."""
        codes = codes[:1] if codes.strides[0] == 0 else codes
        if (key := (codes.__array_interface__["data"][0], (*codes.shape, *codes.strides))) not in self._maps:
            self._maps[key] = self._length, codes
            self._length += codes.size
        return self._maps[key][0], codes.shape[1] * (len(codes) > 1)

    def _add(self, stage: int, mode: Any, region: Region, value: int, sources: Sequence[int] = (0,) * 7) -> None:
        (count, height, width), (batch_step, row_step, col_step) = region.shape, region.strides
        if region.is_turned:
            height, width, row_step, col_step = width, height, col_step, row_step
        shift = min((width - 1).bit_length(), _LANE_BITS)
        strips, rows = count * -(-width >> shift), 1 << _LANE_BITS - shift
        rows *= min(max(strips * height // (rows * _FEWEST_TILES), 1), _MOST_ROUNDS)
        if tiles := strips * -(-height // rows):
            task = [0, region.itemsize, mode.value, shift, rows, height, width, region.address]
            self._stages[stage].append((tiles, [*task, batch_step, row_step, col_step, value, *sources]))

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
        table[:, 12:15:2] += 2 * table.size  # The maps follow the tasks, in words of half the size.
        maps = [codes.ravel() for _, codes in self._maps.values()]
        words = np.concatenate(
            [table.ravel().view(np.int32), *maps, np.zeros(self._length % 2, np.int32)], dtype=np.int32
        )
        self._words = self._device.upload(words.view(np.int64))


@functools.cache
def works_on(device: Device) -> bool:
    """Triton may lack a C compiler, or not know a new chip. The plain path needs neither."""
    sweeps, counters, bits = Sweeps(device, 1), Counters(device), device.allocate(3, I32).zero_()
    sweeps.count_others(0, Region.of(bits[None, None]), 1)
    try:
        sweeps.launch(0, counters.new())
    except Exception:
        return False
    return counters.latest() == len(bits)
