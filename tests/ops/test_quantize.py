"""The operation `quantize`: its keys, what it allows, and what it catches."""

import gfloat
import numpy as np
import pytest
from gfloat.formats import format_info_mxfp4_e2m1, format_info_mxfp6_e3m2, format_info_mxfp8_e4m3
from support import fails, on_any_arrays

import kernelproof
from kernelproof import InputError, check
from kernelproof.numerics.packing import unpack
from kernelproof.ops import parse_problem
from kernelproof.ops.mutation import zeroing
from kernelproof.ops.quantize.numpy_kernel import Design, kernel
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options


def designed(keys, **changes):
    problem = parse_problem(f"quantize:{keys}")
    return kernel(problem, Design(**changes)), problem


@pytest.mark.slow
def test_edge_cases_pass_by_division_and_by_a_reciprocal():
    for number, line in enumerate(kernelproof.problems("edges", op="quantize")[::3]):
        kernelproof.assert_correct(kernel(parse_problem(line), Design(multiplies=number % 2 == 0)), line)


@pytest.mark.parametrize(
    ("out", "info"),
    [("f8e4m3", format_info_mxfp8_e4m3), ("f6e3m2", format_info_mxfp6_e3m2), ("f4e2m1", format_info_mxfp4_e2m1)],
)
def test_our_mx_blocks_are_those_of_an_independent_library(out, info):
    quantize, problem = designed(f"rows=6,cols=32,out={out},scale=mx")
    x = np.random.default_rng(0).normal(size=(6, 32)).astype(np.float32) * 10 ** np.arange(6)[:, None]
    values, scales = quantize(x, "down")
    codes = (unpack(values, problem.out) if problem.is_packed else values).view(np.uint8)
    for row, scale, own in zip(x.astype(np.float64), scales, codes, strict=True):
        due = gfloat.encode_block(
            info, block_scale := gfloat.compute_scale_amax(info.etype.emax, row), row / block_scale
        )
        assert [*scale, *own] == list(due)


def test_flushed_subnormal_results_are_not_called_unwritten():
    right, problem = designed("rows=8,cols=300,out=f8e4m3,scale=row")

    def flushing(x):
        values, scales = right(x)
        return np.where(abs(values.astype("f4")) < 2**-6, 0, values).astype(values.dtype), scales

    assert check(flushing, problem).cause == "subnormal results are flushed to zero"


@pytest.mark.parametrize("exponent", ["down", "up"])
def test_edges_catch_an_exponent_that_is_too_large_at_powers_of_two(exponent):
    for line in kernelproof.problems("edges", op="quantize", scale="mx", exponent=exponent, rows=[1, 40]):
        problem = parse_problem(line)
        edge = 0.5 if exponent == "down" else np.frexp(problem.out.largest)[0]
        design = Design(largest=lambda a, edge=edge: np.where(np.frexp(a)[0] == edge, 2 * a, a))
        assert check(kernel(problem, design), line).cause.startswith("the exponent is one too large"), line


@pytest.mark.parametrize("keys", ["scale=tensor", "scale=row", "scale=128x128", "scale=mx"])
@pytest.mark.parametrize(
    "place", [np.s_[:, -1], np.s_[:, 0], np.s_[-1]], ids=["last column", "first column", "last row"]
)
def test_a_maximum_that_misses_an_end_fails(keys, place):
    assert fails(*designed(f"rows=1100,cols=300,dtype=bf16,{keys}", sizes=lambda x: zeroing(place)(abs(x))))


