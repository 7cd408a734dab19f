"""First checks against the fastest usual way, in one run.

python benchmarks/speed.py [--device cuda] [NAME ...]

Each check has a new seed, so nothing is solved ahead. Its time is the whole wall time, the kernel's calls included, as
the median of nine. The peer is one call on normal data, an fp64 reference on the same device and `assert_close`, as
the best of five. Both sides have run once before, so that libraries and our own kernels are loaded.
"""

import argparse
import functools
import itertools
import statistics
import time
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.nn import functional

import kernelproof
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.targets.host import usable_cpus

# Wide enough for a correct kernel to pass, so that no time goes into a failure's message.
TOLERANCE = {"rtol": 5e-2, "atol": 1.0}
SEEDS = itertools.count(1)


@dataclass
class Work:
    name: str
    problem: str | Problem  # A line is parsed anew for each check, as it is in a suite.
    kernel: Callable  # On fp64 tensors, it is the peer's reference too.
    own_peer: Callable | None = None  # Such a problem stays out of the means.

    @functools.cached_property
    def parsed(self):
        return parse_problem(self.problem) if isinstance(self.problem, str) else self.problem


def matmul(m, n, k, dtype="bf16"):
    problem = f"matmul:m={m},n={n},k={k},dtype={dtype},layout=nt"
    return Work(f"matmul {m}x{n}x{k}", problem, lambda a, b: a @ b)


def attention(batch, heads, length, dim):
    def kernel(q, k, v, causal=True):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    problem = f"attention:batch={batch},heads={heads},len={length},dim={dim},dtype=bf16,causal=1"
    return Work(f"causal attention {batch}x{heads}x{length}x{dim}", problem, kernel)


def decode(kv_heads):
    """Packed sequences of up to 8,192 keys, with one query of 32 heads each."""
    problem = f"attention:batch=64,heads=32,kv_heads={kv_heads},len=1,kv_len=8192,dim=128,dtype=bf16,varlen=1"
    queries, keys = zip(*parse_problem(problem).lengths, strict=True)
    group = 32 // kv_heads

    def kernel(q, k, v, cu_seqlens_q, cu_seqlens_k):
        # To decode, FlashAttention takes the heads of a group as queries. It does that by itself only if every sequence
        # has a query, and two of these have none.
        rows = q.view(-1, kv_heads, group, 128).transpose(1, 2).flatten(0, 1)
        starts = group * cu_seqlens_q, cu_seqlens_k
        out = torch.ops.aten._flash_attention_forward(rows, k, v, *starts, group, 8192, 0.0, False, False)[0]
        return out.view(-1, group, kv_heads, 128).transpose(1, 2).flatten(1, 2)

    def reference(q, k, v):
        """One sequence. Neither a padded batch nor `scaled_dot_product_attention` is faster than a loop over this."""
        weights = torch.softmax(q.view(kv_heads, group, 128) @ k.permute(1, 2, 0) * 128**-0.5, -1)
        return (weights @ v.transpose(0, 1)).view(1, 32, 128)

    def own_peer(device):
        sizes = ((queries, 32), (keys, kv_heads), (keys, kv_heads))
        q, k, v = (torch.randn(sum(each), heads, 128, dtype=torch.bfloat16, device=device) for each, heads in sizes)
        starts = [torch.tensor([0, *itertools.accumulate(each)], device=device).int() for each in (queries, keys)]
        sequences = zip(q.double().split(queries), k.double().split(keys), v.double().split(keys), strict=True)
        due = torch.cat([reference(*each) for each in sequences if len(each[0])])
        torch.testing.assert_close(kernel(q, k, v, *starts), due.bfloat16(), **TOLERANCE)

    return Work(f"decode 64x32x8192x128, {kv_heads} KV heads", problem, kernel, own_peer)


def conv():
    def kernel(x, w, padding=1):
        return functional.conv2d(x, w, padding=padding)

    problem = "conv:n=64,c=128,k=128,size=56x56,filter=3x3,padding=1x1,dtype=bf16"
    return Work("conv 64x128x56x56", problem, kernel)


def rms_norm():
    def kernel(x, weight, eps=1e-5):
        return functional.rms_norm(x, weight.shape, weight, eps)

    return Work("rms_norm 16384x4096", "rms_norm:rows=16384,cols=4096,dtype=bf16", kernel)


