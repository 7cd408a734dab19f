"""Serving attention in torch: FlashAttention's kernel where it applies, and otherwise flex attention."""

import torch

from kernelproof.errors import Unsupported
from kernelproof.ops.attention import SDPA_BACKENDS
from kernelproof.ops.attention.serving.problem import Serving
from kernelproof.ops.torch_call import Allowed, Forward, Quoted, TorchCall

_MOST_LOGITS = 2**29  # Unless it is compiled, flex attention holds them all, several times over.
_MOST_GATHERED = 2**33  # Elements of K, which is copied for each sequence, and again in f32 for each head.
_FLASH_PAGE, _FLASH_DIM, _FLASH_ALIGNMENT = 256, 256, 8


def torch_call(problem: Serving, on_gpu: bool) -> TorchCall:
    refusals = {name: f"torch's {name} attention has no {problem.features[0]}" for name in SDPA_BACKENDS}
    if (reason := _why_not_flash(problem, on_gpu)) is None:
        del refusals["flash"]
        return TorchCall(flash_forward(problem), checks_arguments=True, refusals=refusals)
    refusals["flash"] = f"torch's flash attention {reason}"
    if problem.batch * problem.heads * problem.len * problem.kv_len > _MOST_LOGITS:
        raise Unsupported(f"{refusals['flash']}, and flex attention would hold over 2^29 logits")
    if problem.batch * problem.kv_heads * problem.kv_len * problem.dim > _MOST_GATHERED:
        raise Unsupported(f"{refusals['flash']}, and flex attention would need a copy of over 2^33 elements of K")
    on_cpu = "" if on_gpu else "inductor compiles this call of flex attention only for a GPU"
    return TorchCall(
        _padded(problem, uses_flex=True), Allowed(tf32=problem.tf32), refusals=refusals, inductor_refusal=on_cpu
    )


def reference(problem: Serving) -> Forward:
    return _padded(problem, uses_flex=False)


def flash_forward(problem: Serving) -> Forward:
    settings = {"longest": (problem.len, problem.kv_len), "causal": problem.causal != "0", "scale": problem.scale}
    return Quoted(flash_attention, settings | {"window": problem.window, "lse": problem.lse})


def _padded(problem: Serving, *, uses_flex: bool) -> Forward:
    names = ("causal", "scale", "window", "softcap", "lse")
    settings = {name: problem.values[name] for name in names}
    return Quoted(padded_attention, settings | {"longest": (problem.len, problem.kv_len), "uses_flex": uses_flex})


def _why_not_flash(problem: Serving, on_gpu: bool) -> str | None:
    operands = [problem.operands[name] for name in problem.positional]
    steps = [step for spec in operands for step in (spec.offset, *spec.strides[:-1])]
    are_aligned = all(spec.strides[-1] == 1 for spec in operands) and not any(step % _FLASH_ALIGNMENT for step in steps)
    has_same_diagonal = all(queries == keys for queries, keys in problem.lengths)
    has_pages = "block_table" in str(torch.ops.aten._flash_attention_forward.default._schema)
    is_dim_usual = problem.dim == problem.v_dim <= _FLASH_DIM and not problem.dim % _FLASH_ALIGNMENT
    conditions = {
        "takes no softcap, sinks or kv_dtype": not (problem.softcap or problem.sinks or problem.kv_dtype),
        "takes these keys only on a GPU": on_gpu,
        "needs f16 or bf16": problem.dtype.itemsize == 2,
        "needs one dim for Q and V, which is a multiple of 8 up to 256": is_dim_usual,
        "needs contiguous features, aligned to 16 bytes": are_aligned,
        "aligns a causal mask with the last key": problem.causal != "1" or has_same_diagonal,
        f"takes no pages in version {torch.__version__}": has_pages or not problem.page,
        "takes pages only with varlen=1, and of a multiple of 256": not problem.page
        or (problem.varlen and not problem.page % _FLASH_PAGE),
    }
    return next((reason for reason, holds in conditions.items() if not holds), None)


