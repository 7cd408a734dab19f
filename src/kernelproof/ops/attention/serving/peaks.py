"""The call of peaks: which kinds of row strain a serving attention's softmax, and the Q and K that give them.

The kinds are those of plain attention's extreme rows, but here each row has its own range of keys, and K may be FP8.
Most features of K are ±1, and a query that is a multiple of one key has a *peak* there. A few have a *job*:

    0      Equal in all keys. It shifts a row's logits: to -120 or 120, into the deep, or far beyond the cap.
    1      Large in the *towers*, the hidden keys on either side of the longest sequence's first query.
    2      Large in the first key that the longest sequence's last query sees, which is the spike of a faint row.
    3 on   The digits of a key's stair, in base 8 since any FP8 holds those. They make stairs, or a gentle ramp.

The jobs lie in other features in each head, so that even a level row is wrong if it reads another head's K.
"""

import enum
import math
from typing import NamedTuple

import numpy as np

from kernelproof.numerics import random
from kernelproof.numerics.arrays import Array, Arrays, Lookup, Math
from kernelproof.numerics.formats import F16, F64
from kernelproof.ops.attention.calls import (
    DEEP_ROW,
    FAINT_ROW,
    STAIR_WIDTH,
    STAIRS,
    has_faint_rows,
    stair_width,
    wider_stairs,
)
from kernelproof.ops.attention.extremes import DEPTH, FAINT, FAR, FAR_FOR_F64, LEVEL, TOWER, faint_spike
from kernelproof.ops.attention.serving.batch import Batch
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.sample import LeftOut

NEEDED_KINDS = 8  # The longest sequence gets so many first kinds. With fewer rows, they take turns over several calls.
LARGEST_QUERY = 2.0**13  # In a feature that has no job.
LEAST_K_SCALE = 13 / 16

_PEAK, _HIGHEST_PEAK, _LOW_PEAK = 200.0, 2000.0, 12.0
_FAR_CAPS, _FAR_CAPS_FOR_F64 = 100.0, 1000.0  # In caps. A tanh that is built from exp overflows before that.
_BEYOND_THE_CAP = "logits far beyond the cap"
_TOWER_JOB, _SPIKE_JOB, _FIRST_DIGIT = 1, 2, 3
_LARGE_KEY, _SPIKE_KEY, _DIGIT_KEY = 128.0, 16.0, 32.0  # The values of K that do the jobs. Any FP8 holds them.
_DIGIT_BITS = 3
_FAINT_KEYS = 1024  # Only so many have weight in a faint row, so that even an f32 sum of single weights holds them.
_LEAST_DIM_FOR_TOWERS, _LEAST_DIM_FOR_STAIRS = 8, 16  # Enough features must be left to tell a peak from other keys.
_LARGEST_JOB = 2.0**60  # Of a query's feature, so that q·k stays within f32 before the scale.


class _Target(enum.IntEnum):
    """The key that has a row's peak."""

    LAST = 0
    FIRST = 1
    AFTER_LAST = 2
    BEFORE_FIRST = 3
    ANY = 4


class _Kind(NamedTuple):
    """A kind of row. Its heights are logits."""

    peak: float = 0.0
    target: float = _Target.ANY
    noise: float = 0.0  # 1 adds ordinary logits.
    shift: float = 0.0
    tower: float = 0.0
    spike: float = 0.0
    climb: float = 0.0  # From one stair to the next.
    mark: float = 0.0  # LEVEL or FAINT, for the bound.


class Plan(NamedTuple):
    kinds: list[_Kind]  # The most telling ones come first.
    jobs: int  # The features that have one.
    left_out: list[LeftOut]


class KeyLayout(NamedTuple):
    """What the features with a job hold. Positions are those of keys, or -1."""

    jobs: Array  # Zero in any other call.
    dim: Array
    towers: tuple[Array, Array]
    spike: Array
    stair_width: Array


class Turns(NamedTuple):
    """What gives each row its kind."""

    kinds: Lookup  # [kind, field], with a query's values in place of the heights.
    count: Array
    per_row: Array
    first: Array


def plan(problem: Serving) -> Plan:
    height = 2 * _LOW_PEAK if problem.rounds_logits else min(max(_PEAK, 2 * problem.softcap), _HIGHEST_PEAK)
    edges = [_Target.LAST, _Target.FIRST]
    if problem.causal == "1" or (problem.causal == "end" and problem.len > 1):
        edges.append(_Target.AFTER_LAST)
    if problem.window is not None:
        edges.append(_Target.BEFORE_FIRST)
    # Rounding shifted logits to 16 bits would leave nothing to check of unequal ones.
    shifted = _Kind(mark=LEVEL) if problem.rounds_logits else _Kind(noise=1.0)
    below, above = ([shifted._replace(shift=shift)] if problem.dim > 1 else [] for shift in (-FAR, FAR))

    left_out: list[LeftOut] = []
    farthest = _beyond_the_cap(problem, left_out) if problem.softcap else _deep(problem, len(edges) > 2, left_out)
    stairs, ramps, faint = _on_stairs(problem, left_out)
    peaks = [_Kind(height, target) for target in edges]
    kinds = [
        *farthest,
        *peaks,
        *stairs,
        _Kind(_LOW_PEAK),
        *faint[:1],
        *below,
        _Kind(height),
        *above,
        *ramps,
        *faint[1:],
    ]

    jobs = int(problem.dim > 1) + any(kind.tower for kind in kinds)
    return Plan(kinds, _FIRST_DIGIT + _digit_count(problem) if stairs else jobs, left_out)


