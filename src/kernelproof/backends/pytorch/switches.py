"""Set torch's global switches to what a problem declares."""

import contextlib
import functools
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernelproof.ops.attention import SDPA_BACKENDS
from kernelproof.ops.torch_call import Allowed

# Since torch 2.9 each `allow_tf32` has newer twins, and reading it raises while they disagree with it.
_TF32_TWINS = {
    "cuda.matmul.allow_tf32": ("cuda.matmul",),
    "cudnn.allow_tf32": ("cudnn.conv", "cudnn.rnn"),
}


def environment_for(*, on_gpu: bool) -> dict[str, str]:
    """The variables without which torch on ROCm would run another kernel than the problem names."""
    if not (on_gpu and torch.version.hip):
        return {}
    return {
        "PYTORCH_MIOPEN_SUGGEST_NHWC": "1",  # Otherwise channels-last tensors are copied to NCHW for MIOpen.
        "HIPBLASLT_ALLOW_TF32": "1",  # Otherwise torch 2.8 and 2.9 ignore `allow_tf32`.
        # Otherwise gfx90a computes the gradients of f16 convolutions and matmuls from inputs cut to bf16.
        "MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL": "0",
        "ROCBLAS_INTERNAL_FP16_ALT_IMPL": "0",
    }


def switches_for(allowed: Allowed, *, on_gpu: bool) -> dict[str, bool]:
    """The value of each switch, by its name below `torch.backends`."""
    if not on_gpu:
        return {} if allowed.flushing_bf16 else {"mkldnn.enabled": False}
    return {
        "cuda.matmul.allow_tf32": allowed.tf32,
        "cudnn.allow_tf32": allowed.tf32,
        "cuda.matmul.allow_fp16_accumulation": allowed.f16_accumulation,
        "cuda.matmul.allow_fp16_reduced_precision_reduction": allowed.narrow_partials,
        "cuda.matmul.allow_bf16_reduced_precision_reduction": allowed.narrow_partials,
    }


@contextlib.contextmanager
def switched(allowed: Allowed, *, on_gpu: bool, attention: str = "") -> Iterator[None]:
    """Set the problem's switches and environment variables, and put them back afterwards."""
    with contextlib.ExitStack() as restore:
        for name, text in environment_for(on_gpu=on_gpu).items():
            if name in os.environ:
                restore.callback(os.environ.__setitem__, name, os.environ[name])
            else:
                restore.callback(os.environ.pop, name)
            os.environ[name] = text
        for path, value in switches_for(allowed, on_gpu=on_gpu).items():
            parent, _, name = path.rpartition(".")
            owner = _backend(parent)
            if path in _TF32_TWINS and hasattr(torch.backends, "fp32_precision"):
                restore.enter_context(_tf32(owner, list(map(_backend, _TF32_TWINS[path])), allowed=value))
                continue
            restore.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        if attention:
            restore.enter_context(sdpa_kernel(getattr(SDPBackend, SDPA_BACKENDS[attention])))
        yield


def _backend(path: str) -> Any:
    return functools.reduce(getattr, path.split("."), torch.backends)


@contextlib.contextmanager
def _tf32(owner: Any, twins: list[Any], *, allowed: bool) -> Iterator[None]:
    """Set `allow_tf32` and its twins alike, whichever of them the caller has used."""
    precisions = [twin.fp32_precision for twin in twins]
    try:
        was_allowed = owner.allow_tf32
    except RuntimeError:  # It disagrees with at least one twin.
        was_allowed = any(precision != "tf32" for precision in precisions)
    owner.allow_tf32 = allowed
    for twin in twins:
        twin.fp32_precision = "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        owner.allow_tf32 = was_allowed
        for twin, precision in zip(twins, precisions, strict=True):
            twin.fp32_precision = "none"  # It then inherits, and reads as what it inherits.
            if twin.fp32_precision != precision:
                twin.fp32_precision = precision