def swiglu():
    def reference(x, gate):
        return x * functional.silu(gate)

    inputs, sizes = dict.fromkeys(("x", "gate"), "bf16[rows,cols]"), {"rows": 16384, "cols": 4096}
    problem = kernelproof.define(reference, inputs=inputs, sizes=sizes, free=["rows", "cols"])
    return Work("defined SwiGLU 16384x4096", problem, reference)


def softmax():
    def reference(x):
        return torch.softmax(x, -1)

    sizes = {"rows": 2048, "cols": 32000}
    problem = kernelproof.define(reference, inputs={"x": "bf16[rows,cols]"}, sizes=sizes, free=["rows"])
    return Work("defined softmax 2048x32000", problem, reference)


def gpu_work():
    shapes = [(128,) * 3, (16, 4096, 4096), (1024,) * 3, (2048, 14336, 4096), (4096,) * 3, (8192,) * 3, (16384,) * 3]
    layers = [attention(2, 8, 1024, 64), attention(2, 16, 8192, 128), conv(), rms_norm(), swiglu(), softmax()]
    return [*itertools.starmap(matmul, shapes), *layers, decode(32), decode(8)]


def cpu_work():
    return [matmul(size, size, size, "f32") for size in (128, 1024, 4096)]


def ours(work, device):
    kernelproof.assert_correct(work.kernel, work.problem, device=device, arrays="torch", seed=next(SEEDS))


def peer(work, device):
    dtype = getattr(torch, work.parsed.output.format.array_name)
    inputs = [
        torch.empty_strided(spec.shape, spec.strides, dtype=dtype, device=device).normal_()
        for spec in work.parsed.inputs
    ]
    reference = work.kernel(*(tensor.double() for tensor in inputs))
    torch.testing.assert_close(work.kernel(*inputs), reference.to(dtype), **TOLERANCE)


def milliseconds(run, device):
    synchronize = torch.cuda.synchronize if device != "cpu" else torch.cpu.synchronize
    synchronize()
    started = time.perf_counter()
    run()
    synchronize()
    return 1e3 * (time.perf_counter() - started)


def extra_megabytes(work, device):
    """The peak of a check beyond its operands, on the host and the GPU together, and the limit for that."""
    operands = sum(spec.size * spec.format.itemsize for spec in (*work.parsed.inputs, *work.parsed.outputs))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    tracemalloc.start()
    ours(work, device)
    peak = tracemalloc.get_traced_memory()[1] + torch.cuda.max_memory_allocated() - before
    tracemalloc.stop()
    return (peak - operands) / 1e6, (operands / 4 + 256e6) / 1e6


def measure(work, device):
    """Print one row, and return the peer's time over ours."""
    check, usual = functools.partial(ours, work, device), functools.partial(peer, work, device)
    if work.own_peer:
        usual = functools.partial(work.own_peer, device)
    loading_ms = milliseconds(check, device)
    ours_ms = statistics.median(milliseconds(check, device) for _ in range(9))
    memory = "" if device == "cpu" else "{:6.0f} of {:3.0f}".format(*extra_megabytes(work, device))
    usual()
    peer_ms = min(milliseconds(usual, device) for _ in range(5))
    print(f"{work.name:36}{ours_ms:9.2f}{peer_ms:9.2f}{peer_ms / ours_ms:8.2f}{loading_ms:10.0f}  {memory}", flush=True)
    return peer_ms / ours_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("names", nargs="*", help="only the problems whose names contain one of these")
    args = parser.parse_args()
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    print(f"{'the CPU' if args.device == 'cpu' else torch.cuda.get_device_name()}, {usable_cpus()} CPUs")
    print(f"{'':36}{'ours, ms':>9}{'peer, ms':>9}{'ratio':>8}{'load, ms':>10}  further MB")
    chosen = cpu_work() if args.device == "cpu" else gpu_work()
    chosen = [work for work in chosen if not args.names or any(name in work.name for name in args.names)]
    ratios = {work.name: measure(work, args.device) for work in chosen}
    ratios = {work.name: ratios[work.name] for work in chosen if not work.own_peer}
    if matmuls := [ratio for name, ratio in ratios.items() if name.startswith("matmul")]:
        print(f"geometric mean of the {len(matmuls)} matmuls: {statistics.geometric_mean(matmuls):.2f}")
    if ratios:
        print(f"geometric mean of all {len(ratios)}: {statistics.geometric_mean(ratios.values()):.2f}")


if __name__ == "__main__":
    main()
