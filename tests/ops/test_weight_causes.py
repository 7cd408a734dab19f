"""A kernel that misreads integer weights or a 2:4 index fails in `edges`, and the cause names its fault."""

import functools
import re

import numpy as np
import pytest

from kernelproof import check
from kernelproof.ops import parse_problem
from kernelproof.ops.matmul.mutants import misplacing
from kernelproof.ops.mutation import misreading, solving, zeroing
from kernelproof.ops.weight_only_matmul import mutants
from kernelproof.ops.weight_only_matmul.numpy_kernel import kernel
from kernelproof.plan.inputs import make_plan

I4 = "dtype=bf16,dtype_b=i4,scale_b=1x64,pack=1"
U4 = "dtype=f16,dtype_b=u4,scale_b=1x128,zeros_b=1,pack=1"
I8 = "m=1,dtype_b=i8,scale_b=row"
I8_WITH_ZEROS = "k=202,dtype_b=i8,scale_b=1x64,zeros_b=1"
LONG = "k=8320,dtype_b=i8,scale_b=row"


@functools.cache
def edge_case(keys):
    """Return the first problem of `edges` that has these keys."""
    ids = (case.id for case in make_plan(["edges:matmul"]).cases)
    return parse_problem(next(each for each in ids if set(keys.split(",")) <= set(re.split("[:,]", each))))


def misread(**changes):
    return misreading(kernel, **changes)


def of_next_group(table):
    return np.concatenate([table[1:], table[-1:]])


FAULTS = [
    (I4, mutants.SWAPPED_NIBBLES, "the nibbles of each byte are swapped"),
    (I4, mutants.SHARED_SCALES, "the scale of another group is used: one serves two groups"),
    (I4, solving(kernel, dtype_b="u4"), "signed weights are read as unsigned"),
    (I4, misread(scale_b=np.ones_like), "the scales are ignored"),
    (I4, misread(scale_b=abs), "the signs of the scales are lost"),
    (I8, misread(b=lambda b: b.view("u1")), "signed weights are read as unsigned"),
    (I8, misread(b=lambda b: np.maximum(b, -127)), "the weight -128 is read as -127"),
    (I8, misread(b=lambda b: b * (b != 127)), "the weight 127 is read as 0"),
    (I8_WITH_ZEROS, misread(zeros_b=lambda zeros: zeros.view("u1")), "signed zero points are read as unsigned"),
    (U4, solving(kernel, dtype_b="i4"), "unsigned weights are read as signed"),
    (U4, misread(zeros_b=lambda zeros: zeros + 1), "the zero points are one too large"),
    (U4, misread(zeros_b=lambda zeros: (zeros - 1) & 15), "the zero points are one too small"),
    (U4, misread(zeros_b=lambda zeros: np.full_like(zeros, 8)), "the zero points are ignored: 8 is"),
    (U4, misread(zeros_b=lambda zeros: ((zeros - 1) & 15) + 1), "the zero point 0 is read as 16"),
    (U4, misread(zeros_b=of_next_group), "the zero point of another group is used: each group gets that of the next"),
    (U4, misread(zeros_b=of_next_group, scale_b=of_next_group), "the scale of another group is used, with its zero"),
    (LONG, misread(a=zeroing(np.s_[:, -1])), "1 term is missing: k = 8319"),
    (LONG, misread(a=zeroing(np.s_[:, 4096:4104])), "8 terms are missing: k = 4096 to 4103"),
]


@pytest.mark.parametrize(("keys", "plant", "cause"), FAULTS, ids=[cause for *_, cause in FAULTS])
def test_edges_name_a_misreading(keys, plant, cause):
    problem = edge_case(keys)
    verdict = check(plant(problem), problem)
    assert verdict.cause.startswith(cause)
    assert not verdict.findings.declaration


