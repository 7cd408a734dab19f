"""Each backend calls one library, and does nothing else."""

from kernelproof.backends.base import Backend
from kernelproof.errors import SetupError, unknown


def load_backend(name: str) -> Backend:
    """`numpy`, `torch` or `FILE.py:FUNC`."""
    if name == "numpy":
        from kernelproof.backends import numpy_backend

        return Backend(name, "numpy", numpy_backend.kernel_for)
    if name == "torch":
        try:
            from kernelproof.backends import torch_backend
        except ImportError as error:
            raise SetupError(
                f"the backend 'torch' needs torch ({error}); install it with: pip install torch"
            ) from error
        return Backend(name, "torch", torch_backend.kernel_for)
    if ".py" in name:
        from kernelproof.backends.user_file import load_function

        kernel = load_function(name)
        return Backend(name, None, lambda problem: kernel)
    raise unknown("backend", name, ["numpy", "torch", "FILE.py:FUNC"])
