"""Which stress each call gets, and what a failure under it is blamed on. Kernels here go wrong by the flags alone.

test_gpu_faults.py has the real faults.
"""

import contextlib
import dataclasses
import itertools

import numpy as np
import pytest

from kernelproof import check
from kernelproof.devices import open_device
from kernelproof.devices.stress import Stress, Stressor
from kernelproof.verify.engine import engine_for

LINE = "matmul:m=40,n=40,k=40"


class Recording(Stressor):
    can_stress = True

    def __init__(self):
        super().__init__(open_device())
        self.seen = []

    @contextlib.contextmanager
    def call(self, stress, patience_s):
        self.seen.append(stress)
        yield


@pytest.fixture
def stressor(monkeypatch):
    recording = Recording()
    engine = dataclasses.replace(engine_for(open_device()), new_stressor=lambda: recording)
    monkeypatch.setattr("kernelproof.verify.check.engine_for", lambda device, on_host: engine)
    return recording


def wrong_if(stressor, condition):
    def kernel(a, b, out):
        np.matmul(a, b, out=out)
        if condition(stressor.seen[-1]):
            out[:20] += 1

    return kernel


def starts_early(stress):
    return Stress.DELAY in stress and Stress.WAIT_BEFORE not in stress


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        (lambda stress: starts_early(stress) and Stress.DEFAULT_STREAM not in stress, "declare stream=default"),
        (starts_early, "it starts on another stream"),
        (lambda stress: Stress.DELAY in stress and Stress.WAIT_AFTER not in stress, "current stream does not wait"),
        (lambda stress: Stress.DIRTY_SHARED in stress, "it reads shared memory"),
        (lambda stress: Stress.DIRTY_SCRATCH in stress, "it reads scratch memory"),
        (lambda stress: Stress.LOAD in stress, "only under load, in 100 of 100 calls"),
    ],
)
def test_a_failure_is_blamed_on_the_stress_that_it_needs(condition, cause, stressor):
    stressor.allocations = 1
    verdict = check(wrong_if(stressor, condition), LINE, repeat=4)
    assert cause in verdict.cause
    assert "intermittent" not in verdict.cause


def test_a_race_that_needs_no_load_is_not_blamed_on_it(stressor):
    turns = itertools.count()
    assert check(wrong_if(stressor, lambda stress: next(turns) % 7 == 1), LINE).cause.startswith("intermittent")


def test_repeat_multiplies_the_calls_under_load(stressor):
    assert check(wrong_if(stressor, lambda stress: False), LINE, repeat=10)
    assert sum(Stress.LOAD in stress for stress in stressor.seen) == 8
    assert not any(stress & (Stress.DIRTY_SCRATCH | Stress.DEFAULT_STREAM) for stress in stressor.seen)


def test_a_delay_that_ran_out_is_tried_once_more(stressor):
    stressor.delay_ran_out = lambda: True
    assert "the delay" in check(wrong_if(stressor, lambda stress: False), f"{LINE},stream=default").note
    assert [Stress.DELAY in stress for stress in stressor.seen] == [False, False, True, True]
    assert all(Stress.DEFAULT_STREAM in stress for stress in stressor.seen)