@pytest.mark.parametrize("keys", ["layout=nt,view_out=transposed", "layout=tn,view_scale_b=transposed,pad_b=3"])
@pytest.mark.parametrize("sizes", ["m=1,n=40", "m=40,n=1", "m=7,n=9"])
def test_a_cause_is_found_in_any_layout(sizes, keys):
    problem = parse_problem(f"matmul:{sizes},k=128,dtype=bf16,dtype_b=u4,scale_b=1x32,zeros_b=1,pack=1,{keys}")
    assert "nibbles" in check(mutants.SWAPPED_NIBBLES(problem), problem).cause


@pytest.mark.parametrize("value", [-128, -2, 77, 126])
@pytest.mark.parametrize("sizes", ["m=3,n=16,k=128", "m=1,n=32,k=2048"])
def test_declared_partials_hide_no_misread_weight(sizes, value):
    problem = parse_problem(f"matmul:{sizes},dtype=bf16,dtype_b=i8,scale_b=row,partials=bf16")
    assert "one term in each sum" in check(misread(b=lambda b: b + (b == value))(problem), problem).reason


def test_declared_partials_hide_no_misread_zero_point():
    problem = parse_problem("matmul:m=3,n=16,k=128,dtype=bf16,dtype_b=i8,scale_b=1x64,zeros_b=1,partials=bf16")
    assert check(misread(zeros_b=lambda zeros: np.maximum(zeros, -127))(problem), problem).wrong


def test_a_narrow_accumulator_is_cheaper_arithmetic():
    def in_f16(a, b, scale_b):
        weights = (b.astype("f4") - 8) * scale_b.astype("f4")
        parts = zip(np.split(a.astype("f4"), 8, 1), np.split(weights, 8), strict=True)
        return sum((left @ right).astype("f2") for left, right in parts)

    verdict = check(in_f16, "matmul:m=17,n=64,k=128,dtype=f16,dtype_b=u4,scale_b=row")
    assert "scales that are powers of two" in verdict.reason
    assert verdict.cause.endswith("declare it with partials=")
    assert verdict.findings.declaration == "partials"


@pytest.mark.parametrize(
    ("keys", "lost", "cause"),
    [
        ("n=32,k=4112,dtype=f8e4m3,layout=nt,scale=row", -1, "1 term is missing: k = 4111"),
        ("n=140,k=2048,dtype=f8e4m3,scale=1x128,scale_b=128x128", np.s_[16:32], "16 terms are missing: k = 16 to 31"),
        ("n=9,k=2048,dtype=bf16,layout=tt,pad_b=3", 0, "1 term is missing: k = 0"),
        ("m=20,n=9,dtype=f8e4m3,group_axis=k,scale=tensor", -1, "1 term is missing: k = 17"),
    ],
)
def test_terms_that_a_group_loses_are_no_cheaper_arithmetic(keys, lost, cause):
    problem = parse_problem(f"matmul:groups=1+0+18,{keys}")
    verdict = check(misreading(problem.op.numpy_kernel, a=zeroing(np.s_[:, lost]))(problem), problem)
    assert verdict.cause.startswith(cause)


@pytest.mark.parametrize(
    ("side", "kept", "taken_for", "cause"),
    [
        ("a", (1, 3), (1, 2), "keeps terms 1 and 3, term 3 is taken for term 2"),
        ("b", (3,), (0,), "keeps only term 3, term 3 is taken for term 0"),
        ("b", (0, 2), (2, 0), "keeps terms 0 and 2, term 0 is taken for term 2, and other values are misplaced too"),
    ],
)
def test_edges_name_a_wrong_index(side, kept, taken_for, cause):
    problem = edge_case(f"k=144,dtype=bf16,sparse={side}")
    found = check(misplacing(kept, taken_for)(problem), problem).cause
    assert found == f"a 2:4 index is wrong: where a group of four {cause}"


def test_a_sparse_matmul_has_the_causes_of_a_plain_one():
    verdict = check(lambda a, b, sparse: a[:, :-8] @ b[:-8], "matmul:m=33,n=40,k=64,sparse=a")
    assert verdict.cause == "8 terms are missing: k = 56 to 63"
