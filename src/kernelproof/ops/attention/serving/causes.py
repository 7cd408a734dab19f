"""The likely cause of a serving attention's wrong values: a usual mistake that gives the very same values."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kernelproof.numerics.formats import Floats
from kernelproof.ops.attention.extremes import DEPTH
from kernelproof.ops.attention.serving.batch import Integers, seen_keys
from kernelproof.ops.attention.serving.calls import PEAKS
from kernelproof.ops.attention.serving.fp8_range import EVERY_CODE
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Cause, Evidence, explain_by_position

_MOST_ROWS = 8  # That are solved again for each mistake.
_MOST_KEYS, _MOST_PAGES = 1 << 13, 1 << 9  # Of a sequence that is read back.
_MOST_SCATTER = 256  # Elements that are fetched for each one that is needed.
_FEWEST_VALUES = 4  # Fewer fit almost any guess.
_MOST = 0.9  # Of the wrong values, for a cause to be named after them.
_NEARER = 4  # Times, that a guess must be nearer to the wrong values than the right ones are.
_FAR_BEYOND = 2**10  # Times a sequence's largest value. A lost division by the total weight seldom gives that.
_OVERFLOWING_CAPS = 44  # From so many times the cap on, exp(2x) overflows f32.
_HARMLESS_LOGIT = 80  # f32 holds exp of it, and of its negative.

_UNUSED_SLOTS = Cause.named(
    "unused slots of the cache are read", ": the results hold the large values that lie there, and in no sequence"
)
_NAN_FROM_UNUSED_SLOTS = Cause.named(
    "unused slots of the cache are read",
    ", it seems: they hold NaN in this call, and 0 times NaN is NaN, so mask K and V as they are loaded",
)
_UNSTABLE = Cause.named(
    "the softmax overflows or underflows",
    ", it seems: subtract the largest logit that the query sees, and start that maximum at -Inf",
)
_FINITE_MASK = Cause.named(
    "a finite number stands in for -Inf",
    ", it seems: only rows whose logits are near -65,536 are wrong; look at the mask and at the first maximum",
)
_TANH_OVERFLOWS = Cause.named(
    "the cap's tanh overflows",
    ", it seems: only rows with logits far beyond the cap are wrong, where a quotient of exponentials is Inf / Inf",
)
_MISREAD_CODES = Cause.named(
    "some FP8 codes are misread",
    ", it seems: ordinary values are right, and this call also has the largest codes and the subnormal ones",
)
_EMPTY_LSE = Cause.named("a query that sees no key", " must give -Inf or Inf as its lse")
_EMPTY_OUT = Cause.named("a query that sees no key", " must give zeros")
_BASE_2 = Cause.named("the log-sum-exp is in base 2", "; multiply it by ln 2")


class _Reading(NamedTuple):
    """How a kernel computes one row."""

    low: int  # The first key that it takes, and the one after the last.
    high: int
    kv_head: int
    scale: float
    cap: float  # 0 for none.
    sink: float  # -Inf for none.
    k_scale: float
    v_scale: float
    clamps: bool = False  # In place of the tanh.


def explain(problem: Serving, evidence: Evidence) -> list[Cause]:
    if causes := explain_by_position(problem, evidence):
        return causes
    with np.errstate(all="ignore"):
        rows = _wrong_rows(problem, evidence)
        cause = _of_special_values(problem, evidence, rows) or _of_mistakes(problem, evidence, rows)
    return [cause] if cause else []


class _Row:
    """One query and head with wrong values, and what the kernel was given for it."""

    def __init__(self, problem: Serving, evidence: Evidence, place: Sequence[int], wrong: list[int]) -> None:
        """`place` is the row's index in `q`, and `wrong` has the numbers of its values among the evidence."""
        self._problem, self._evidence, self.place, self.wrong = problem, evidence, place, wrong
        self._keys_and_values: dict[int, tuple[Floats, Floats]] = {}
        if problem.varlen:
            starts, (token, self.head) = self._indexes("cu_seqlens_q"), place
            self.sequence = int(np.searchsorted(starts, token, "right")) - 1
            self.position = token - int(starts[self.sequence])
            self.queries = int(np.diff(starts)[self.sequence])
        else:
            (self.sequence, self.head, self.position), self.queries = place, problem.len
        if problem.page:
            self.keys = int(self._indexes("seqused_k")[self.sequence])
        else:
            self.keys = int(np.diff(self._indexes("cu_seqlens_k"))[self.sequence]) if problem.varlen else problem.kv_len
        low, high = seen_keys(problem, *(np.array([each]) for each in (self.position, self.queries, self.keys)))
        sink = float(self._read("sinks")[self.head]) if problem.sinks else -math.inf
        k_scale, v_scale = (float(self._read(name)[0]) if problem.kv_dtype else 1.0 for name in ("k_scale", "v_scale"))
        kv_head = self.head // (problem.heads // problem.kv_heads)
        self.right = _Reading(low.item(), high.item(), kv_head, problem.scale, problem.softcap, sink, k_scale, v_scale)

    def solve(self, reading: _Reading) -> Floats:
        """The row of the output that has wrong values."""
        logits, v = self.logits_and_values(reading)
        if reading.clamps:
            logits = logits.clip(-reading.cap, reading.cap)
        elif reading.cap:
            logits = reading.cap * np.tanh(logits / reading.cap)
        lse = np.logaddexp.reduce(logits, initial=reading.sink)
        return np.array([lse]) if self._evidence.output.name == "lse" else reading.v_scale * np.exp(logits - lse) @ v

    def logits_and_values(self, reading: _Reading) -> tuple[Floats, Floats]:
        """Return the row's logits before the soft cap, and V for the keys that the row sees."""
        k, v = (each[max(reading.low, 0) : max(reading.high, 0)] for each in self._stored(reading.kv_head))
        return reading.scale * reading.k_scale * (k @ self._read("q", *self.place).reshape(-1)), v

    def is_nan_in_every_head(self) -> bool:
        return bool(np.isnan(self._read("out", self.place[0], slice(None), *self.place[2:])).all())

    def largest_result(self) -> float:
        """No weighted mean of the sequence's own values can exceed this."""
        return self.right.v_scale * float(abs(self._stored(self.right.kv_head)[1][: self.keys]).max(initial=0))

    def _stored(self, kv_head: int) -> tuple[Floats, Floats]:
        """K and V from the sequence's start to a little past its end, as far as there are any."""
        if kv_head not in self._keys_and_values:
            self._keys_and_values[kv_head] = self._from_start("k", kv_head), self._from_start("v", kv_head)
        return self._keys_and_values[kv_head]

    def _from_start(self, name: str, kv_head: int) -> Floats:
        problem = self._problem
        if problem.page:
            pages = self._indexes("block_table")[self.sequence, : self.keys // problem.page + 1]
            part = np.concatenate([self._read(name, int(page), slice(None), kv_head) for page in pages])
        elif problem.varlen:
            start = int(self._indexes("cu_seqlens_k")[self.sequence])
            part = self._read(name, slice(start, start + self.keys + 1), kv_head)
        else:
            part = self._read(name, self.sequence, kv_head)
        return part.reshape(math.prod(part.shape[:-1]), part.shape[-1])

    def _indexes(self, name: str) -> Integers:
        """Lengths or pages as they were drawn. A kernel that has overwritten them could have left any number."""
        assert self._evidence.sample is not None
        spec, bits = self._problem.operands[name], next(iter(self._evidence.sample.inputs[name])).content.bits
        return np.reshape(bits, [spec.shape[axis] for axis in spec.fold_order]).transpose(np.argsort(spec.fold_order))

    def _read(self, name: str, *index: int | slice) -> Floats:
        """A part of an operand, with all its axes. It is NaN if its layout scatters it over too much memory."""
        spec = self._problem.operands[name]
        parts = [slice(each, each + 1) if isinstance(each, int) else each for each in index]
        parts += [slice(None)] * (len(spec.shape) - len(parts))
        along = np.ix_(*(np.arange(*part.indices(length)) for part, length in zip(parts, spec.shape, strict=True)))
        found = np.full([each.size for each in along], np.nan)
        places = np.zeros((3, *found.shape), np.int64)
        for number, fold in enumerate(spec.folds):
            for axis in fold:
                places[number] = places[number] * spec.shape[axis] + along[axis]
        for batch in np.unique(places[0]):
            rows, columns = (each[places[0] == batch] for each in places[1:])
            spans = [slice(int(each.min()), int(each.max()) + 1) for each in (rows, columns)]
            if math.prod(span.stop - span.start for span in spans) <= _MOST_SCATTER * len(rows):
                box = self._evidence.read(name, int(batch), *spans)
                found[places[0] == batch] = box[rows - rows.min(), columns - columns.min()]
        return found


def _wrong_rows(problem: Serving, evidence: Evidence) -> list[_Row]:
    """A few rows from all over the wrong values."""
    by_place: dict[tuple[int, ...], list[int]] = {}
    for number, position in enumerate(evidence.wrong.positions):
        index = evidence.output.unfold(position)
        if evidence.output.name == "out":
            index = index[:-1]
        elif problem.varlen:
            index = index[::-1]
        by_place.setdefault(tuple(index), []).append(number)
    places = sorted(by_place)
    chosen = places[:: -(-len(places) // _MOST_ROWS)]
    return [_Row(problem, evidence, place, by_place[place]) for place in chosen]


def _of_special_values(problem: Serving, evidence: Evidence, rows: list[_Row]) -> Cause | None:
    wrong, is_lse = evidence.wrong, evidence.output.name == "lse"
    if all(row.right.low >= row.right.high for row in rows):
        if is_lse:
            return None if problem.sinks else _EMPTY_LSE
        return _EMPTY_OUT
    if is_lse and np.allclose(wrong.got * math.log(2), wrong.reference, rtol=2**-7):
        return _BASE_2
    distribution = evidence.sample.call.distribution if evidence.sample else None
    if distribution == EVERY_CODE:
        return _MISREAD_CODES
    if distribution is None or np.isfinite(wrong.got).any():
        return _FINITE_MASK if distribution == PEAKS and _are_deep(problem, rows) else None
    if distribution == PEAKS and _are_far_beyond_the_cap(problem, rows):
        return _TANH_OVERFLOWS
    has_unused_slots = problem.page and all(row.keys < problem.pages_of_longest * problem.page for row in rows)
    # An unused slot spoils every head of its sequence, and the peaks leave some heads alone.
    if has_unused_slots and evidence.kind is Pass.SPECIAL and not is_lse and all(map(_Row.is_nan_in_every_head, rows)):
        return _NAN_FROM_UNUSED_SLOTS
    return _UNSTABLE if distribution == PEAKS else None


def _are_deep(problem: Serving, rows: list[_Row]) -> bool:
    tops = [row.logits_and_values(row.right)[0].max(initial=-math.inf) for row in _short_rows(problem, rows)]
    return bool(tops) and not problem.softcap and max(tops) < -DEPTH / 2


def _are_far_beyond_the_cap(problem: Serving, rows: list[_Row]) -> bool:
    """Whether each row has such a logit, and the cap is so low that no weight overflows or underflows."""
    if not 0 < problem.softcap < _HARMLESS_LOGIT:
        return False
    sizes = [abs(row.logits_and_values(row.right)[0]).max(initial=0) for row in _short_rows(problem, rows)]
    return bool(sizes) and min(sizes) > _OVERFLOWING_CAPS * problem.softcap


def _short_rows(problem: Serving, rows: list[_Row]) -> list[_Row]:
    """The rows whose sequences are short enough to be read back."""
    most_keys = min(_MOST_KEYS, _MOST_PAGES * (problem.page or _MOST_KEYS))
    return [row for row in rows if row.keys <= most_keys]


def _of_mistakes(problem: Serving, evidence: Evidence, rows: list[_Row]) -> Cause | None:
    rows, wrong = _short_rows(problem, rows), evidence.wrong
    numbers = [number for row in rows for number in row.wrong]
    if len(numbers) < _FEWEST_VALUES or not wrong.got.any():  # Any mistake that hides all keys would fit zeros.
        return None
    got, is_lse = wrong.got[numbers], evidence.output.name == "lse"
    features = [[0 if is_lse else evidence.output.unfold(wrong.positions[n])[-1] for n in row.wrong] for row in rows]
    width, error = (wrong.high - wrong.low)[numbers], abs(got - wrong.reference[numbers])
    # A wrong result may be far larger than the right one, and so may its rounding.
    room = np.minimum(width + 4 * problem.dtype.roundoff * abs(got), error / _NEARER)
    mistakes = [dict(_mistakes(problem, row)) for row in rows]
    for cause in mistakes[0]:
        guess = np.concatenate(
            [row.solve(own[cause])[at] for row, own, at in zip(rows, mistakes, features, strict=True)]
        )
        if (abs(got - guess) <= room).mean() >= _MOST:
            return cause
    if not problem.page or is_lse or evidence.kind is Pass.SPECIAL:
        return None
    is_far_beyond = any(abs(wrong.got[row.wrong]).max() > _FAR_BEYOND * row.largest_result() > 0 for row in rows)
    return _UNUSED_SLOTS if is_far_beyond else None


def _mistakes(problem: Serving, row: _Row) -> Iterator[tuple[Cause, _Reading]]:
    """The usual mistakes. Every row of a problem has the same ones, in the same order."""
    right, named = row.right, Cause.named
    if problem.window is not None:
        counts = f"; window={problem.window} means the query's own key and the {problem.window} before it"
        yield named("the window is one key too long", counts), right._replace(low=right.low - 1)
        shorter = max(right.low, row.position + (problem.causal != "1") * (row.keys - row.queries) - problem.window + 1)
        yield named("the window is one key too short", counts), right._replace(low=shorter)
    yield named("the last key that a query should see is left out"), right._replace(high=right.high - 1)
    yield named("the key after the last that a query should see is included"), right._replace(high=right.high + 1)
    if problem.page:
        whole = row.keys // problem.page * problem.page
        yield (
            named("the last, partial page is left out", "; round the number of pages up"),
            right._replace(high=min(right.high, whole)),
        )
        if problem.causal == "0" or problem.len == 1:
            yield (
                named("the unused slots of the last page are included", "; mask the keys from seqused_k on"),
                right._replace(high=-(-row.keys // problem.page) * problem.page),
            )
    if problem.causal == "end":
        yield (
            named("the causal mask aligns the first query with the first key", ", and causal=end aligns the last ones"),
            right._replace(high=min(row.position + 1, row.keys)),
        )
    yield (
        named("query head h reads head h % kv_heads of K and V", "; its own is h // (heads / kv_heads)"),
        right._replace(kv_head=row.head % problem.kv_heads),
    )
    yield named("the logits are not scaled", "; the factor is passed as `scale`"), right._replace(scale=1.0)
    if problem.softcap:
        yield named("the logits are not capped", "; the cap is passed as `softcap`"), right._replace(cap=0.0)
        yield (
            named("the logits are clamped to the cap", "; they should be cap·tanh(s/cap)"),
            right._replace(clamps=True),
        )
    if problem.sinks:
        yield named("the sink is left out of the softmax's denominator"), right._replace(sink=-math.inf)
    if problem.kv_dtype is not None:
        yield named("K is not multiplied by k_scale"), right._replace(k_scale=1.0)
        yield named("V is not multiplied by v_scale"), right._replace(v_scale=1.0)
        yield named("V is multiplied by k_scale", ", and not by v_scale"), right._replace(v_scale=right.k_scale)
