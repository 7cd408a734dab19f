"""Faults in narrow formats, scales, epilogues and variants, each planted in the NumPy kernel, after the plain ones."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from kernelproof.numerics.formats import E3M2, E4M3, E5M2_FNUZ, FORMATS
from kernelproof.ops.matmul import numpy_kernel, plain_mutants
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.mutation import Array, Kernel, Mutant, Planter, cut, misreading, mutant, solving, zeroing
from kernelproof.ops.variant import Variant

_SHAPE = "m=136,n=144,k=512,layout=nt"


def _spoiling(name: str, change: Kernel) -> Planter:
    def plant(problem: Matmul) -> Kernel:
        @functools.wraps(kernel := numpy_kernel.kernel(problem))
        def faulty(*operands: Array, **keywords: Any) -> object:
            found: Any = kernel(*operands, **keywords)
            return found | {name: np.asarray(change(found[name], keywords["out"]), found[name].dtype)}

        return faulty

    return plant


def _fourteen_bits(problem: Matmul) -> Kernel:
    def kernel(a: Array, b: Array) -> Array:
        total = np.zeros((problem.m, problem.n), np.float32)
        for part in plain_mutants.in_parts(a, b, 32):
            total = cut(total + part, 14)
        return total

    return kernel


def misplacing(kept: tuple[int, ...], taken_for: tuple[int, ...]) -> Planter:
    """Plant a 2:4 kernel that has the wrong indexes for the groups of one pattern."""

    def with_k_last(matrix: Array) -> Array:
        groups = matrix.reshape(-1, 4).copy()
        chosen = ((groups != 0) == np.isin(range(4), kept)).all(1)
        moved = np.zeros_like(groups[chosen])
        moved[:, taken_for] = groups[chosen][:, kept]
        groups[chosen] = moved
        return groups.reshape(matrix.shape)

    def plant(problem: Matmul) -> Kernel:
        if problem.sparse == "a":
            return misreading(numpy_kernel.kernel, a=with_k_last)(problem)
        return misreading(numpy_kernel.kernel, b=lambda b: with_k_last(b.swapaxes(-1, -2)).swapaxes(-1, -2))(problem)

    return plant


def _tuned(problem: Matmul) -> Variant:
    """A tuner would choose the first config, which is right."""
    others = [Variant(plain_mutants.pairwise, "tile 32"), Variant(plain_mutants.tiny_m, "tile 16")]
    return Variant(plain_mutants.product, discover=lambda most: ("tile 64", others))


def _formats() -> Iterator[tuple[str, str, str, Planter]]:
    def misread(**changes: Kernel) -> Planter:
        return misreading(numpy_kernel.kernel, **changes)

    def narrow(name: str, keys: str = "") -> str:
        return f"{_SHAPE},dtype={name},out=bf16,{keys}"

    yield from [
        ("F16", "FNUZ codes read as OCP", narrow("f8e4m3fnuz"), misread(a=lambda a: a.view(E4M3.dtype))),
        ("F16", "E4M3 clipped at FNUZ's 240", narrow("f8e4m3"), misread(a=lambda a: a.astype("f4").clip(-240, 240))),
        ("F16", "E5M2 B read as A's E4M3", narrow("f8e4m3", "dtype_b=f8e5m2"), misread(b=lambda b: b.view(E4M3.dtype))),
        ("F16", "E5M2's -0 read as FNUZ's NaN", narrow("f8e5m2"),
         misread(a=lambda a: np.where(a.view("u1") == 128, np.nan, a.astype("f4")))),
        ("F16", "E5M2 FNUZ subnormals lost", narrow("f8e5m2fnuz"),
         misread(b=lambda b: b.astype("f4") * (abs(b.astype("f4")) >= E5M2_FNUZ.smallest_normal))),
        ("F16", "E2M3 read as E3M2", narrow("f6e2m3", "scale=mx"), misread(a=lambda a: a.view(E3M2.dtype))),
        ("F16", "packed E3M2 loses a bit", narrow("f6e3m2", "scale=mx,pack=1"), misread(a=lambda a: a & 0xFE)),
        ("F16", "FP4 nibbles swapped", narrow("f4e2m1", "scale=mx,pack=1"), misread(a=lambda a: a >> 4 | a << 4)),
        ("F15", "one row's scale for all rows", narrow("f8e4m3", "scale=row"),
         misread(scale_a=lambda s: s[:1].repeat(len(s), 0))),
        ("F15", "split-K reuses the first scales", narrow("f8e4m3", "scale=1x128"),
         misread(scale_b=lambda s: np.tile(s[:2], (2, 1)))),
        ("F15", "128×128 scales transposed", narrow("f8e4m3", "scale=1x128,scale_b=128x128"),
         misread(scale_b=lambda s: s.T.reshape(s.shape))),
        ("F15", "NVFP4 scales taken for 32 terms", narrow("f4e2m1", "scale=nvfp4,pack=1"),
         misread(scale_a=lambda s: s[:, ::2].repeat(2, 1))),
        ("F15", "MX scales in another swizzle", "m=256,n=256,k=256,dtype=f8e4m3,out=bf16,scale=mx,swizzle=128x4",
         solving(numpy_kernel.kernel, swizzle="32x8")),
        ("F14", "FP8 output's scale ignored", f"{_SHAPE},dtype=f8e4m3,scale_d=1", misread(scale_d=np.ones_like)),
        ("F23", "FP8 output does not saturate", f"{_SHAPE},dtype=f8e4m3", solving(numpy_kernel.kernel, saturate="0")),
        ("F18", "fast accumulation, undeclared", "m=48,n=40,k=8192,dtype=f8e4m3,out=f32", _fourteen_bits),
    ]  # fmt: skip


def _faulty() -> Iterator[Mutant]:
    gelu, slope = f"{_SHAPE},bias=f32,act=gelu", f"{_SHAPE},dtype=bf16,act=relu,aux=bf16,backward=1,bias=f32,dbias=d"
    rows: list[tuple[str, str, str, Callable[[Any], Kernel | Variant]]] = [
        *_formats(),
        ("F14", "the bias misses the last column", gelu, misreading(numpy_kernel.kernel, bias=zeroing(-1))),
        ("F14", "GELU by tanh, for erf", gelu, solving(numpy_kernel.kernel, act="gelu_tanh")),
        ("F14", "aux taken after the activation", f"{gelu},dtype=bf16,aux=bf16", _spoiling("aux", lambda aux, d: d)),
        ("F14", "amax ignores negative values", f"{_SHAPE},amax=1", _spoiling("amax", lambda amax, d: d.max())),
        ("F2", "the bias gradient misses a row", slope, _spoiling("dbias", lambda sums, d: sums - d[-1].astype("f4"))),
        ("F16", "a wrong 2:4 index", f"{_SHAPE},dtype=f16,sparse=a", misplacing((1, 3), (1, 2))),
        ("F16", "a lone 2:4 value is misplaced", f"{_SHAPE},dtype=bf16,sparse=b", misplacing((3,), (2,))),
        ("F22", "one config of 3, when m < 16", "m=3,n=256,k=256,dtype=bf16", _tuned),
    ]
    return (mutant(kind, what, f"matmul:{keys}", plant) for kind, what, keys, plant in rows)


def _controls() -> Iterator[Mutant]:
    for name, fmt in FORMATS.items():
        if fmt.kind in ("f8", "f6", "f4"):
            yield mutant(
                "", f"{name} with MX scales", f"matmul:{_SHAPE},dtype={name},out=bf16,scale=mx", numpy_kernel.kernel
            )
    yield mutant("", "2:4 sparsity", f"matmul:{_SHAPE},dtype=f16,sparse=a", numpy_kernel.kernel)
    fast = "matmul:m=48,n=40,k=8192,dtype=f8e4m3,out=f32,fast_acc=1"
    yield mutant("", "fast accumulation, declared", fast, _fourteen_bits)


def mutants() -> Iterator[Mutant]:
    yield from plain_mutants.mutants()
    yield from _faulty()
    yield from _controls()
