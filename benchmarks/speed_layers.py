"""What a check of attention or a convolution costs against a full fp64 reference on the CPU, in one run.

python benchmarks/speed_layers.py BOO_COMMAND_FILE [--device cuda] [--count 20]

Our side is the whole check but the kernel: data, reference, all passes and all guards. The other is PyTorch's fp64
result for one call on all CPU threads, with nothing for making data or comparing.
"""

import argparse
import functools
import random
import resource
import time

import torch

import kernelproof
from kernelproof.backends.pytorch.eager import TorchKernel
from kernelproof.devices import open_device
from kernelproof.ops import parse_problem
from kernelproof.targets.host import usable_cpus

ATTENTION = [
    f"attention:batch=4,heads=16,len=4096,dim=128,dtype=bf16,{keys}" for keys in ("", "causal=1", "backward=1")
]
LONG = [f"attention:heads=2,len=32768,dim=128,dtype=bf16,{keys}" for keys in ("", "causal=1", "causal=1,backward=1")]


def check_seconds(line, device):
    kernel, synchronize, spent = TorchKernel(parse_problem(line)), open_device(device).synchronize, []

    @functools.wraps(kernel.__call__)
    def timed(*operands, **keywords):
        started = time.perf_counter()
        found = kernel(*operands, **keywords)
        synchronize()
        spent.append(time.perf_counter() - started)
        return found

    started = time.perf_counter()
    verdict = kernelproof.check(timed, line, device=device, arrays="torch")
    if not verdict.passed:
        print(verdict)
    return time.perf_counter() - started - sum(spent)


def reference_seconds(line):
    """A convolution goes image by image, since fp64 unfolds its whole batch at once."""
    problem = parse_problem(line)
    steps, fields = (problem.n, {"n": "1"}) if problem.op == "conv" else (1, {})
    problem = problem.from_fields(problem.fields() | {"dtype": "f64"} | fields)
    given = {each.name: torch.randn(each.seen(batched=True)[0], dtype=torch.float64) for each in problem.inputs}
    operands, kernel = [given.pop(name) for name in problem.positional], TorchKernel(problem)
    started = time.perf_counter()
    for _ in range(steps):
        kernel(*operands, **given)
    return time.perf_counter() - started


def compare(line, device):
    ours, theirs = check_seconds(line, device), reference_seconds(line)
    print(f"{ours:8.2f} s {theirs:8.2f} s {theirs / ours:7.1f}×  {line}", flush=True)
    return ours, theirs


def peak_bytes(device):
    on_gpu = torch.cuda.max_memory_allocated() if device != "cpu" else 0
    return on_gpu + 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=20)
    args = parser.parse_args()
    print(f"{open_device(args.device).target}, {usable_cpus()} CPUs")
    check_seconds("attention:len=64,dim=64,dtype=bf16", args.device)  # Libraries load on first use.
    before = peak_bytes(args.device)
    for line in LONG:
        check_seconds(line, args.device)
        print(f"{(peak_bytes(args.device) - before) / 1e9:.2f} GB at most, with operands and kernel, for {line}")
    print("    ours       fp64")
    for line in ATTENTION:
        compare(line, args.device)
    sample = random.Random(0).sample(kernelproof.problems(args.commands, op="conv"), args.count)
    ours, theirs = map(sum, zip(*(compare(line, args.device) for line in sample), strict=True))
    print(f"{ours:8.2f} s {theirs:8.2f} s {theirs / ours:7.1f}×  all {args.count} convolutions")


if __name__ == "__main__":
    main()
