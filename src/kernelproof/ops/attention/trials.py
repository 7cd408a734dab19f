"""The data of attention's calls. Batches, heads and queries are free axes, and keys keep their full length."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from kernelproof.numerics.formats import Floats
from kernelproof.ops.attention.reference import Bounded, Precision, Softmax
from kernelproof.ops.attention.rows import Rows
from kernelproof.ops.base import GRAD, Pass, Sampling
from kernelproof.ops.solved import Solved, calls, joined, twice, with_negation
from kernelproof.targets.blas import reference_threads

if TYPE_CHECKING:
    from kernelproof.ops.attention.problem import Attention

_QUERY_CODES, _FEATURE_CODES = 32, 16
_BUDGET = 1 << 19  # Elements of a small table, unless the fewest codes have more.
_FAR = 120.0  # exp of it overflows f32, and exp of its negative underflows.
EXTREME, NAN = "logits near -120 and 120, and peaked rows", "NaN"


def trials(problem: "Attention", sampling: Sampling) -> Iterator[Solved]:
    themes = [*[EXTREME] * (1 if problem.len >= 3 else 3), *[NAN] * (not problem.backward)]
    for number, trial in enumerate(calls(problem, problem.operands, sampling, themes)):
        with np.errstate(all="ignore"), reference_threads(1 if problem.kv_len < 1024 else None):
            _fill(problem, trial, number)
        yield trial


def _fill(problem: "Attention", trial: Solved, number: int) -> None:
    keys, group = problem.kv_len, problem.heads // problem.kv_heads
    size = max(keys, problem.len if problem.causal != "0" else 0) * max(problem.dim, problem.v_dim, _QUERY_CODES)
    free_axes = max(sum(length > 1 for length in (problem.batch, problem.kv_heads, group)), 1)
    most = min(max(round((_BUDGET / size) ** (1 / free_axes)), 3 if free_axes == 1 else 2), 16)
    (batches, b), (heads, h), (members, g) = (
        trial.coded(length, most) for length in (problem.batch, problem.kv_heads, group)
    )
    queries, c = trial.coded(problem.len, _QUERY_CODES)
    # V's features are free too, as long as nothing is summed over them.
    features, d = trial.coded(
        problem.v_dim, _FEATURE_CODES if size > _BUDGET // 4 and not problem.backward else problem.v_dim
    )
    query_heads = joined(heads, members, g)
    signed, signs = trial.signed(queries, c)
    rows = Rows.of(queries, c, signs, problem.reach)

    q, k = _queries_and_keys(problem, trial, (b, h, g, c), number)
    v, grad = trial.draw((b, h, 1, keys, d), problem.dtype), trial.draw((b, h, g, c, d), problem.dtype)
    mask = _mask(problem, trial, (b, h, g, c))

    def by_head(table: Floats) -> Floats:
        return table.reshape(table.shape[0], table.shape[1] * table.shape[2], *table.shape[3:])

    trial.put("q", [batches, query_heads, queries, None], by_head(q))
    trial.put("k", [batches, heads, None, None], by_head(k))
    trial.put("v", [batches, heads, None, features], by_head(v))
    trial.put(GRAD, [batches, query_heads, signed, features], by_head(with_negation(grad, -2)))
    maps = [
        each if letter in problem.mask_axes else None
        for letter, each in zip("bhq", (batches, query_heads, queries), strict=True)
    ]
    trial.put("mask", [*maps, None], by_head(mask == 0 if problem.mask == "bool" else mask))
    if not (b and c):
        for name in {"dk", "dv"} & set(trial.operands) if b else ():
            trial.expect(
                name,
                [np.zeros(length, np.int32) for length in trial.operands[name].seen(batched=True)[0]],
                *np.zeros((2, 1, 1, 1, 1)),
            )
        return

    solved = _solve(problem, trial, rows, (q, k, np.broadcast_to(mask, (b, h, *mask.shape[2:])), v, grad))
    by_row = None if problem.reach is not None else queries
    if not problem.backward:
        trial.expect("out", [batches, query_heads, by_row, features], *map(by_head, solved["out"]))
    if "q" in solved:
        value, bound = solved.pop("q")
        tables = (value * signs[:, None], bound) if by_row is None else (with_negation(value, -2), twice(bound, -2))
        trial.expect("dq", [batches, query_heads, None if by_row is None else signed, None], *map(by_head, tables))
    for name in {"k", "v"} & solved.keys():
        value, bound = solved.pop(name)
        last = features if name == "v" else None
        if problem.broadcast:
            trial.expect(f"d{name}", [batches, query_heads, None, last], by_head(value), by_head(bound))
            continue
        copies = np.bincount(members, minlength=g).astype(np.float64)
        total, squares = (
            np.einsum("g,bhgsd->bhsd", copies, value),
            np.einsum("g,bhgsd,bhgsd->bhsd", copies**2, bound, bound),
        )
        trial.expect(f"d{name}", [batches, heads, None, last], total, np.sqrt(squares))


def _solve(problem: "Attention", trial: Solved, rows: Rows, tables: tuple[Floats, ...]) -> dict[str, Bounded]:
    """One head at a time if they are large, which bounds the memory."""
    precision = Precision.of(problem, matrix_units=trial.sampling.matrix_units)
    lead = tables[0].shape[:2]
    large = max(problem.kv_len, len(rows.code)) * max(problem.dim, _QUERY_CODES) > _BUDGET // 8
    results: dict[str, Bounded] = {}
    for index in np.ndindex(lead) if large else [()]:
        q, k, mask, v, grad = (table[index] for table in tables)
        softmax = Softmax(q, k, mask, problem.scale, rows, precision)
        if problem.backward:
            found = softmax.gradients(v, grad, problem.differentiated)
        else:
            found = {"out": softmax.output(v, equal_weights=trial.kind is Pass.EXACT)}
        for name, (value, bound) in found.items():
            if name not in results:
                results[name] = np.empty((*lead, *value.shape[-3:])), np.empty((*lead, *value.shape[-3:]))
            results[name][0][index], results[name][1][index] = value, bound
    return results


def _queries_and_keys(
    problem: "Attention", trial: Solved, codes: tuple[int, ...], number: int
) -> tuple[Floats, Floats]:
    (b, h, _, c), dim, fmt, scale = codes, problem.dim, problem.dtype, problem.scale

    def gain(wanted: float) -> float:
        """The power of two that a query needs for its scaled product to be at least this."""
        return 2.0 ** min(max(math.ceil(math.log2(wanted / abs(scale))), -10), 10) if scale else 1.0

    if trial.kind is Pass.EXACT:
        # Keys fall into groups with orthogonal codes, and a query weighs one group evenly and the others not at all.
        width = 1 << dim.bit_length() - 1
        count = max(min(width, c, problem.kv_len), 1)
        book = np.ones((count, dim))
        book[:, :width] -= 2 * (np.bitwise_count(trial.rng.permutation(width)[:count, None] & np.arange(width)) % 2)
        k = book[
            trial.rng.permuted(np.broadcast_to(np.arange(problem.kv_len) % count, (b, h, 1, problem.kv_len)), axis=-1)
        ]
        q = book[trial.rng.permuted(np.broadcast_to(np.arange(c) % count, codes), axis=-1)]
        q[..., width:] = 0
        return q * math.copysign(gain(32 / width), scale), k
    q, k = trial.draw((*codes, dim), fmt) * gain(dim**-0.5), trial.draw((b, h, 1, problem.kv_len, dim), fmt)
    if trial.theme == NAN:
        q[:1, :1, :1, :1, -1] = np.nan
    elif trial.theme == EXTREME and scale:
        kinds = (number + np.arange(c)) % 3
        q[..., kinds == 2, :] *= 4
        if _rounds_logits(problem):  # At this size, that would leave nothing to check of unequal ones.
            q[..., kinds != 2, :] = 0
        # One feature shifts all the logits of a query.
        k[..., 0] = 8
        q[..., 0] = np.clip(np.array([-_FAR, _FAR, 0])[kinds] / (8 * scale), -(2**12), 2**12)
    return fmt.round(q), k


def _rounds_logits(problem: "Attention") -> bool:
    return problem.logits.itemsize == 2


def _mask(problem: "Attention", trial: Solved, codes: tuple[int, ...]) -> Floats:
    """To be added to the logits."""
    if problem.mask == "none":
        return np.zeros((1, 1, 1, 1, 1))
    shape = (
        *(count if letter in problem.mask_axes else 1 for letter, count in zip("bhhq", codes, strict=True)),
        problem.kv_len,
    )
    is_plain = trial.kind is Pass.EXACT or (trial.theme == EXTREME and _rounds_logits(problem))
    mask = trial.draw(shape, problem.dtype) * (problem.mask == "add" and not is_plain)
    share = trial.rng.choice([0, 0.1, 0.5, 0.9] if math.prod(shape[:-1]) > 4 else [0.3], (*shape[:-1], 1))
    hidden = trial.rng.random(shape) < share
    # Each query keeps a key. Where that need not be the first, whole tiles of keys may come before it.
    kept = trial.rng.integers(problem.kv_len if problem.reach is None else 1, size=(*shape[:-1], 1))
    hidden |= (share > 0.6) & (np.arange(problem.kv_len) < kept)
    np.put_along_axis(hidden, kept, False, axis=-1)
    if problem.masked_rows and shape[-2] > 1:
        hidden[..., -1, :] = True
    return np.where(hidden, -np.inf, mask + 0.0)
