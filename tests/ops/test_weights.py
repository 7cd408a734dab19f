"""Matmuls with integer weights, 2:4 sparsity and FP8 groups: their keys, what they allow, and what they catch."""

import functools
import itertools

import numpy as np
import pytest

import kernelproof
from kernelproof import InputError, check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.dot_products import MatrixUnits
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.ops.matmul.mutants import misplacing
from kernelproof.ops.mutation import cut, misreading, through_f16, zeroing
from kernelproof.ops.sample import LeftOut, Sampling
from kernelproof.ops.weight_only_matmul import mutants, numpy_kernel
from kernelproof.plan import simpler
from kernelproof.plan.search.space import spaces_of
from kernelproof.plan.suites import suite_ids
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

U4 = "matmul:m=9,n=32,k=2048,dtype=bf16,dtype_b=u4,scale_b=1x64,zeros_b=1"


def edges(*texts):
    """The cases that hold all these texts. Reading the whole suite would take a second."""
    return [
        parse_problem(line) for line in suite_ids(REGISTRY["matmul"], "edges") if all(text in line for text in texts)
    ]


def correct(problem):
    return problem.op.numpy_kernel(problem)


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ("dtype=f32,dtype_b=i4", "go with a 16-bit A"),
        ("dtype=i4", "give A a 16-bit type, as in dtype=bf16,dtype_b=i4"),
        ("dtype_b=i8", "no dtype is given"),
        ("dtype=f16,dtype_b=f8e4m3,zeros_b=1", "only integer weights have zero points"),
        ("dtype=f16,dtype_b=u4,zeros_b=1", "there are none; give scale_b"),
        ("dtype=f16,dtype_b=u4,scale_b=mx", "take none, row, or 1xN"),
        ("dtype=f16,dtype_b=u4,scale_b=1x0", "take none, row, or 1xN"),
        ("dtype=f16,dtype_b=i8,pack=1", "an i8 fills one"),
        ("dtype=f16,dtype_b=i4,pack=1,k=7", "fills no whole bytes"),
        ("dtype=f16,dtype_b=i4,sparse=b", "sparse does not go with dtype_b=i4"),
        ("sparse=a,k=6", "must be a multiple of 4"),
        ("sparse=b,view_b=broadcast_rows", "cannot be broadcast along K"),
        ("sparse=a,dtype=f4e2m1", "prune FP4 in pairs"),
        ("groups=3+5,dtype=bf16,scale=row", "are for FP8 inputs"),
        ("groups=3+5,dtype=bf16,dtype_b=f8e4m3", "mixes only FP8 types"),
        ("groups=3+5,dtype=f8e4m3,group_axis=k,scale=1x128", "would span two groups"),
    ],
)
def test_keys_that_make_no_sense_say_why(keys, why):
    with pytest.raises(InputError, match=why):
        parse_problem(f"matmul:m=8,n=8,{keys}" + ("" if ",k=" in keys else ",k=8"))


def test_two_i8_operands_are_still_a_plain_matmul():
    assert str(parse_problem("matmul:m=1,n=1,k=1,dtype=i8,dtype_b=int8")) == "matmul:m=1,n=1,k=1,dtype=i8"


def test_edges_catch_swapped_nibbles_and_one_scale_for_two_groups():
    for problem in edges("m=17,", "4,", "scale_b=1x", "pack=1")[::3]:
        assert check(numpy_kernel.kernel(problem, rounds_weights=True), problem)
        assert check(mutants.SWAPPED_NIBBLES(problem), problem).wrong
        assert check(mutants.SHARED_SCALES(problem), problem).wrong


def expanded(b, scale_b, zeros_b):
    return b.astype("f4"), scale_b.astype("f4").repeat(64, 0), zeros_b.astype("f4").repeat(64, 0)


def with_rounded_products(a, b, scale_b, zeros_b):
    q, s, z = expanded(b, scale_b, zeros_b)
    weights = (q * s).astype(a.dtype) - (z * s).astype(a.dtype)
    return (a.astype("f4") @ weights.astype("f4")).astype(a.dtype)


