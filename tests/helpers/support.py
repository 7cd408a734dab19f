"""What several test files share."""

import functools
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

from kernelproof.devices import open_device
from kernelproof.devices.eager import EagerExecutor
from kernelproof.numerics.gather import GatherView
from kernelproof.ops.calling import match_results
from kernelproof.ops.variant import Variant
from kernelproof.targets.detect import has_gpu_driver
from kernelproof.verify.check import check_variants
from kernelproof.verify.options import Options

COMMAND = [sys.executable, "-m", "kernelproof"]


@functools.cache
def why_no_gpu():
    if not has_gpu_driver() or importlib.util.find_spec("torch") is None:
        return "no GPU found"
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return "torch sees no GPU" if subprocess.run([sys.executable, "-c", question], check=False).returncode else None


def fails(kernel, problem, seed=0):
    """Whether a NumPy kernel gives wrong values. It spares the further checks that look for a cause."""
    return check_variants(Variant(kernel), problem, open_device(), Options(seed=seed), explain=False).wrong > 0


def journal(folder):
    return [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]


def by_id(folder):
    """The journal, which must have one line for each planned test."""
    lines = journal(folder)
    planned = [test for tests in json.loads((folder / "plan.json").read_text()).values() for test in tests]
    assert sorted(line["id"] for line in lines) == sorted(planned)
    return {line["id"]: line for line in lines}


def not_passed(folder):
    return {name: line["outcome"] for name, line in by_id(folder).items() if line["outcome"] != "passed"}


EXAMPLES = Path(__file__).parents[2] / "examples"


def program(folder, name, output, code=0):
    """A stand-in for a vendor's program, which prints what the real one did."""
    folder.mkdir(exist_ok=True)
    (folder / f"{name}.txt").write_text(output)
    (folder / name).write_text(f"#!/bin/sh\n/bin/cat '{folder / name}.txt'\nexit {code}\n")
    (folder / name).chmod(0o755)
    return folder


def fake_gpus(folder, *agents):
    """The variables under which these GPUs are found. torch is hidden, since asking it takes seconds."""
    program(folder, "rocminfo", rocminfo(*agents))
    (folder / "torch.py").write_text("raise ModuleNotFoundError('No module named torch')")
    paths = {"PATH": [folder, os.environ["PATH"]], "PYTHONPATH": [folder, os.environ.get("PYTHONPATH")]}
    return {name: os.pathsep.join(map(str, filter(None, parts))) for name, parts in paths.items()}


def rocminfo(*agents):
    """Synthetic output. Each agent is its target and its ASIC revision."""
    text = "Agent 1\n  Name: Some CPU\n  Uuid: CPU-XX\n  Device Type: CPU\n"
    for number, (target, revision) in enumerate(agents, 2):
        text += (
            f"Agent {number}\n  Name: {target.partition(':')[0]}\n  Uuid: GPU-{number:016x}\n"
            f"  Marketing Name: AMD Radeon Graphics\n  Device Type: GPU\n  ASIC Revision: {revision}(0x{revision})\n"
            f"    ISA 1\n      Name: amdgcn-amd-amdhsa--{target}\n"
        )
    return text


def outside_for_each_row(device, codes, intervals):
    """For each row of a table of one column, which of these bits lie outside its interval."""
    rows = len(intervals.reference)
    maps = np.arange(rows, dtype=np.int32)[None], np.zeros((1, len(codes)), np.int32)
    answer, executor = GatherView((0, 0, 0), (1, rows, len(codes)), *maps, intervals), EagerExecutor(device)
    strips = executor.answer_strips(device.upload(np.tile(codes, (1, rows, 1))), answer)
    blocks = [device.download(executor.outside(block, intervals.format)).copy() for strip in strips for block in strip]
    return np.vstack(blocks)


def on_any_arrays(problem, device):
    """The operation's NumPy kernel, for the arrays of any device."""
    specs, kernel = problem.operands, problem.op.numpy_kernel(problem)

    @functools.wraps(kernel)
    def wrapped(*operands, **keywords):
        given = dict(zip(problem.positional, operands, strict=True)) | keywords
        arrays = {
            name: device.download(device.untyped(value, specs[name].format)).copy().view(specs[name].format.dtype)
            for name, value in given.items()
            if device.describe(value) and name in specs
        }
        rest = given | arrays
        found = kernel(*[rest.pop(name) for name in problem.positional], **rest)
        returned = [spec.name for spec in problem.outputs if spec.name not in arrays]
        for name, array in (arrays | (match_results(found, returned) if returned else {})).items():
            fmt = specs[name].format
            bits = device.upload(np.array(array).view(fmt.bits_dtype))
            if name in returned:
                given[name] = device.typed(bits, fmt)
            elif specs[name] in problem.outputs:
                device.untyped(given[name], fmt)[...] = bits
        return {name: given[name] for name in returned} or None

    return wrapped
