"""Errors judged together: faults that stay within a wide bound fail, and correct kernels keep their margin."""

import dataclasses
import functools
import runpy
import sys

import numpy as np
import pytest

from kernelproof import check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.formats import BF16, E4M3, F16, F32, F64
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.index_maps import nested_map
from kernelproof.numerics.intervals import Cast, Estimate
from kernelproof.numerics.spread import JointAnswer, Spread, TrendKind
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Call, Sample, Sampling
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.failure import FailureKind
from kernelproof.verify.options import Options
from kernelproof.verify.scripts import write_script
from kernelproof.verify.symptoms import symptom

FACTOR = 1.2345
LINE = "rms_norm:rows=300,cols=512,dtype=bf16"


def trend(got, reference, spread, fmt=BF16, **cast):
    view = GatherView((0, 0, 0), (1, *reference.shape), None, None, None)
    joint = JointAnswer.of(HOST, Cast(fmt, **cast), Estimate(reference, abs(reference)), spread, view)
    selected = joint.select(fmt.encode(got)[None], np.asarray)
    found = joint.trend(selected)
    assert joint.flag(selected).item() == (found.severity > 1)
    return found


def truncated(values, fmt=BF16):
    bits = fmt.encode(values)
    return fmt.decode(bits - (abs(fmt.decode(bits)) > abs(values)))


@pytest.mark.parametrize("fmt", [E4M3, BF16, F16, F32])
@pytest.mark.parametrize("noise", [0, 0.01, 0.5, 3, 100])
def test_correct_results_keep_a_margin_of_four(fmt, noise):
    rng = np.random.default_rng(0)
    for shape in [(1, 1), (1, 7), (8, 16), (64, 200)]:
        normal = rng.normal(size=shape)
        near_a_tie = 1 + fmt.roundoff * (1 + 1e-3 * normal)
        for reference in (normal, abs(normal), np.exp(2 * normal), 1 + fmt.roundoff * (0.6 + normal / 50), near_a_tie):
            deviation = min(noise * fmt.roundoff, 0.05) * abs(reference)
            error = deviation * (rng.normal(size=shape) + rng.normal(size=(shape[0], 1)) + 0.1)
            spread = Spread(deviation, deviation / 10, deviation, sharers=shape[1])
            assert trend(reference + error, reference, spread, fmt).severity < 0.25
            cut = truncated(reference + error, fmt)
            assert trend(cut, reference, spread, fmt, may_truncate=True).severity < 0.25


def test_equal_values_may_all_fall_to_the_other_side_of_a_tie():
    reference = np.full((100, 100), 1 + BF16.roundoff - 1e-7)
    assert trend(reference + 2e-7, reference, Spread(1e-7, 0.0)).severity < 0.25


@pytest.mark.parametrize(("fmt", "size"), [(BF16, 1.0), (BF16, 1e-30), (F32, 1e30), (F64, 1e-200), (F64, 1e200)])
def test_each_kind_of_fault_is_named_and_measured(fmt, size):
    rng = np.random.default_rng(1)
    reference, noise = size * rng.normal(size=(2, 64, 200))
    unit = 4 * fmt.roundoff
    right, spread = reference + unit * noise, Spread(unit * size, 0.0)
    for got, kind, amount in (
        (right * (1 + unit), TrendKind.SCALE, unit),
        (right * (1 - unit), TrendKind.SCALE, -unit),
        (right - unit * size, TrendKind.OFFSET, -unit * size),
        (reference + 8 * unit * noise, TrendKind.SCATTER, 8),
    ):
        found = trend(got, reference, spread, fmt)
        assert (found.kind, found.severity > 1) == (kind, True)
        assert found.size == pytest.approx(amount, rel=0.15, abs=0)


def test_values_that_cannot_be_judged_take_no_part():
    reference = np.array([[np.nan, np.inf, 0, 1e-7, 65000, 1, -2]])
    assert trend(reference, reference, Spread(0.0, 0.0), F16).values == 2
    assert trend(reference[:, :5], reference[:, :5], Spread(0.0, 0.0), F16).severity == 0