def with_zero_points_last(a, b, scale_b, zeros_b):
    q, s, z = expanded(b, scale_b, zeros_b)
    return (a.astype("f4") @ (q * s) - a.astype("f4") @ (z * s)).astype(a.dtype)


def with_rounded_parts(a, b, scale_b, zeros_b):
    q, s, z = expanded(b, scale_b, zeros_b)
    parts = zip(np.split(a.astype("f4"), 8, 1), np.split((q - z) * s, 8), strict=True)
    return sum((left @ right).astype(a.dtype) for left, right in parts)


def with_scaled_groups(a, b, scale_b, zeros_b, sums_in="f4"):
    q, _, z = expanded(b, scale_b, zeros_b)
    groups = zip(np.split(a.astype("f4"), len(scale_b), 1), np.split(q - z, len(scale_b)), scale_b, strict=True)
    with np.errstate(all="ignore"):
        return sum((left @ right).astype(sums_in) * scale.astype("f4") for left, right, scale in groups).astype(a.dtype)


def with_an_addend(a, b, scale_b, zeros_b):
    q, s, z = expanded(b, scale_b, zeros_b)
    middle = 8 if b.dtype == np.uint8 else 0
    weights = ((q - middle) * s + ((middle - z) * s).astype(a.dtype)).astype(a.dtype)
    return (a.astype("f4") @ weights.astype("f4")).astype(a.dtype)


@pytest.mark.parametrize("kernel", [with_rounded_products, with_zero_points_last, with_scaled_groups, with_an_addend])
@pytest.mark.parametrize("types", ["dtype=bf16,dtype_b=u4", "dtype=f16,dtype_b=i8"])
def test_each_usual_way_to_dequantise_passes(kernel, types):
    kernelproof.assert_correct(kernel, U4.replace("dtype=bf16,dtype_b=u4", types))


def test_rounded_parts_need_declaring_and_then_a_lost_term_still_shows():
    assert not check(with_rounded_parts, U4)
    problem = parse_problem(f"{U4},partials=bf16")
    assert check(with_rounded_parts, problem)
    wide = problem.from_fields(problem.fields() | {"m": "64"})
    assert "in the exact pass" in check(misreading(correct, a=zeroing(np.s_[:, -1]))(wide), wide).reason


@np.errstate(all="ignore")
def cast_before_scaling(a, b, scale_b):
    return (a.astype("f4") @ b.astype("f4")).astype("f2") * scale_b


@pytest.mark.parametrize("keys", ["k=4096,dtype_b=i8", "k=32,dtype_b=i4"])
def test_a_sum_that_is_cast_to_f16_before_it_is_scaled_fails(keys):
    verdict = check(cast_before_scaling, f"matmul:m=4,n=16,dtype=f16,scale_b=row,{keys}")
    assert "a large A with small scales" in verdict.reason
    assert "a sum is cast to f16 before it is scaled" in verdict.cause


def test_the_sum_of_one_group_overflows_too():
    assert check(functools.partial(with_scaled_groups, sums_in="f2"), U4.replace("bf16", "f16")).wrong


@pytest.mark.parametrize("k", [1, 100_000])
def test_declared_partials_allow_an_unscaled_sum_in_f16_and_the_note_says_so(k):
    verdict = check(cast_before_scaling, f"matmul:m=4,n=8,k={k},dtype=f16,dtype_b=i8,scale_b=row,partials=f16")
    assert verdict.passed, verdict
    assert "sums that overflow f16 before they are scaled" in verdict.note


@pytest.mark.parametrize("seed", range(4))
def test_a_single_scale_has_both_signs(seed):
    problem = parse_problem("matmul:m=16,n=1,k=64,dtype=bf16,dtype_b=i8,scale_b=row")
    assert check(misreading(correct, scale_b=abs)(problem), problem, seed=seed).wrong


