"""The Triton path gives the plain path's verdicts: on a GPU if there is one, else in Triton's interpreter."""

import numpy as np
import pytest
from random_problems import random_problem
from support import why_no_gpu

from kernelproof.devices import open_device
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.sweep import Sweeper
from kernelproof.ops.base import Sampling

pytestmark = [pytest.mark.torch, pytest.mark.triton, pytest.mark.filterwarnings("ignore::DeprecationWarning:triton")]


def supported(seeds):
    problems = (random_problem(seed, largest=40, longest=40) for seed in seeds)
    return [p for p in problems if "flip" not in str(p) and p.output.size and p.k and p.batch < 17]


def count(device, add):
    from kernelproof.devices.batched import Counters, Sweeps

    sweeps, counters = Sweeps(device, 2), Counters(device)
    add(sweeps)
    sweeps.launch(0, counters.new())
    return counters.latest()


@pytest.mark.parametrize(("number", "problem"), list(enumerate(supported(range(50)))), ids=str)
def test_both_paths_write_and_judge_alike(number, problem, monkeypatch):
    if number % 2:  # As large arrays are walked: a row at a time, and several rounds in a tile.
        monkeypatch.setattr("kernelproof.devices.batched._FEWEST_TILES", 1)
        monkeypatch.setattr("kernelproof.devices.batched._LANE_BITS", 10 if not why_no_gpu() else 5)
    device = open_device("cpu" if why_no_gpu() else "cuda", "torch")
    plain, out, rng = Sweeper(device), problem.output.format, np.random.default_rng(0)
    *_, trial = problem.trials(Sampling(0, 1, False, False))
    for operand in problem.inputs:
        buffer, patches = Buffer(plain, operand), list(trial.data(operand.name))
        buffer.poison(1)
        count(device, lambda sweeps: sweeps.gather(0, buffer.region, patches))  # noqa: B023
        assert not device.any(plain.differs(buffer.bits, patches))
        buffer.bits[-1, -1, -1] ^= 1
        assert count(device, lambda sweeps: sweeps.gather(1, buffer.region, patches, check=0)) == 1  # noqa: B023
        assert not device.any(buffer.damaged())

    (answer,) = trial.answers()
    cells, buffer = (answer.rows[:, :, None], answer.cols[:, None, :]), Buffer(plain, problem.output)
    bits, verdicts = buffer.bits, []
    for end in (answer.content.low, answer.content.high):
        bits[...] = device.upload(out.encode(end[cells]))
        for step in (1, -1, 1 << 8 * out.itemsize - 2):
            place = tuple(rng.integers(problem.output.shape))
            bits[place] += step
            verdicts.append(plain.any_wrong(bits, out, [answer]))
            assert count(device, lambda sweeps: sweeps.judge(0, buffer.region, out, [answer])) == verdicts[-1]
            bits[place] -= step
    assert any(verdicts)
