"""A matmul with integer weights in torch. The weights are put into torch's own layout within each call."""

import torch

from kernelproof.errors import Unsupported
from kernelproof.numerics.formats import BF16
from kernelproof.ops.torch_call import Allowed, Forward, Quoted, TorchCall
from kernelproof.ops.weight_only_matmul.problem import WeightOnlyMatmul


def torch_call(problem: WeightOnlyMatmul, on_gpu: bool) -> TorchCall:
    if problem.out is not problem.dtype:
        raise Unsupported("with integer weights, torch's output has the type of A")
    allowed = Allowed.by(problem.arithmetic)
    if problem.dtype_b.bits == 8:
        if problem.scale_b != "row" or problem.zeros_b:
            raise Unsupported("torch's _weight_int8pack_mm takes one scale for each column, and no zero points")
        return TorchCall(Quoted(int8_mm, {}), allowed, checks_arguments=True)
    group, tile = problem.group_length, 8 if on_gpu and not torch.version.hip else 16
    if problem.scale_b == "none" or group not in (32, 64, 128, 256) or problem.k % group or not problem.k:
        raise Unsupported("torch's int4 matmul takes whole groups of 32, 64, 128 or 256")
    if problem.n % tile or not problem.n:
        raise Unsupported(f"torch's int4 matmul needs n to be a multiple of {tile}")
    if on_gpu and problem.dtype is not BF16:
        raise Unsupported("on a GPU, torch's int4 matmul takes only bf16")
    if on_gpu and problem.n * problem.k >= 2**32:
        raise Unsupported("on a GPU, torch packs only fewer than 2^32 int4 weights")
    settings = {"packed": problem.pack, "least": problem.dtype_b.least, "group": group, "on_gpu": on_gpu}
    return TorchCall(Quoted(int4_mm, settings), allowed, checks_arguments=True)


def int8_mm(t: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    a, weights, scales = t["a"].contiguous(), t["b"].t().contiguous(), t["scale_b"][0].contiguous()
    return {"out": torch._weight_int8pack_mm(a, weights, scales)}


def int4_mm(t: dict[str, torch.Tensor], packed: bool, least: int, group: int, on_gpu: bool) -> dict[str, torch.Tensor]:
    a, q, scales = t["a"].contiguous(), t["b"].t().to(torch.uint8), t["scale_b"]
    if packed:
        q = torch.stack([q, q >> 4], -1).flatten(1)
    q = ((q & 15) ^ -least).contiguous()  # From 0 to 15. torch takes the weight to be (q - 8) * scale + addend.
    addends = (least + 8 - t["zeros_b"].to(scales.dtype)) * scales if "zeros_b" in t else torch.zeros_like(scales)
    both = torch.stack([scales, addends], -1).contiguous()
    if not on_gpu:
        weights = torch._convert_weight_to_int4pack_for_cpu(q.int(), 1)
        return {"out": torch._weight_int4pack_mm_for_cpu(a, weights, group, both)}
    inner_tiles = 8 if a.shape[1] % 128 == 0 else 4 if a.shape[1] % 64 == 0 else 2
    weights = torch._convert_weight_to_int4pack(q[:, ::2] << 4 | q[:, 1::2], inner_tiles)
    return {"out": torch._weight_int4pack_mm(a, weights, group, both)}


def reference(problem: WeightOnlyMatmul) -> Forward:
    return Quoted(
        dequantised_mm, {"packed": problem.pack, "middle": problem.dtype_b.middle, "group": problem.group_length}
    )


def dequantised_mm(t: dict[str, torch.Tensor], packed: bool, middle: int, group: int) -> dict[str, torch.Tensor]:
    q, of_term = t["b"].long(), torch.arange(t["a"].shape[1]) // group
    if packed:
        q = torch.stack([q & 15, q >> 4], 1).flatten(0, 1)
        q = q if middle else (q ^ 8) - 8
    weights = (q - (t["zeros_b"].long()[of_term] if "zeros_b" in t else middle)).double()
    return {"out": t["a"] @ (weights * t["scale_b"][of_term] if "scale_b" in t else weights)}
