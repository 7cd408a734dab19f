"""The order in which `torch._scaled_mm` reads MX and NVFP4 scales on a GPU.

torch checks only how many scales there are. In any other order they would be taken, and give a wrong product.
"""

import re
from collections.abc import Callable

import torch
from torch import Tensor

from kernelproof.errors import Unsupported
from kernelproof.ops.matmul.problem import Matmul

Scales = tuple[Tensor, Tensor]
_SWIZZLED_SINCE = {"f4": (7, 13), "f8": (7, 14)}  # The builds for ROCm that read MX scales in tiles of 32x8.
_FIRST_WITH_BLOCK_SCALES = (10, 0)  # The compute capability.
_NAN = 0xFF  # In E8M0.


def block_scales_for_torch(problem: Matmul) -> Callable[[Tensor, Tensor], Scales] | None:
    """What gives the problem's scales the length that torch wants; None if they need nothing. Their order stays."""
    if problem.scale not in ("mx", "nvfp4"):
        return None
    wanted = _rocm_order(problem) if torch.version.hip else "128x4"
    if problem.swizzle != wanted:
        raise Unsupported(f"this build of torch reads {problem.scale} scales only with swizzle={wanted}")
    if not torch.version.hip:
        if torch.cuda.is_available() and torch.cuda.get_device_capability() < _FIRST_WITH_BLOCK_SCALES:
            # torch does not check this, and cuBLASLt reports an invalid value, which would count as a fault.
            raise Unsupported(f"cuBLASLt has {problem.scale} scales only from sm_100 on")
        return None
    blocks = problem.scalings[0].columns(problem.k)
    if wanted == "32x8":  # A problem pads the rows further than torch, and those come last.
        lengths = [_rounded_up(rows, 32) * _rounded_up(blocks, 8) for rows in (problem.m, problem.n)]
        return lambda a, b: (a.narrow(0, 0, lengths[0]), b.narrow(0, 0, lengths[1]))
    if blocks % 4:
        raise Unsupported("on ROCm, torch's MX scales need k to be a multiple of 128")
    return lambda a, b: (_with_padded_rows(a, problem.m, blocks), _with_padded_rows(b.t(), problem.n, blocks))


def _rocm_order(problem: Matmul) -> str:
    if problem.scale == "nvfp4":
        raise Unsupported("on ROCm, torch has no NVFP4")
    # Newer builds state ROCm's version apart from HIP's.
    version = getattr(torch.version, "rocm", None) or torch.version.hip
    release = tuple(map(int, re.findall(r"\d+", str(version))[:2]))
    return "32x8" if release >= _SWIZZLED_SINCE[problem.dtype.kind] else "none"


def _with_padded_rows(scales: Tensor, rows: int, blocks: int) -> Tensor:
    codes = scales.view(torch.uint8)
    padding = codes.new_full([_rounded_up(rows, 128) - rows, blocks], _NAN)
    return torch.cat([codes, padding]).view(torch.float8_e8m0fnu)


def _rounded_up(length: int, unit: int) -> int:
    return -(-length // unit) * unit