@pytest.mark.parametrize(
    "keys", ["rows=1,cols=1024,scale=row", "rows=3,cols=1100,scale=1x512", "rows=160,cols=64,scale=tensor"]
)
def test_the_largest_values_lie_in_every_lane_and_every_sixteenth_of_a_block(keys):
    right, problem = designed(keys)
    (height, width), places = problem.block, []

    def spy(x):
        places.extend(divmod(abs(x[top : top + height, left : left + width]).argmax(), width) for top, left in corners)
        return right(x)

    corners = [(top, left) for top in range(0, problem.rows, height) for left in range(0, problem.cols, width)]
    assert check(spy, problem)
    rows, columns = np.array(places).T
    assert len(set(columns % 32)) == 32
    assert len(set(columns * 16 // width)) == 16
    assert len(set(rows * 16 // height)) == min(height, 16)


def test_a_maximum_that_skips_the_middle_of_a_row_gives_a_wrong_exponent():
    problem = parse_problem("quantize:rows=1,cols=1024,scale=row,exponent=down")
    skipping = kernel(problem, Design(sizes=lambda x: zeroing(np.s_[:, 256:320])(abs(x))))
    assert all(fails(skipping, problem, seed) for seed in range(4))


def test_usual_mistakes_in_a_scale_are_named():
    right, problem = designed("rows=33,cols=200,scale=row")

    def with_inverse_scales(x):
        out, scale = right(x)
        return out, 1 / scale

    assert check(with_inverse_scales, problem).cause.startswith("the scales are inverted")
    without_abs = designed("rows=33,cols=200,scale=row", sizes=lambda x: x)
    assert check(*without_abs).cause.startswith("some blocks' maxima miss their largest magnitude")


def test_values_must_fit_the_scale_that_the_kernel_gave():
    """With a scale that is one step too large, ties are ties no more."""
    nudged, problem = designed("rows=8,cols=256,out=i8,scale=row", largest=lambda a: np.nextafter(a, np.inf) * (a != 0))
    assert check(nudged, problem)

    def with_other_scales(x):
        return nudged(x)[0], kernel(problem)(x)[1]

    assert check(with_other_scales, problem).cause == "ties are not rounded to even"


@pytest.mark.parametrize(
    ("out", "in_scale", "in_value", "passes"),
    [
        ("f8e4m3", True, False, True),
        ("f8e4m3", False, True, True),
        ("f8e4m3", False, False, False),
        ("i8", True, False, True),
        ("i8", False, False, False),
    ],
)
def test_a_nan_must_show_in_its_value_or_its_scale(out, in_scale, in_value, passes):
    quantize, problem = designed(
        f"rows=9,cols=64,out={out},scale=row",
        sizes=lambda x: abs(x) if in_scale else np.fmax(abs(x), 0),
        rounding=lambda x: x if in_value else np.nan_to_num(x),
    )
    verdict = check(quantize, problem)
    assert verdict.passed if passes else "give nan=any" in verdict.cause
    assert check(quantize, f"{problem},nan=any")


def test_a_kernel_may_write_column_major_scales_and_meets_the_requirements():
    right, problem = designed("rows=300,cols=200,dtype=bf16,scale=1x128,view_scale=transposed")

    def quantize(x, out, scale):
        assert len(x) == 1 or scale.strides[0] < scale.strides[1]
        out[...], scale[...] = right(x)

    kernelproof.assert_correct(quantize, problem, require=["deterministic", "batch-invariant"])


@pytest.mark.torch
def test_expanded_rows_follow_their_scales_on_a_gpu(fused_check, fused_engine):
    line = "quantize:rows=300,cols=70,dtype=bf16,out=f8e4m3,scale=1x32"
    assert fused_check(on_any_arrays(parse_problem(line), fused_engine.device), line)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys", ["scale=tensor", "out=i8,scale=row", "scale=128x128", "scale=mx", "scale=mx,exponent=up"]
)
def test_torchs_casts_pass_on_a_gpu(keys):
    problem = parse_problem(f"quantize:rows=300,cols=200,dtype=bf16,{keys}")
    verdict = BoundBackend.choose("torch", "cuda", None).check(problem, Options())
    assert verdict.passed, verdict


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("out=bf16", "expected i8, or a type of FP8"),
        ("out=i4", "expected i8, or a type of FP8"),
        ("out=f4e2m1,scale=mx,rounding=truncate", "only as rounded to nearest"),
        ("scale=0x4", "expected tensor, row, mx"),
        ("out=i8,scale=mx", "are for floating types"),
        ("out=f4e2m1,scale=row", "give scale=mx"),
        ("scale=mx,exponent=none", "is a power of two"),
        ("out=f6e2m3,scale=mx", "fills no whole bytes"),
    ],
)
def test_keys_that_make_no_sense_say_why(keys, message):
    with pytest.raises(InputError, match=message):
        parse_problem(f"quantize:rows=4,cols=34,{keys}")
