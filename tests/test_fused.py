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


@pytest.fixture
def sweepers(monkeypatch):
    from kernelproof.devices.fused import FusedSweeper

    monkeypatch.setattr(FusedSweeper, "fewest_elements", 0)
    device = open_device("cpu" if why_no_gpu() else "cuda", "torch")
    yield Sweeper(device), FusedSweeper(device)
    if FusedSweeper.failure:
        raise FusedSweeper.failure


@pytest.mark.parametrize("problem", supported(range(50)), ids=str)
def test_both_paths_write_and_judge_alike(problem, sweepers):
    plain, fused = sweepers
    device, out, rng = plain.device, problem.output.format, np.random.default_rng(0)
    *_, trial = problem.trials(Sampling(0, 1, False, False))
    for operand in problem.inputs:
        buffer = Buffer(fused, operand)
        buffer.poison(1)
        fused.write(buffer.bits, trial.data(operand.name))
        assert not any(device.any(each.differs(buffer.bits, trial.data(operand.name))) for each in sweepers)
        buffer.bits[-1, -1, -1] ^= 1
        assert all(device.any(each.differs(buffer.bits, trial.data(operand.name))) for each in sweepers)
        assert not device.any(buffer.damaged())

    (answer,) = trial.answers()
    cells, bits = (answer.rows[:, :, None], answer.cols[:, None, :]), Buffer(fused, problem.output).bits
    verdicts = []
    for end in (answer.content.low, answer.content.high):
        bits[...] = device.upload(out.encode(end[cells]))
        assert not fused.any_wrong(bits, out, [answer])
        for step in (1, -1, 1 << 8 * out.itemsize - 2):
            place = tuple(rng.integers(problem.output.shape))
            bits[place] += step
            verdicts.append(plain.any_wrong(bits, out, [answer]))
            assert fused.any_wrong(bits, out, [answer]) == verdicts[-1]
            bits[place] -= step
    assert any(verdicts)