def multiplying_samples(problem, xp, sampling, least_bound=0.0):
    """One call of an operation that multiplies by a constant, under a bound of 10%. The map of its rows is nested."""

    def build(sample):
        xp, (rows, cols) = sample.xp, problem.output.axes
        outer, inner = sample.index_map("outer", 10, 4), sample.index_map("inner", 30, 8)
        maps = {rows: nested_map(xp, outer.map, inner.map, 8), cols: sample.index_map("column", 512, 200).map}
        x = sample.draw((33, 200), problem.dtype)  # No row has the last code.
        sample.input("x", x, **maps)
        sample.input("weight", sample.draw((512,), problem.params))
        estimate = Estimate(FACTOR * x, 0.1 * abs(x) + least_bound)
        sample.expect("out", estimate, Spread(abs(x) * 2.0**-10, abs(x) * 2.0**-20), **maps)

    yield Sample(problem, xp, sampling, Call(Pass.ACCURACY), build)


def multiplying_problem(**bounds):
    problem, samples = parse_problem(LINE), functools.partial(multiplying_samples, **bounds)
    return dataclasses.replace(problem.op, samples=samples, probe="").problem(problem.fields())


@pytest.fixture
def multiplying():
    return multiplying_problem()


def test_each_cell_is_read_once_whatever_the_maps(multiplying):
    (sample,) = multiplying_samples(multiplying, HOST, Sampling())
    (view,), joint = sample.answers["out"], sample.joint_answers["out"]
    output = BF16.encode(view.content.reference)[view.rows[0][:, None], view.columns[0]]
    selected = joint.select(output[None], np.asarray)
    assert np.array_equal(selected[:32], BF16.encode(view.content.reference[:32]))
    assert joint.trend(selected).values == np.count_nonzero(view.content.reference[:32])


KERNEL = """
import numpy as np

def kernel(x, weight, eps):
    y = x.astype(np.float64) * 1.2345
    return (FINISH).astype(x.dtype)
"""


@pytest.mark.parametrize("fault", ["1.02 * y", "y + 0.001", "y * (1 + 0.05 * np.sin(1e3 * y))"])
def test_the_script_for_a_bug_report_shows_the_fault_until_it_is_mended(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    problem, file, script = multiplying_problem(least_bound=0.01), tmp_path / "kernel.py", tmp_path / "script.py"
    file.write_text(KERNEL.replace("FINISH", fault))
    bound = BoundBackend.choose(f"{file}:kernel", "cpu", "numpy")
    verdict = bound.check(problem, Options())
    assert verdict.findings.failure.kind is FailureKind.WRONG_TOGETHER
    script.write_text(write_script(bound, problem, Options(), verdict))
    for finish, exit_code in ((fault, 1), ("y", 0)):
        file.write_text(KERNEL.replace("FINISH", finish))
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(script), run_name="__main__")
        assert ended.value.code == exit_code


@pytest.mark.parametrize("way", ["numpy", *(pytest.param(way, marks=pytest.mark.torch) for way in ("host", "fused"))])
def test_a_check_reports_errors_that_are_wrong_together(way, multiplying, request):
    def checked(finish, problem=multiplying):
        def kernel(x, weight, eps):
            if way == "numpy":
                return finish(x.astype(np.float64) * FACTOR).astype(x.dtype)
            return x.new_tensor(BF16.round(finish(x.cpu().double().numpy() * FACTOR)))

        if way == "fused":
            return request.getfixturevalue("fused_check")(kernel, problem)
        return check(kernel, problem, **({"arrays": "torch", "compare": "host"} if way == "host" else {}))

    right = checked(lambda y: y)
    assert (right.passed, right.findings.slow_path) == (True, "")
    assert checked(truncated, multiplying.declaring(["rounding"]))
    cut, large = checked(truncated), checked(lambda y: 1.02 * y)
    assert cut.cause == "results are truncated, not rounded: it passes with rounding=truncate declared"
    assert (large.cause, large.findings.failure.kind) == ("the results are 2.0% too large", FailureKind.WRONG_TOGETHER)
    assert large.reason.startswith("each value is within its bound, but together they are 2.0% too large on average")
    partly_beyond = checked(lambda y: y * (1.08 + 0.003 * np.sin(1e3 * y)))
    assert 0 < partly_beyond.wrong < multiplying.output.size / 2
    assert partly_beyond.cause == "the results are 8.0% too large"
    assert symptom(multiplying, large) == "rms_norm: the results are too large"