def flash_attention(
    t: dict[str, torch.Tensor], longest: tuple[int, int], causal: bool, scale: float, window: int | None, lse: bool
) -> dict[str, torch.Tensor]:
    is_packed = "cu_seqlens_q" in t
    q, k, v = (t[name] if is_packed else t[name].transpose(1, 2) for name in "qkv")
    further: dict[str, object] = {name: t[name] for name in ("seqused_k", "block_table") if name in t}
    if window is not None:
        further |= {"window_size_left": window, "window_size_right": 0 if causal else -1}
    starts = t.get("cu_seqlens_q"), t.get("cu_seqlens_k", t.get("cu_seqlens_q"))  # With pages, only seqused_k counts.
    out, sums, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, *starts, *longest, 0.0, causal, False, scale=scale, **further
    )
    out = out if is_packed else out.transpose(1, 2)
    return {"out": out, "lse": sums} if lse else {"out": out}


def padded_attention(
    t: dict[str, torch.Tensor],
    longest: tuple[int, int],
    causal: str,
    scale: float,
    window: int | None,
    softcap: float,
    lse: bool,
    uses_flex: bool,
) -> dict[str, torch.Tensor]:
    """Gather the sequences into a padded batch, and hide what no query may see."""
    from torch.nn.attention import flex_attention as flex

    def gathered(name: str, side: str, length: int) -> tuple[torch.Tensor, torch.Tensor]:
        operand, position = t[name], torch.arange(length, device=t[name].device)
        if name != "q" and "block_table" in t:
            lengths, pages = t["seqused_k"].long(), t["block_table"].long()
            operand = operand[pages[:, position // operand.shape[1]], position % operand.shape[1]]
        elif f"cu_seqlens_{side}" in t:
            starts = t[f"cu_seqlens_{side}"].long()
            lengths, operand = starts.diff(), operand[(starts[:-1, None] + position).clamp(max=len(operand) - 1)]
        else:
            lengths, operand = torch.full((len(operand),), length, device=operand.device), operand.transpose(1, 2)
        if f"{name}_scale" in t:
            operand = operand.float() * t[f"{name}_scale"]
        operand = torch.where((position < lengths[:, None])[..., None, None], operand.to(t["q"].dtype), 0)
        return operand.transpose(1, 2), lengths

    (q, queries), (k, keys) = gathered("q", "q", longest[0]), gathered("k", "k", longest[1])
    v, shift = gathered("v", "k", longest[1])[0], (keys - queries) * (causal != "1")

    def is_seen(batch: torch.Tensor, head: object, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        back, seen = query + shift[batch] - key, key < keys[batch]
        seen = seen if causal == "0" else seen & (back >= 0)
        return seen if window is None else seen & (back <= window)

    def capped(logit: torch.Tensor, *_: object) -> torch.Tensor:
        return softcap * torch.tanh(logit / softcap) if softcap else logit

    if uses_flex:
        mask = flex.create_block_mask(is_seen, len(q), None, *longest, device=q.device)
        wanted = flex.AuxRequest(lse=lse or "sinks" in t)
        out, further = flex.flex_attention(q, k, v, capped, mask, scale, enable_gqa=True, return_aux=wanted)
        sums = out if further.lse is None else further.lse  # Unless it was asked for, it is never used.
    else:
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        batch, query, key = (torch.arange(length, device=q.device) for length in (len(q), *longest))
        seen = is_seen(batch[:, None, None, None], None, query[:, None], key)
        logits = torch.where(seen, capped(q @ k.mT * scale), -torch.inf)
        out, sums = torch.where(seen, logits.softmax(-1), 0) @ v, logits.logsumexp(-1)
    if "sinks" in t:
        sinks = t["sinks"][:, None].to(sums.dtype)
        out, sums = (out * torch.sigmoid(sums - sinks)[..., None]).to(q.dtype), torch.logaddexp(sums, sinks)
    if "cu_seqlens_q" in t:
        starts, token = t["cu_seqlens_q"].long(), torch.arange(len(t["q"]), device=q.device)
        sequence = torch.searchsorted(starts, token, right=True) - 1
        out, sums = (each[sequence, :, token - starts[sequence]] for each in (out, sums))
        sums = sums.transpose(0, 1)
    return {"out": out, "lse": sums} if lse else {"out": out}
