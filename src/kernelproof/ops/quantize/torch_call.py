"""Quantisation in plain torch operations, as libraries write it for `torch.compile` to fuse."""

import torch

from kernelproof.errors import Unsupported
from kernelproof.ops.quantize.problem import Quantize
from kernelproof.ops.torch_call import Forward, Quoted, TorchCall


def torch_call(problem: Quantize, on_gpu: bool) -> TorchCall:
    return TorchCall(reference(problem))


def reference(problem: Quantize) -> Forward:
    if problem.is_packed:
        raise Unsupported(f"torch has no cast to {problem.out}")
    settings = {
        "block": problem.block,
        "dtype": getattr(torch, problem.out.array_name),
        "largest": problem.out.largest,
        "top": problem.top_exponent,
        "exponent": problem.exponent,
        "mode": problem.scale,
    }
    return Quoted(quantize, settings)


def quantize(
    t: dict[str, torch.Tensor],
    block: tuple[int, int],
    dtype: torch.dtype,
    largest: float,
    top: int,
    exponent: str,
    mode: str,
) -> dict[str, torch.Tensor]:
    (rows, cols), (height, width) = t["x"].shape, block
    down, across = -(-rows // height), -(-cols // width)
    x = t["x"].to(torch.promote_types(t["x"].dtype, torch.float32))
    x = torch.nn.functional.pad(x, (0, across * width - cols, 0, down * height - rows))
    x = x.reshape(down, height, across, width)
    amax = x.abs().amax((1, 3), keepdim=True)
    amax = torch.where(amax == 0, 1.0, amax)
    scale = (amax / largest).float()
    if exponent != "none":
        fraction, power = torch.frexp(amax)
        if exponent == "up":
            power = power + (fraction * 2.0 ** (top + 1) > largest).int()
        biased = torch.where(amax.isfinite(), power + (126 - top), 255)
        scale = (biased << 23).view(torch.float32)
    out = (x / scale).clamp(-largest, largest).reshape(down * height, across * width)[:rows, :cols]
    out = (out if dtype.is_floating_point else out.round()).to(dtype)
    scale = biased.to(torch.uint8) if mode == "mx" else scale
    return {"out": out, "scale": scale.reshape((1,) if mode == "tensor" else (down, across))}
