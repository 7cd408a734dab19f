"""The whole cost of a check against the usual way, in one run. Kernel time is left out of both.

python benchmarks/speed.py [--device cuda]

Our side is everything else: allocating, making data, the reference, all three passes and all guards. The usual way
is one call on normal data: making that data, the reference and the comparison. On a GPU the host prepares a call
during the one before. What that hides shows in the rows where the kernel makes the host wait.
"""

import argparse
import statistics
import time
import tracemalloc

import numpy as np

import kernelproof
from kernelproof.devices import open_device
from kernelproof.ops import parse_problem
from kernelproof.ops.matmul.small import clear_cache
from kernelproof.targets.host import usable_cpus

PROBLEMS = {
    "cpu": ["m=4096,n=4096,k=4096,dtype=f32", "m=8192,n=8192,k=8192,dtype=f32"],
    "cuda": ["m=16385,n=16383,k=4097,dtype=f32,batch=2", "m=8192,n=8192,k=8192,dtype=bf16"],
}
# Wide enough for a correct kernel to pass, so that no time goes into a failure's message.
TOLERANCE = {"rtol": 2e-2, "atol": 1.0}


class Stopwatch:
    """Times a block, less the time spent in `kernel`."""

    def __init__(self, device):
        self.device, self.waits = open_device(device), True
        self._kernel_s, self._events = 0.0, []

    def kernel(self, a, b, out):
        if self.device.is_gpu:
            import torch

            self._events.append([torch.cuda.Event(enable_timing=True) for _ in range(2)])
            self._events[-1][0].record()
            torch.matmul(a, b, out=out)
            self._events[-1][1].record()
            if self.waits:
                self._events[-1][1].synchronize()
        else:
            with np.errstate(all="ignore"):
                self._kernel_s += self.device.seconds(lambda: np.matmul(a, b, out=out))

    def seconds(self, work):
        self._kernel_s, self._events, started = 0.0, [], time.perf_counter()
        work()
        self.device.synchronize()
        elapsed_s = time.perf_counter() - started
        return elapsed_s - self._kernel_s - sum(start.elapsed_time(end) for start, end in self._events) / 1e3


def usual_numpy(problem, watch):
    rng = np.random.default_rng(0)
    a, b = (rng.standard_normal(operand.shape[1:], dtype=np.float32) for operand in problem.inputs)
    d = np.empty(problem.output.shape[1:], np.float32)
    watch.kernel(a, b, d)
    np.testing.assert_allclose(d, a.astype(np.float64) @ b.astype(np.float64), **TOLERANCE)


def usual_torch(problem, watch, reference_on):
    import torch

    dtype = getattr(torch, problem.output.format.array_name)
    a, b, d = (
        make(operand.shape, dtype=dtype, device="cuda").squeeze(0)
        for make, operand in zip(
            (torch.randn, torch.randn, torch.empty), (*problem.inputs, problem.output), strict=True
        )
    )
    watch.kernel(a, b, d)
    wide = torch.float32 if reference_on == "cpu" else torch.float64
    reference = a.to(reference_on).to(wide) @ b.to(reference_on).to(wide)
    torch.testing.assert_close(d.to(reference_on), reference.to(dtype), **TOLERANCE)


def extra_megabytes(problem, device, work):
    """The peak beyond the operands, of a cold check: the host's, and the GPU's if there is one."""
    clear_cache()
    operands = sum(operand.size * operand.format.itemsize for operand in (*problem.inputs, problem.output))
    on_gpu = 0
    if device != "cpu":
        import torch

        torch.cuda.reset_peak_memory_stats()
        on_gpu = -torch.cuda.memory_allocated()
    tracemalloc.start()
    work()
    on_host = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if device != "cpu":
        on_gpu += torch.cuda.max_memory_allocated()
    return (on_host + on_gpu - operands) / 1e6, (operands / 4 + 256e6) / 1e6


def floor_seconds(problem, watch):
    """Three passes that write each operand once and read it once, at the speed of a copy."""
    import torch

    source, target = (torch.empty(1 << 30, dtype=torch.uint8, device="cuda") for _ in range(2))
    copy_s = min(watch.seconds(lambda: target.copy_(source)) for _ in range(5))
    return 3 * copy_s * sum(each.size * each.format.itemsize for each in (*problem.inputs, problem.output)) / (1 << 30)


def measure(line, device):
    problem = parse_problem(line)
    watch = Stopwatch(device)

    def ours():
        kernelproof.assert_correct(watch.kernel, line, device=device)

    def cold():
        clear_cache()
        return watch.seconds(ours)

    def medians(waits):
        watch.waits = waits
        cold_s = statistics.median(cold() for _ in range(3))
        return statistics.median(watch.seconds(ours) for _ in range(3 if device == "cpu" else 9)), cold_s

    ours()  # Libraries load their kernels on first use.
    cached_s, cold_s = medians(waits=False)
    rows = {"kernelproof, cached": cached_s, "kernelproof, cold": cold_s}
    if device != "cpu":
        rows |= zip(("cached, the host waiting", "cold, the host waiting"), medians(waits=True), strict=True)
    if device == "cpu":
        peers = {"fp64 reference, assert_allclose": lambda: usual_numpy(problem, watch)}
    else:
        peers = {
            "f32 CPU reference, assert_close": lambda: usual_torch(problem, watch, "cpu"),
            "fp64 GPU reference, assert_close": lambda: usual_torch(problem, watch, "cuda"),
        }
    print(line)
    for name, seconds in rows.items():
        floor = "" if device == "cpu" else f"  {seconds / floor_seconds(problem, watch):7.1f}× the bandwidth's floor"
        print(f"  {name:34}{seconds * 1e3:10,.1f} ms{floor}")
    for name, work in peers.items():
        peer_s = min(watch.seconds(work) for _ in range(2))
        print(f"  {name:34}{peer_s * 1e3:10,.1f} ms  {peer_s / cached_s:7.1f}× cached {peer_s / cold_s:7.2f}× cold")
    print(
        "  memory beyond the operands: {:,.0f} MB; the limit is {:,.0f} MB".format(
            *extra_megabytes(problem, device, ours)
        )
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=PROBLEMS, default="cpu")
    parser.add_argument("problems", nargs="*", help="plain row-major problems, instead of the standard ones")
    args = parser.parse_args()
    if args.device != "cpu":
        import torch

        torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    print(f"{open_device(args.device).target}, {usable_cpus()} CPUs")
    for line in args.problems or [f"matmul:{fields}" for fields in PROBLEMS[args.device]]:
        measure(line, args.device)


if __name__ == "__main__":
    main()
