"""The backend `cusparselt`: torch's own copy of cuSPARSELt, on torch's tensors."""

import ctypes
import functools
from collections.abc import Mapping

import torch
from torch import Tensor

from kernelproof.backends.base import Backend
from kernelproof.backends.blaslt.gemm import Gemm
from kernelproof.backends.blaslt.kernel import first_choice
from kernelproof.backends.blaslt.settings import Settings
from kernelproof.backends.sparselt.library import FILE, Handle, Library
from kernelproof.backends.sparselt.plan import Plan
from kernelproof.backends.sparselt.spmm import spmm_of
from kernelproof.errors import SetupError
from kernelproof.ops.base import Problem
from kernelproof.ops.variant import Variant


def load(name: str) -> Backend:
    settings = Settings(workspace_bytes=1 << 30).changed_by(name.partition(":")[2], takes_library=False)
    version = _open_library().version
    return Backend(
        name,
        "torch",
        functools.partial(_variant_for, settings),
        lacks_fnuz=True,
        versions={"cusparselt": version},
        remark=f"cuSPARSELt {version}",
    )


@functools.cache
def _open_library() -> Library:
    """torch has loaded its own copy by now, and the loader gives that one."""
    if torch.version.hip or not torch.cuda.is_available():
        raise SetupError(
            f"cuSPARSELt needs an NVIDIA GPU, and torch {torch.__version__} sees none; use another backend"
        )
    try:
        file = ctypes.CDLL(FILE)
    except OSError:
        raise SetupError(f"{FILE} cannot be loaded; install a build of torch for CUDA that comes with it") from None
    return Library(file)


@functools.cache
def _handle(gpu: int, thread: int) -> Handle:
    return Handle(_open_library())


def _variant_for(settings: Settings, problem: Problem, on_gpu: bool) -> Variant:
    if not on_gpu:
        raise SetupError("cuSPARSELt runs only on a GPU; leave --device cpu out")
    spmm, gpu = spmm_of(problem), torch.cuda.current_device()
    plans = [Plan(_handle(gpu, thread), spmm, settings.workspace_bytes) for thread in range(settings.threads)]
    return first_choice(plans, _beta_vector if spmm.has_beta_vector else None)


def _beta_vector(gemm: Gemm, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"beta_vector": torch.full_like(tensors["alpha_vector"], gemm.beta)}
