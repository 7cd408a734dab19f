"""Each backend calls one library, and does nothing else."""

import functools
import os
import sys
from types import ModuleType

from kernelproof.backends.base import Backend
from kernelproof.errors import Unsupported, import_needing, unknown
from kernelproof.ops.attention import SDPA_BACKENDS
from kernelproof.ops.base import Problem
from kernelproof.ops.domains import Hint
from kernelproof.ops.variant import Variant
from kernelproof.targets.detect import has_gpu_driver

_BLAS_LIBRARIES = {
    "cublaslt": "blaslt.cublas_backend",
    "hipblaslt": "blaslt.hip_backend",
    "cusparselt": "sparselt.backend",
}
_NAMES = (
    "numpy",
    "torch",
    *(f"torch:{name}" for name in SDPA_BACKENDS),
    "torch-compile",
    "torch-autotune",
    "triton",
    *_BLAS_LIBRARIES,
)


def check_backend_name(name: str) -> None:
    if name not in _NAMES and name.partition(":")[0] not in ("torch-compile", *_BLAS_LIBRARIES) and ".py" not in name:
        raise unknown("backend", name, [*_NAMES, "torch-compile:COMPILER", "FILE.py:FUNC"])


def load_backend(name: str) -> Backend:
    check_backend_name(name)
    library, _, detail = name.partition(":")
    if name == "numpy":
        return Backend(name, "numpy", _numpy_variant)
    if library == "torch" and name in _NAMES:
        eager, source = _module(name, "pytorch.eager").variant_for, _module(name, "pytorch.transcript").kernel_source
        return Backend(
            name,
            "torch",
            functools.partial(eager, attention=detail),
            lambda problem, on_gpu, output, variant: source(problem, on_gpu, output, detail or variant),
        )
    if library == "torch-compile" or name == "torch-autotune":
        module = _module(name, "pytorch.compiled")
        compiler = module.find_compiler(detail or "inductor")
        autotune = library != "torch-compile"
        settings = 'mode="max-autotune-no-cudagraphs"' if autotune else f"backend={detail or 'inductor'!r}"
        return Backend(
            name,
            "torch",
            functools.partial(module.variant_for, compiler, autotune=autotune),
            functools.partial(_module(name, "pytorch.transcript").kernel_source, compile=settings),
        )
    if name == "triton":
        if not has_gpu_driver():
            os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads it on import, and torch may import it.
        return Backend(name, "torch", _module(name, "triton_matmul").variant_for)
    if library in _BLAS_LIBRARIES:
        backend: Backend = _module(name, _BLAS_LIBRARIES[library]).load(name)
        return backend
    from kernelproof.backends.user_file import load_function

    variant = load_function(name)
    return Backend(name, None, lambda problem, on_gpu: variant)


def search_hints(backend: str) -> dict[str, dict[str, Hint]]:
    """For a backend that takes few problems, its operations, and the hints that replace theirs in a search."""
    if backend.partition(":")[0] != "cusparselt":
        return {}
    from kernelproof.backends.sparselt.hints import hints

    return hints()


def with_autotune_configs(first: Variant) -> Variant:
    """Make a variant of each Triton config that a kernel launches, unless it has variants or Triton is not loaded."""
    if first.discover is not None or "triton.runtime.autotuner" not in sys.modules:
        return first
    from kernelproof.backends.autotune import Configs

    return Configs(first).variant()


def reference_source(problem: Problem, output: str) -> str:
    """Python text that computes an output with plain torch calls, or nothing."""
    return str(_module("torch", "pytorch.transcript").reference_source(problem, output))


def _numpy_variant(problem: Problem, on_gpu: bool) -> Variant:
    """NumPy, and through it the BLAS that NumPy was built with."""
    if problem.op.numpy_kernel is None:
        raise Unsupported("the numpy backend has only the built-in operations")
    return Variant(problem.op.numpy_kernel(problem))


def _module(backend: str, name: str) -> ModuleType:
    return import_needing(f"{__name__}.{name}", f"the backend {backend!r}")