@pytest.mark.parametrize(
    ("keys", "least"), [("dtype=bf16", 2**-13), ("dtype=f16", 2**-14), ("dtype=f16,partials=f16", 2**-14)]
)
def test_flushing_small_scales_fails(keys, least):
    problem = parse_problem(f"matmul:m=4,n=32,k=128,dtype_b=u4,scale_b=1x32,{keys}")
    flushing = misreading(correct, scale_b=lambda scales: scales * (abs(scales) >= least))
    assert check(flushing(problem), problem).wrong


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("keys", ["m=1,dtype_b=u4,zeros_b=1", "m=16,dtype_b=u4", "m=16,dtype_b=i8"])
def test_f16_scales_that_pass_through_bf16_fail_however_long_the_sum(keys, seed):
    problem = parse_problem(f"matmul:n=64,k=4096,dtype=f16,scale_b=1x128,{keys}")
    narrowing = misreading(correct, scale_b=lambda scales: scales.astype("bfloat16").astype("f2"))
    assert check(narrowing(problem), problem, seed=seed).wrong


@pytest.mark.parametrize("sizes", ["m=0,n=8,k=64", "m=4,n=0,k=64", "m=4,n=8,k=0"])
def test_an_empty_problem_with_f16_scales_passes(sizes):
    problem = parse_problem(f"matmul:{sizes},dtype=f16,dtype_b=u4,scale_b=1x32")
    kernelproof.assert_correct(correct(problem), problem)


def test_a_chip_that_flushes_f16_gets_no_subnormal_scale():
    problem = parse_problem(U4.replace("bf16", "f16"))
    left_out, *samples = problem.op.samples(problem, HOST, Sampling(units=MatrixUnits(flushes=("f16",))))
    assert left_out == LeftOut("subnormal scales", "this chip's matrix unit flushes the subnormals of f16")
    scales = [problem.dtype.decode(view.content.bits) for each in samples for view in each.inputs["scale_b"]]
    assert np.abs(scales).min() == problem.dtype.smallest_normal


@pytest.mark.parametrize("operand", ["a", "scale_b"])
def test_bf16_that_goes_through_f16_fails(operand):
    problem = parse_problem(U4)
    assert check(misreading(correct, **{operand: through_f16})(problem), problem).wrong


@pytest.mark.torch
@pytest.mark.parametrize(
    "keys",
    [
        "dtype=bf16,dtype_b=u4,scale_b=1x32,zeros_b=1,pack=1",
        "dtype=f16,dtype_b=i4,scale_b=1x128,zeros_b=1,layout=nt",
        "dtype=bf16,dtype_b=i8,scale_b=row,layout=nt",
    ],
)
def test_torchs_own_kernels_agree_with_our_conventions(keys):
    verdict = BoundBackend.choose("torch", "cpu", None).check(parse_problem(f"matmul:m=5,n=80,k=256,{keys}"), Options())
    assert verdict.passed, verdict


@pytest.mark.gpu
@pytest.mark.parametrize(
    "keys",
    [
        "m=5,n=80,k=256,dtype=bf16,dtype_b=u4,scale_b=1x32,zeros_b=1,pack=1",
        "m=70,n=24,k=384,dtype=bf16,dtype_b=i4,scale_b=1x128,layout=nt",
        "m=5,n=80,k=202,dtype=bf16,dtype_b=i8,scale_b=row,layout=nt",
        "n=144,k=272,dtype=f8e4m3,groups=1+0+130,layout=nt,scale=row",
        "m=48,n=80,dtype=f8e4m3,groups=32+272,group_axis=k,layout=nt,scale=row",
    ],
)
def test_torchs_own_kernels_pass_on_a_gpu(keys):
    verdict = BoundBackend.choose("torch", "cuda", None).check(parse_problem(f"matmul:{keys}"), Options())
    assert verdict.passed, verdict


