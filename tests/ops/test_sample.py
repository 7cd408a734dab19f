"""`Sample` expands tables by their index maps."""

import numpy as np
import pytest

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.intervals import Estimate
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Call, Sample, Sampling


@pytest.mark.parametrize(("sizes", "axis"), [("rows=1,cols=3", "row"), ("rows=3,cols=1", "column")])
def test_an_axis_of_length_one_follows_its_map(sizes, axis):
    table, maps = np.arange(9.0).reshape(3, 3), {axis: np.array([2], np.int32)}

    def build(sample):
        sample.input("x", table, **maps)
        sample.expect("out", Estimate(table, 0 * table), **maps)

    sample = Sample(parse_problem(f"quantize:{sizes}"), HOST, Sampling(), Call(Pass.EXACT), build)
    (given,), (due,) = sample.inputs["x"], sample.answers["out"]
    picked = list(table[2] if axis == "row" else table[:, 2])
    assert list(given.content.bits.view(np.float32).ravel()) == picked
    assert list(due.content.reference.ravel()) == picked
