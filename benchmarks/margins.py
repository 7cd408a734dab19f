"""How much room the accuracy bound leaves a correct kernel: its worst error, as a share of what is allowed.

python benchmarks/margins.py [--device cuda]

Only outputs as wide as the accumulator are measured, since a narrower one's rounding would hide the error.
"""

import argparse

import numpy as np

from kernelproof.backends import load_backend
from kernelproof.devices import open_device
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Pass
from kernelproof.ops.matmul import plain_mutants
from kernelproof.ops.variant import Variant
from kernelproof.verify.check import sampling_on
from kernelproof.verify.engine import engine_for
from kernelproof.verify.operands import Operands
from kernelproof.verify.options import Options
from kernelproof.verify.sample_stream import SampleStream

LENGTHS = (1, 8, 64, 1024, 4096, 32768)


def worst_share(kernel, line, device, seed):
    problem = parse_problem(line)
    variant = Variant(kernel) if kernel else load_backend(device.arrays).variant_for(problem, device.is_gpu)
    samples = SampleStream(problem, HOST, sampling_on(device.target, Options(seed=seed)))
    sample = next(each for each in samples if each.call.kind is Pass.ACCURACY)
    operands = Operands(problem, problem.op.caller(variant.kernel, problem), engine_for(device))
    operands.fill(sample)
    got = problem.output.format.decode(device.download(operands.launch(variant)["out"]))[0]
    (answer,) = sample.answers["out"]
    cells, table = np.ix_(answer.rows[0], answer.columns[0]), answer.content
    return (abs(got - table.reference[cells]) / ((table.high - table.low)[cells] / 2)).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    device = open_device(args.device)
    if device.is_gpu:
        types = ("f64", "f32", "f32,beta=1", "tf32", "f16,out=f32", "bf16,out=f32")
        rows = [(f"torch {each}", None, f"m=4096,n=4096,dtype={each}") for each in types]
    else:
        rows = [(f"NumPy {each}", None, f"m=128,n=128,dtype={each}") for each in ("f64", "f32")]
        rows.append(("f32, one term at a time", plain_mutants.sequential, "m=128,n=128,dtype=f32"))
        rows.append(("TF32, truncated", plain_mutants.tf32, "m=128,n=128,dtype=tf32"))
    print(f"{device.target + ', K =':26}" + "".join(f"{k:>8}" for k in LENGTHS))
    for name, kernel, fields in rows:
        shares = (
            max(worst_share(kernel, f"matmul:{fields},k={k}", device, seed) for seed in range(args.seeds))
            for k in LENGTHS
        )
        print(f"{name:26}" + "".join(f"{share:8.3f}" for share in shares), flush=True)


if __name__ == "__main__":
    main()