@pytest.mark.parametrize("side", "ab")
def test_a_sparse_operand_has_every_pattern_and_no_other(side):
    problem, seen = parse_problem(f"matmul:m=20,n=20,k=8256,dtype=f16,sparse={side}"), set()

    def kernel(a, b, out):
        kept = (a if side == "a" else b.T).reshape(-1, 4) != 0
        seen.update(map(int, np.unique(kept @ [1, 2, 4, 8])))
        assert np.isfinite(b if side == "a" else a).all()
        correct(problem)(a, b, out=out)

    kernelproof.assert_correct(kernel, problem)
    assert seen == {pattern for pattern in range(16) if pattern.bit_count() <= 2}


def compressing_by_bits(problem):
    def kernel(a, b, out):
        sparse = np.ascontiguousarray(a if problem.sparse == "a" else b.T)
        groups = sparse.reshape(-1, 4).copy()
        dropped = np.argsort(groups.view(f"u{groups.itemsize}") == 0, kind="stable")[:, 2:]
        np.put_along_axis(groups, dropped, 0, 1)
        kept = groups.reshape(sparse.shape)
        correct(problem)(*((kept, b) if problem.sparse == "a" else (a, kept.T)), out=out)

    return kernel


@pytest.mark.parametrize(
    "keys", ["dtype=f16,sparse=a", "dtype=f64,sparse=b,values=extreme", "dtype=f8e4m3,out=f32,sparse=a"]
)
def test_a_compressor_that_keeps_a_negative_zero_fails_in_the_last_call_alone(keys):
    problem = parse_problem(f"matmul:m=32,n=32,k=32,{keys}")
    right, verdict = check(correct(problem), problem), check(compressing_by_bits(problem), problem)
    assert right.passed, right
    assert verdict.findings.failure.call_index == len(right.findings.calls) - 1
    assert verdict.reason.endswith("in the special pass (negative zeros in pruned places)")
    assert verdict.cause.startswith("negative zeros in pruned places change the result")


@pytest.mark.parametrize("types", ["dtype=i8", "dtype=f8e4m3fnuz,out=f32"])
def test_a_type_without_a_negative_zero_is_pruned_to_no_bits(types):
    problem = parse_problem(f"matmul:m=32,n=32,k=32,{types},sparse=a")
    kernelproof.assert_correct(compressing_by_bits(problem), problem)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
@pytest.mark.parametrize("preferred", [(0, 1, 2, 3), (3, 2, 1, 0)])
def test_a_compressor_that_takes_subnormals_for_zeros_fails_whichever_places_it_prefers(dtype, preferred):
    problem = parse_problem(f"matmul:m=32,n=32,k=64,dtype={dtype},sparse=a")

    def compressed(a):
        groups = a.reshape(len(a), -1, 4)
        is_empty = abs(groups.astype("f8")) < problem.dtype.smallest_normal
        rank = (4 * is_empty + preferred).argsort().argsort()
        return np.where(rank < 2, groups, 0).astype(a.dtype).reshape(a.shape)

    assert "in the special pass" in check(misreading(correct, a=compressed)(problem), problem).reason


def test_edges_catch_a_wrong_index_for_each_pattern():
    cases = itertools.cycle(edges("sparse=", "k=68,"))
    for kept in [*itertools.combinations(range(4), 2), *itertools.combinations(range(4), 1)]:
        problem, other = next(cases), min(set(range(4)) - set(kept))
        assert check(correct(problem), problem)
        assert check(misplacing(kept, (*kept[:-1], other))(problem), problem).wrong


@pytest.mark.parametrize("reference", ["expanded", "full"])
@pytest.mark.parametrize(
    "keys",
    ["n=700,k=130,scale=1x128,scale_b=128x128", "n=9,k=20,scale=tensor", "m=70,n=9,group_axis=k,scale=row"],
)
@pytest.mark.slow
def test_the_scales_of_a_neighbouring_group_or_column_fail(keys, reference):
    problem = parse_problem(f"matmul:dtype=f8e4m3,groups=3+0+70,{keys}")
    assert check(correct(problem), problem, reference=reference)
    for axis in (0,) if problem.scale == "tensor" else (0, 2):
        rolled = misreading(correct, scale_b=lambda scales, axis=axis: np.roll(scales, 1, axis))
        assert check(rolled(problem), problem, reference=reference).wrong


