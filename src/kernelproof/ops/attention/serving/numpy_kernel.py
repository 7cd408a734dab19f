"""A correct serving attention in NumPy, one sequence at a time, in any design of online softmax."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kernelproof.ops.attention.numpy_kernel import Array
from kernelproof.ops.attention.online_kernel import Design, OnlineSoftmax
from kernelproof.ops.attention.serving.problem import Serving

_ONE_BLOCK = Design(block=2**62)


def hiding(logits: Array, is_seen: Array) -> Array:
    return np.where(is_seen, logits, -np.inf)


def kernel(
    problem: Serving,
    design: Design = _ONE_BLOCK,
    tanh: Callable[[Array], Array] = np.tanh,
    hide: Callable[[Array, Array], Array] = hiding,
) -> Callable[..., object]:
    """Return a correct kernel for a problem. A fault can be planted through `design`, `tanh` or `hide`."""
    softmax = OnlineSoftmax(problem, design)
    working, unit = softmax.working, softmax.unit

    def attend(q: Array, k: Array, v: Array, given: dict[str, Any]) -> tuple[Array, Array]:
        """One sequence, whose operands are [head, position, feature]."""
        (heads, queries, _), keys, group = q.shape, k.shape[1], q.shape[0] // k.shape[0]
        sinks = (given["sinks"].astype(working) * working(unit))[:, None, None] if "sinks" in given else None
        if not keys:  # One hidden key stands for none.
            k, v = (np.zeros((len(each), 1, each.shape[2]), each.dtype) for each in (k, v))
        k = (k.astype(working) * given.get("k_scale", 1)).repeat(group, 0)
        v = (v.astype(working) * given.get("v_scale", 1)).repeat(group, 0)
        logits = q.astype(working) @ k.swapaxes(1, 2) * working(given["scale"])
        if cap := given.get("softcap"):
            logits = tanh(logits / working(cap)) * working(cap)
        position = np.arange(k.shape[1])
        back = np.arange(queries)[:, None] + (0 if given["causal"] is True else keys - queries) - position
        is_seen = (position < keys) & ((back >= 0) | (not given["causal"])) & (back <= given.get("window", np.inf))
        out, lse = softmax.solve(hide(logits, is_seen) * working(unit), v, sinks)
        return out, lse.reshape(heads, queries) / working(unit)

    @np.errstate(all="ignore")
    def attention(q: Array, k: Array, v: Array, **given: Any) -> object:
        solved = []
        for number in range(len(given["cu_seqlens_q"]) - 1 if problem.varlen else len(q)):
            keys, values = (_sequence(each, "k", number, given) for each in (k, v))
            solved.append(attend(_sequence(q, "q", number, given), keys, values, given))
        outs, sums = zip(*solved, strict=True)
        if problem.varlen:
            out, lse = np.concatenate(outs, 1).swapaxes(0, 1), np.concatenate(sums, 1)
        else:
            out, lse = np.stack(outs), np.stack(sums)
        out = design.finishing(out).astype(q.dtype)
        return (out, lse) if problem.lse else out

    return attention


def _sequence(operand: Array, side: str, number: int, given: dict[str, Any]) -> Array:
    """One sequence's part of Q (side q), or of K or V (side k), as [head, position, feature]."""
    if side == "k" and "block_table" in given:
        pages: Array = operand[given["block_table"][number]]
        return pages.reshape(-1, *operand.shape[2:])[: given["seqused_k"][number]].swapaxes(0, 1)
    if (starts := given.get(f"cu_seqlens_{side}")) is not None:
        return operand[starts[number] : starts[number + 1]].swapaxes(0, 1)
    return np.asarray(operand[number])
