"""Kernels of Liger-Kernel 0.8.7 as defined problems. Run alone, it checks each in three types.

python benchmarks/liger.py [NAME...] [--edges]
TRITON_INTERPRET=1 python benchmarks/liger.py --device cpu --rows 9 --cols 1030
"""

import argparse
import collections

import torch
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.layer_norm import LigerLayerNormFunction
from liger_kernel.ops.relu_squared import LigerReLUSquaredFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerRopeFunction
from liger_kernel.ops.softmax import LigerSoftmaxFunction
from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch.nn import functional

import kernelproof

MATRIX, VECTOR, EPS = "bf16[rows,cols]", "bf16[cols]", 1e-6


def define(reference, inputs, *, backward=True, clobbers=()):
    sizes = {"rows": 4099, "cols": 4104}
    return kernelproof.define(reference, inputs=inputs, sizes=sizes, free="rows", backward=backward, clobbers=clobbers)


def llama_norm(x, w):
    return w * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def wide_layer_norm(x, w, b):
    return functional.layer_norm(x.float(), w.shape, w.float(), b.float(), EPS).to(x.dtype)


def rotate(q, k, cos, sin):
    halves = [each.chunk(2, dim=-1) for each in (q, k)]
    return [torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1) for a, b in halves]


def liger_rope(q, k, cos, sin):
    return LigerRopeFunction.apply(q, k, cos.repeat(1, 2)[None], sin.repeat(1, 2)[None])


def liger_cross_entropy(logits, target):
    return LigerCrossEntropyFunction.apply(logits, target, None, -100, 0.0, 0.0, "none")[0]


GATED, ANGLES = {"a": MATRIX, "b": MATRIX}, dict.fromkeys(("cos", "sin"), "bf16[rows,half] -1..1")
KERNELS = {
    "swiglu": (LigerSiLUMulFunction.apply, define(lambda a, b: functional.silu(a) * b, GATED, clobbers=["a", "b"])),
    "geglu": (
        LigerGELUMulFunction.apply,
        define(lambda a, b: functional.gelu(a, approximate="tanh") * b, GATED, clobbers=["a", "b"]),
    ),
    "relu_squared": (LigerReLUSquaredFunction.apply, define(lambda x: torch.relu(x) ** 2, {"x": MATRIX})),
    "softmax": (LigerSoftmaxFunction.apply, define(lambda x: x.softmax(-1), {"x": MATRIX})),
    "rms_norm": (
        lambda x, w: LigerRMSNormFunction.apply(x, w, EPS),
        define(llama_norm, {"x": MATRIX, "w": VECTOR}, clobbers="grad"),
    ),
    "layer_norm": (
        lambda x, w, b: LigerLayerNormFunction.apply(x, w, b, EPS),
        define(wide_layer_norm, {"x": MATRIX, "w": VECTOR, "b": VECTOR}),
    ),
    "cross_entropy": (
        liger_cross_entropy,
        define(
            lambda logits, target: functional.cross_entropy(logits, target, reduction="none"),
            {"logits": MATRIX, "target": "i64[rows] 0..cols-1 or -100"},
            clobbers="logits",
        ),
    ),
    "rope": (
        liger_rope,
        kernelproof.define(
            rotate,
            inputs={"q": "bf16[2,7,rows,2*half]", "k": "bf16[2,3,rows,2*half]"} | ANGLES,
            sizes={"rows": 4099, "half": 48},
            free="rows",
            backward=["q", "k"],
            clobbers=["q", "k", "grad"],
        ),
    ),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(KERNELS))
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--edges", action="store_true", help="also the edge cases, in bf16")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--cols", type=int)
    options = vars(parser.parse_args())
    counts = collections.Counter()
    for name in options["names"]:
        kernel, problem = KERNELS[name]
        problem = problem.at(**{key: options[key] for key in problem.sizes if options.get(key)})
        cases = [problem.at(dtype=dtype) for dtype in ("f32", "f16", "bf16")]
        for case in cases + (problem.edges() if options["edges"] else []):
            verdict = kernelproof.check(kernel, case, device=options["device"])
            counts[verdict.outcome] += 1
            print(name, f"{case} passed" if verdict else verdict, flush=True)
    print(dict(counts))
    return set(counts) != {"passed"}


if __name__ == "__main__":
    raise SystemExit(main())
