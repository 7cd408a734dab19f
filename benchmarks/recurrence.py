"""Time the check of a scan against its length, which should grow in line.

python benchmarks/recurrence.py [--device cuda] [--backward] [LENGTH...]
"""

import argparse
import time

import torch

import kernelproof


def scan(decay, x):
    state, states = torch.zeros_like(x[:, 0]), []
    for a, b in zip(decay.unbind(1), x.unbind(1), strict=True):
        states.append(state := a * state + b)
    return torch.stack(states, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lengths", nargs="*", type=int, default=[32, 512, 2048])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--backward", action="store_true")
    options = parser.parse_args()
    inputs = {"decay": "f32[batch,length,dim] 0.5..1", "x": "f32[batch,length,dim]"}
    for number, length in enumerate([8, *options.lengths]):
        started, sizes = time.process_time(), {"batch": 8, "length": length, "dim": 256}
        problem = kernelproof.define(scan, inputs=inputs, sizes=sizes, free=["batch", "dim"], backward=options.backward)
        kernelproof.assert_correct(scan, problem, device=options.device)
        if number:  # The first loads torch's modules.
            print(f"{length:6} steps: {time.process_time() - started:.1f} s of processor time", flush=True)


if __name__ == "__main__":
    main()
