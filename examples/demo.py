"""Check NumPy's matmul, then find a planted fault."""

import sys
import time

import numpy as np
from kernels import tiled_with_bug

import kernelproof

REAL = [
    "matmul:m=4095,n=4095,k=1000,dtype=f32",
    "matmul:m=257,n=129,k=32769,dtype=f64,layout=nt",
    "matmul:m=65,n=33,k=129,dtype=f16,batch=7,lda=+3,offset_b=1",
]


def numpy_matmul(a, b, out):
    np.matmul(a, b, out=out)


def main():
    print("NumPy's own matmul:\n")
    verdicts = []
    for problem in REAL:
        started = time.perf_counter()
        verdicts.append(kernelproof.check(numpy_matmul, problem))
        print(f"{verdicts[-1]} ({time.perf_counter() - started:.1f} s)")

    print("\nA tiled kernel with a planted fault:\n")
    planted = kernelproof.check(tiled_with_bug, REAL[0])
    print(planted)
    return 0 if all(verdicts) and not planted.passed else 1


if __name__ == "__main__":
    sys.exit(main())