@pytest.mark.parametrize("groups", ["0+1", "1+0", "0+0+0+0+0+0+0+0+0+1+0"])
@pytest.mark.parametrize("keys", ["n=1,dtype=bf16", "n=16,dtype=f8e4m3,scale=row"])
def test_a_single_row_meets_the_matrix_of_its_own_group(keys, groups):
    problem = parse_problem(f"matmul:k=16,groups={groups},{keys}")
    kernelproof.assert_correct(correct(problem), problem)
    assert check(misreading(correct, b=lambda b: np.roll(b, 1, 0))(problem), problem).wrong


def test_a_narrow_fp8_accumulator_is_not_taken_for_rounded_partials():
    def in_14_bits(a, b, offsets, out):
        total = np.zeros(out.shape, "f4")
        for left, right in zip(np.split(a.astype("f4"), 64, 1), np.split(b[0].astype("f4"), 64), strict=True):
            total = cut(total + left @ right, 14)
        out[...] = total

    verdict = check(in_14_bits, "matmul:n=32,k=2048,dtype=f8e4m3,groups=32")
    assert verdict.findings.declaration == "fast_acc"


@pytest.mark.torch
@pytest.mark.parametrize("keys", ["n=32,k=48", "m=16,n=32,group_axis=k"])
def test_torch_accepts_the_shapes_of_the_scaled_grouped_call(keys):
    torch = pytest.importorskip("torch")
    problem = parse_problem(f"matmul:dtype=f8e4m3,groups=16+0+32,layout=nt,scale=row,{keys}")
    tensors = {
        spec.name: torch.empty_strided(
            spec.shape, spec.strides, dtype=getattr(torch, spec.format.array_name), device="meta"
        )
        for spec in problem.inputs
    }
    assert problem.op.torch_call(problem, True).forward(tensors)["out"].shape == problem.output.shape


@pytest.mark.torch
@pytest.mark.parametrize(
    "line",
    [
        "matmul:m=3,n=5,k=70,dtype=f16,dtype_b=i4,out=f32,scale_b=1x32,zeros_b=1,pack=1",
        "matmul:n=130,k=130,dtype=f8e4m3,out=f32,groups=3+0+5,scale=1x128,scale_b=128x128",
        "matmul:m=4,n=5,dtype=f8e4m3,out=f32,groups=3+0+5,group_axis=k,scale=row",
    ],
)
def test_the_reference_of_a_script_passes(line):
    torch = pytest.importorskip("torch")
    problem = parse_problem(line)

    def kernel(a, b, group_size=None, **others):
        tensors = {name: torch.from_numpy(each.astype("f8")) for name, each in {"a": a, "b": b, **others}.items()}
        return problem.op.torch_reference(problem)(tensors)["out"].float().numpy()

    kernelproof.assert_correct(kernel, problem)


def test_a_selection_has_them_only_if_it_asks():
    assert not any(each.is_asked_for({"bias": ["f16"]}) for each in edges("sparse=") + edges("scale_b=1x"))
    assert not any(each.is_asked_for({"group_axis": ["m"]}) for each in edges("groups=", "scale="))
    chosen = kernelproof.problems("edges", dtype_b="int4", scale_b="1x32")
    assert {parse_problem(line).group_length for line in chosen} == {32}


def test_a_search_and_a_shrinking_reach_integer_weights():
    problem = parse_problem(U4)
    assert problem.op in {space.op for space in spaces_of(["matmul"])}
    assert [space.op for space in spaces_of(["matmul:dtype_b=u4,scale_b=1x64"])] == [problem.op]
    assert simpler.size_keys(problem) == ["m", "n", "k"]
    assert str(simpler.changed(problem, {"scale_b": None})) == "matmul:m=9,n=32,k=2048,dtype=bf16,dtype_b=u4"