def call_count(problem: Serving, heads: int) -> int:
    return -(-NEEDED_KINDS // (heads * problem.len))


def _deep(problem: Serving, hides_keys: bool, left_out: list[LeftOut]) -> list[_Kind]:
    if reason := _why_no_shift(problem, DEPTH):
        left_out.append(LeftOut(DEEP_ROW, reason))
        return []
    deep = _Kind(shift=-DEPTH, mark=LEVEL)
    if not hides_keys:
        return [deep]
    if problem.dim < _LEAST_DIM_FOR_TOWERS:
        left_out.append(LeftOut("a hidden key 24,576 above the rest", _needs_dim(_LEAST_DIM_FOR_TOWERS)))
        return [deep]
    # Beside a sink, not even the tower of a deep row has any weight.
    return [_Kind(tower=TOWER, mark=LEVEL), deep] if problem.sinks else [deep._replace(tower=TOWER)]


def _beyond_the_cap(problem: Serving, left_out: list[LeftOut]) -> list[_Kind]:
    """Return the kinds of row whose logits lie far beyond the soft cap, on either side.

    They replace the deep row, since a finite mask is right if it lies far below the cap. Only the cap makes their
    logits equal, so a kernel that leaves the cap out shows a peak.
    """
    far = problem.softcap * (_FAR_CAPS_FOR_F64 if problem.dtype is F64 else _FAR_CAPS)
    if reason := _why_no_shift(problem, far):
        left_out.append(LeftOut(_BEYOND_THE_CAP, reason))
        return []
    return [_Kind(peak=far / 8, shift=shift, mark=LEVEL) for shift in (-far, far)]


def _why_no_shift(problem: Serving, height: float) -> str | None:
    if problem.dim == 1:
        return _needs_dim(2)
    if problem.logits is F16 and 1.5 * height * max(1 / abs(problem.scale), 1) > F16.largest:
        return "such logits overflow with logits=f16"
    return _why_no_query(problem, height / _LARGE_KEY)


def _why_no_query(problem: Serving, per_key: float) -> str | None:
    query, dtype = per_key / abs(problem.scale), problem.dtype
    if 4 * dtype.smallest_normal <= query <= LEAST_K_SCALE * min(dtype.largest, _LARGEST_JOB):
        return None
    return f"with this scale, no query of {dtype} gives such logits"


def _on_stairs(problem: Serving, left_out: list[LeftOut]) -> tuple[list[_Kind], list[_Kind], list[_Kind]]:
    """The stairs, the ramps and the faint rows."""
    if problem.keys_seen <= STAIR_WIDTH:
        return [], [], []
    height = FAR_FOR_F64 if problem.dtype is F64 else FAR
    if problem.softcap:
        reason: str | None = "the cap flattens such logits"
    elif problem.rounds_logits:
        reason = "rounded logits leave nothing to check of such a row"
    elif problem.dim < _LEAST_DIM_FOR_STAIRS:
        reason = _needs_dim(_LEAST_DIM_FOR_STAIRS)
    else:
        reason = _why_no_query(problem, height * 2 ** (_DIGIT_BITS * (_digit_count(problem) - 1)) / _DIGIT_KEY)
    if reason:
        left_out.append(LeftOut(f"{STAIRS}, and {FAINT_ROW}" if has_faint_rows(problem) else STAIRS, reason))
        return [], [], []
    width = stair_width(problem.kv_len)
    if width > STAIR_WIDTH:
        left_out.append(wider_stairs(width))
    rise = FAR * width / max(problem.keys_seen, width)
    stairs, ramps = ([_Kind(noise=1.0, climb=sign * climb) for sign in (1, -1)] for climb in (height, rise))
    spikes = [faint_spike(problem), faint_spike(problem) + math.log(2)] if has_faint_rows(problem) else []
    return stairs, ramps, [_Kind(spike=spike, mark=FAINT) for spike in spikes]


def _needs_dim(least: int) -> str:
    return f"that data needs a dim of {least} or more"


def _digit_count(problem: Serving) -> int:
    return -(-((problem.kv_len - 1) // stair_width(problem.kv_len)).bit_length() // _DIGIT_BITS)


def layout_and_turns(
    problem: Serving, xp: Arrays, batch: Batch, heads: int, call_number: int, k_scale: float
) -> tuple[KeyLayout, Turns]:
    """Return what K holds in one call of peaks, and which kind of row each query gets.

    The first kind goes to the longest sequence's first query that sees any key.
    """
    kinds, jobs, _ = plan(problem)
    start = batch.first_rows[((batch.queries == problem.len) & (batch.keys == problem.kv_len)).argmax()]
    low, high = (each.reshape(-1)[start : start + problem.len] for each in (batch.low, batch.high))
    first, *_, last = np.flatnonzero(high > low).repeat(2).tolist()
    layout = KeyLayout(
        jobs, problem.dim, (int(low[first]) - 1, int(high[first])), int(low[last]), stair_width(problem.kv_len)
    )

    per_logit = 1 / (problem.scale * k_scale)
    per_height = _Kind(
        peak=per_logit / (problem.dim - jobs),
        target=1.0,
        noise=1.0,
        shift=per_logit / _LARGE_KEY,
        tower=per_logit / _LARGE_KEY,
        spike=per_logit / _SPIKE_KEY,
        climb=per_logit / _DIGIT_KEY,
        mark=1.0,
    )
    table = np.array(kinds) * per_height
    table[abs(table) < problem.dtype.smallest_normal] = 0  # A kernel may be allowed to flush these.

    calls = call_count(problem, heads)
    per_row = heads * calls + (heads * calls % len(kinds) == 0)
    first_turn = (call_number % calls * heads - (int(start) + first) * per_row) % len(kinds)
    return layout, Turns(Lookup(xp.asarray(table)), len(kinds), per_row, first_turn)


def unused_layout_and_turns(xp: Arrays) -> tuple[KeyLayout, Turns]:
    """Return placeholders for a call without peaks, so that all calls can draw Q and K with the same GPU kernels."""
    return KeyLayout(0, 1, (-1, -1), -1, 1), Turns(Lookup(xp.asarray(np.zeros((1, len(_Kind._fields))))), 1, 0, 0)


def job_of(layout: KeyLayout, head: Array, feature: Array) -> Array:
    """The number of a feature's job. From `layout.jobs` on, it has none."""
    return (feature + head * layout.jobs) % layout.dim


def key_with_job(xp: Math, layout: KeyLayout, position: Array, job: Array) -> Array:
    tower = xp.where((position == layout.towers[0]) | (position == layout.towers[1]), _LARGE_KEY, 0.0)
    is_faint = (position > layout.spike) & (position < layout.spike + _FAINT_KEYS)
    spike = xp.where(position == layout.spike, _SPIKE_KEY, xp.where(is_faint, 0.0, -_LARGE_KEY))
    digit = (position // layout.stair_width >> _digit_shift(xp, layout, job)) % (1 << _DIGIT_BITS)
    return _by_job(xp, job, _LARGE_KEY, tower, spike, xp.to_float(digit) * _DIGIT_KEY)


def kind_of_row(xp: Math, turns: Turns, row: Array, head: Array) -> _Kind:
    start = (row * turns.per_row + head + turns.first) % turns.count * len(_Kind._fields)
    return _Kind(*(xp.look_up(turns.kinds, start + field) for field in range(len(_Kind._fields))))


def peak_position(xp: Math, kind: _Kind, seen: tuple[Array, Array], bits: Array) -> Array:
    """Return the position of the key that has a row's peak, which may lie just outside the sequence."""
    low, high = seen
    position = low + random.below(bits, high - low)
    edges = {_Target.LAST: high - 1, _Target.FIRST: low, _Target.AFTER_LAST: high, _Target.BEFORE_FIRST: low - 1}
    for target, edge in edges.items():
        position = xp.where(kind.target == float(target), edge, position)
    return position


def query(
    xp: Math, layout: KeyLayout, kind: _Kind, job: Array, peak_key: Array, ordinary: Array, largest: float
) -> Array:
    climb = xp.ldexp(kind.climb, _digit_shift(xp, layout, job))
    with_job = xp.clip(_by_job(xp, job, kind.shift, kind.tower, kind.spike, climb), -largest, largest)
    without = xp.clip(kind.peak * peak_key + kind.noise * ordinary, -LARGEST_QUERY, LARGEST_QUERY)
    return xp.where(job < layout.jobs, with_job, without)


def mark(xp: Math, layout: KeyLayout, kind: _Kind, seen: tuple[Array, Array]) -> Array:
    """Return the mark that chooses a row's bound. A faint row that does not see its spike is marked as level."""
    has_spike = (kind.spike != 0) & (seen[0] <= layout.spike) & (seen[1] > layout.spike)
    return xp.where(has_spike | (kind.mark != FAINT), kind.mark, LEVEL)


def _digit_shift(xp: Math, layout: KeyLayout, job: Array) -> Array:
    return xp.where((job > _FIRST_DIGIT) & (job < layout.jobs), (job - _FIRST_DIGIT) * _DIGIT_BITS, 0)


def _by_job(xp: Math, job: Array, shift: Array, tower: Array, spike: Array, digit: Array) -> Array:
    later = xp.where(job == _TOWER_JOB, tower, xp.where(job == _SPIKE_JOB, spike, digit))
    return xp.where(job == 0, shift, later)
