"""NumPy, and through it the BLAS that NumPy was built with. Each operation has a plain kernel written in it."""

from collections.abc import Callable
from typing import Any

from kernelproof.backends.base import Kernel
from kernelproof.errors import Unsupported
from kernelproof.ops.attention import plain as attention
from kernelproof.ops.attention.problem import Attention
from kernelproof.ops.base import Problem
from kernelproof.ops.conv import plain as conv
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.matmul import plain as matmul
from kernelproof.ops.matmul.grouped import GroupedMatmul
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.norm import plain as norm
from kernelproof.ops.norm.problem import Norm

_KERNELS: dict[type, Callable[[Any], Kernel]] = {
    Matmul: matmul.kernel,
    GroupedMatmul: matmul.grouped_kernel,
    Attention: attention.kernel,
    Conv: conv.kernel,
    Norm: norm.kernel,
}


def kernel_for(problem: Problem) -> Kernel:
    if problem.is_defined:
        raise Unsupported("the numpy backend has only the built-in operations")
    return next(make(problem) for kind, make in _KERNELS.items() if isinstance(problem, kind))
