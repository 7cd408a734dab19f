"""What a check of attention or a convolution costs against a full fp64 reference on the CPU, in one run.

python benchmarks/speed_layers.py BOO_COMMAND_FILE [--device cuda] [--count 100]

Our side is the whole check but the kernel: data, reference, all passes and all guards. The usual way is one call on
normal data: making that, PyTorch's fp64 result on all CPU threads, and `assert_close`. The result alone is timed too.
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
    f"attention:{heads},len=8192,dim=128,dtype=bf16,{keys}"
    for heads, further in (("batch=2,heads=16", ["backward=1,partials=bf16"]), ("batch=8,heads=32", []))
    for keys in ("", "causal=1", *further)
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


def usual_seconds(line, device):
    """All of it but the kernel, and the fp64 result alone."""
    problem = parse_problem(line)
    wide = problem.from_fields(
        {key: value for key, value in problem.fields().items() if key != "partials"} | {"dtype": "f64"}
    )

    def results(problem, tensors):
        started = time.perf_counter()
        found = TorchKernel(problem)(*[tensors.pop(name) for name in problem.positional], **tensors)
        open_device(device).synchronize()
        return found, time.perf_counter() - started

    started, dtype = time.perf_counter(), getattr(torch, problem.dtype.array_name)
    given = {
        each.name: torch.empty_strided(*each.seen(batched=True), dtype=dtype, device=device).normal_()
        for each in problem.inputs
    }
    reference, reference_s = results(wide, {name: tensor.cpu().double() for name, tensor in given.items()})
    got, kernel_s = results(problem, given)
    for name, tensor in got.items():  # Wide enough to pass, so that no time goes into a message.
        torch.testing.assert_close(tensor.cpu().double(), reference[name], rtol=1.0, atol=1e3)
    return time.perf_counter() - started - kernel_s, reference_s


def show(ours, usual, alone, what):
    print(f"{ours:7.2f} s {usual:7.2f} s {usual / ours:6.1f}× {alone:7.2f} s {alone / ours:6.1f}×  {what}", flush=True)
    return ours, usual, alone


def peak_bytes(device):
    on_gpu = torch.cuda.max_memory_allocated() if device != "cpu" else 0
    return on_gpu + 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--count", type=int, default=100)
    args = parser.parse_args()
    print(f"{open_device(args.device).target}, {usable_cpus()} CPUs")
    check_seconds("attention:len=64,dim=64,dtype=bf16", args.device)  # Libraries load on first use.
    before = peak_bytes(args.device)
    for line in LONG:
        check_seconds(line, args.device)
        print(f"{(peak_bytes(args.device) - before) / 1e9:.2f} GB at most, with operands and kernel, for {line}")
    print("     ours   the usual way        fp64 alone")
    for line in ATTENTION:
        show(check_seconds(line, args.device), *usual_seconds(line, args.device), line)
    sample = random.Random(0).sample(kernelproof.problems(args.commands, op="conv"), args.count)
    rows = [(check_seconds(line, args.device), *usual_seconds(line, args.device)) for line in sample]
    show(*map(sum, zip(*rows, strict=True)), f"all {args.count} convolutions")


if __name__ == "__main__":
    main()
