"""NumPy, and through it the BLAS that NumPy was built with. Each operation has a plain kernel written in it."""

from kernelproof.backends.base import Kernel
from kernelproof.errors import Unsupported
from kernelproof.ops import parts_of
from kernelproof.ops.base import Problem


def kernel_for(problem: Problem) -> Kernel:
    if problem.is_defined:
        raise Unsupported("the numpy backend has only the built-in operations")
    kernel: Kernel = parts_of(type(problem), "plain")[0].kernel(problem)
    return kernel
