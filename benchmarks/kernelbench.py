"""Check KernelBench's modules against themselves, at their own sizes, and then with three planted faults.

    python benchmarks/kernelbench.py KernelBench/level1 KernelBench/level2 --device cuda --out results.jsonl

Each module's record is written as it ends, and a second run with the same `--out` goes on from there.
"""

import argparse
import collections
import faulthandler
import json
import multiprocessing
import multiprocessing.connection
import runpy
import statistics
import time
import traceback
import warnings
from pathlib import Path

import torch

import kernelproof
from kernelproof.devices import open_device
from kernelproof.ops import parse_problem
from kernelproof.ops.defined import kernelbench
from kernelproof.ops.sample import Sample, Sampling
from kernelproof.ops.variant import Variant
from kernelproof.plan.kernelbench import cases_in
from kernelproof.verify.engine import engine_for
from kernelproof.verify.operands import Operands

TOLERANCE, TRIALS = 1e-4, 5  # KernelBench's own, for f32.


def doubled(flat):
    """Double the first value that is not zero, from a third of the way on."""
    rest = flat[len(flat) // 3 :][: 1 << 24]
    rest[(rest != 0).byte().argmax()] *= 2


def unwritten(flat):
    flat[-(len(flat) % 128 or 128) :] = 0  # As in fresh memory. A check's own sentinel would be easier to find.


def too_large(flat):
    flat.copy_(flat * 1.01) if not flat.is_floating_point() else flat.mul_(1.01)


FAULTS = (doubled, unwritten, too_large)


def with_fault(model, fault):
    class ModelNew(model):
        def forward(self, *inputs):
            out = super().forward(*inputs).contiguous()
            fault(out.view(-1))
            return out

    return ModelNew


def caught(model, problem, device):
    """The faults that a check's calls find. It is the check's own loop, less the stress and the diagnosis."""
    engine, left = engine_for(open_device(device, "torch")), list(FAULTS)
    variants = {fault: Variant(with_fault(model, fault)) for fault in FAULTS}
    operands = Operands(problem, problem.op.caller(model, problem), engine)
    for sample in problem.op.samples(problem, engine.xp, Sampling()):
        for fault in list(left) if isinstance(sample, Sample) else ():
            operands.fill(sample)
            outputs = operands.launch(variants[fault])
            if operands.search(sample, outputs)() and (
                sample.thorough is None or operands.search(sample.thorough(), outputs)()
            ):
                left.remove(fault)
            del outputs
        if not left:
            break
    return [fault.__name__ for fault in FAULTS if fault not in left]


@torch.no_grad()
def caught_by_allclose(names, device):
    left = list(FAULTS)
    with torch.device(device):
        model = names["Model"](*names["get_init_inputs"]())
        for _ in range(TRIALS):
            right = model(*names["get_inputs"]()).reshape(-1) if left else None
            for fault in list(left):
                fault(wrong := right.clone())
                pieces = zip(right.split(1 << 26), wrong.split(1 << 26), strict=True)
                if not all(torch.allclose(*pair, atol=TOLERANCE, rtol=TOLERANCE) for pair in pieces):
                    left.remove(fault)
                del wrong, pieces
            del right
    return [fault.__name__ for fault in FAULTS if fault not in left]


def measure(file, options, record):
    started = time.perf_counter()

    def lap(name):
        nonlocal started
        record[name], started = round(time.perf_counter() - started, 3), time.perf_counter()

    names = runpy.run_path(file)
    try:
        problem = parse_problem(f"{file}:Model")
        lap("define_s")
        record["free"] = problem.definition.free
        verdict = kernelproof.check(names["Model"], problem, device=options.device)
    except kernelproof.InputError as error:
        record |= {"outcome": "refused", "verdict": str(error)}
        return
    lap("check_s")
    record |= {"outcome": str(verdict.outcome), "calls": len(verdict.findings.calls), "verdict": str(verdict)}
    if verdict.passed and not options.no_faults:
        record["caught"] = caught(names["Model"], problem, options.device)
        lap("faults_s")
        record["allclose"] = caught_by_allclose(names, options.device)
        lap("allclose_s")


def work(connection, options):
    warnings.simplefilter("ignore")
    torch.set_num_threads(options.threads)
    warm = kernelproof.define(torch.nn.LayerNorm(4096), example=(torch.randn(64, 4096),))
    kernelproof.check(torch.nn.LayerNorm(4096), warm, device=options.device)
    connection.send(None)
    while file := connection.recv():
        record = {"file": file}
        faulthandler.dump_traceback_later(0.9 * options.limit)  # It shows where a module that times out has been.
        try:
            measure(file, options, record)
        except Exception as error:
            is_memory = isinstance(error, torch.OutOfMemoryError)
            record |= {"outcome": "oom" if is_memory else "error", "verdict": traceback.format_exc()[-3000:]}
        faulthandler.cancel_dump_traceback_later()
        kernelbench.problem_in.cache_clear()
        if options.device != "cpu":
            record["peak_gib"] = round(torch.cuda.max_memory_allocated() / 2**30, 1)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        connection.send(record)


def gibibytes(file):
    """A guess at the memory that a module's check takes, so that several can share a GPU."""
    with torch.device("meta"), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        names = runpy.run_path(file)
        model, inputs, sizes = names["Model"](*names["get_init_inputs"]()), names["get_inputs"](), []
        for part in model.modules():
            part.register_forward_hook(lambda module, given, result: sizes.append(result.nbytes))
        result = model(*inputs)
    given = sum(each.nbytes for each in (*inputs, *model.parameters()) if isinstance(each, torch.Tensor))
    is_whole = (
        not result.ndim or "Frobenius" in file or any("BatchNorm" in type(each).__name__ for each in model.modules())
    )
    return 2 + (1.5 * given + 3 * max(sizes)) * (4 if is_whole else 1) / 2**30


def run_all(files, options):
    """Give each module to a free worker once its memory is free too. One that runs out is tried again alone."""
    context, most = multiprocessing.get_context("spawn"), options.gibibytes
    processes, busy, idle, ends = {}, {}, [], time.monotonic() + options.seconds

    def start():
        ours, theirs = context.Pipe()
        processes[ours] = context.Process(target=work, args=(theirs, options), daemon=True)
        processes[ours].start()
        theirs.close()
        busy[ours] = (None, 0, time.monotonic() + 120)

    for _ in range(options.jobs):
        start()
    waiting = [(file, min(gibibytes(file), most) if options.jobs > 1 else most) for file in files]
    waiting.sort(key=lambda pair: pair[1])
    while (waiting or any(file for file, *_ in busy.values())) and time.monotonic() < ends:
        while idle and (fitting := [each for each in waiting if each[1] + sum(n for _, n, _ in busy.values()) <= most]):
            # Large modules and small ones take turns, which keeps both the GPU and the host at work.
            shared = [each for each in fitting if each[1] <= most / 2]
            waiting.remove(chosen := shared[-1] if shared else fitting[0])
            busy[worker := idle.pop()] = (*chosen, time.monotonic() + options.limit)
            worker.send(chosen[0])
        ready = multiprocessing.connection.wait(list(busy), 0.2)
        for worker in [each for each, (*_, deadline) in busy.items() if each in ready or time.monotonic() > deadline]:
            file, size, _ = busy.pop(worker)
            try:
                if worker not in ready:
                    raise EOFError
                record = worker.recv()
                idle.append(worker)
            except EOFError:
                record = file and {"file": file, "outcome": "crashed" if worker in ready else "timeout", "verdict": ""}
                processes.pop(worker).kill()
                start()
            if record and record["outcome"] == "oom" and size < most:
                waiting.append((file, most))
            elif record:
                yield record
    for process in processes.values():
        process.kill()


def summarise(records):
    passed = [each for each in records if each["outcome"] == "passed"]
    print(dict(collections.Counter(each["outcome"] for each in records)))
    for name in ("define_s", "check_s") if passed else ():
        times = sorted(each[name] for each in passed)
        print(f"{name}: median {statistics.median(times):.2f}, longest {times[-1]:.1f}")
    planted = [each for each in passed if "allclose" in each]
    for fault in (each.__name__ for each in FAULTS if planted):
        theirs = sum(fault in each["allclose"] for each in planted)
        print(f"{fault}: {sum(fault in each['caught'] for each in planted)} of {len(planted)}; allclose: {theirs}")
    for each in (each for each in records if each["outcome"] != "passed"):
        print(each["outcome"], Path(each["file"]).name, " ".join(each["verdict"].split())[-400:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="For each job.")
    parser.add_argument("--gibibytes", type=float, default=70, help="Of memory, for all jobs together.")
    parser.add_argument("--limit", type=float, default=120, help="Seconds for one module.")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="For the whole run.")
    parser.add_argument("--no-faults", action="store_true")
    options = parser.parse_args()
    records = list(map(json.loads, options.out.read_text().splitlines())) if options.out.exists() else []
    done = {each["file"] for each in records}
    files = [case.source for path in options.paths for case in cases_in(path) if case.source not in done]
    for record in run_all(files, options) if files else ():
        records.append(record)
        with options.out.open("a") as out:
            print(json.dumps(record), file=out)
    summarise(records)


if __name__ == "__main__":
    main()
