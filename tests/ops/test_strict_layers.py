"""Faults that norms, convolutions and grouped matmuls have in common: casts, narrow ranges, Inf and wrong indexes."""

import functools
import itertools
import re

import numpy as np
import pytest
from support import fails

from kernelproof import check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Pass
from kernelproof.ops.mutation import cut
from kernelproof.ops.sample import Sampling
from kernelproof.verify.sample_stream import SampleStream

IN_BF16 = [
    "layer_norm:rows=9,cols=130",
    "rms_norm:rows=9,cols=130,backward=1",
    "group_norm:n=3,c=8,size=5x7,groups=2,backward=1",
    "batch_norm:n=3,c=40,size=5x7,running=1",
    "batch_norm:n=3,c=40,size=5x7,training=0",
    "conv:n=4,c=6,k=5,size=9x8,filter=3,bias=1",
    "conv:n=2,c=6,k=20,size=9x8,filter=3,stride=2,transposed=1,bias=1,backward=1",
    "matmul:n=16,k=40,groups=9+0+20",
    "matmul:m=9,n=16,groups=9+0+20,group_axis=k",
]


def altered(problem, inputs=(), outputs=(), cast=None):
    """A kernel that works in f32, with changes to the named inputs, and to outputs before their cast."""
    wide = problem.from_fields(problem.fields() | {"dtype": "f32"})
    right, inputs, outputs = problem.op.numpy_kernel(wide), dict(inputs), dict(outputs)

    def kernel(*operands, grad=None, **keywords):
        given = dict(zip(problem.positional, operands, strict=True)) | keywords
        if grad is not None:
            given["grad"] = grad
        for name in (*(spec.name for spec in problem.inputs), *problem.in_place):
            if name != "offsets":
                given[name] = inputs.get(name, np.asarray)(given[name].astype("f4"))
        first, names = [given.pop(name) for name in problem.positional], [spec.name for spec in problem.outputs]
        if problem.name == "matmul":
            right(*first, given["offsets"], out := np.empty(problem.output.shape, "f4"))
            found = [out]
        else:
            found = right(*first, **given)
            found = found if problem.differentiated else [found, *(given[name] for name in problem.in_place)]
        results = {}
        for name, value in zip(names, found, strict=True):
            results[name] = (cast or np.asarray)(outputs.get(name, np.asarray)(value)).astype(problem.dtype.dtype)
        for name in problem.in_place:
            keywords[name][...] = results.pop(name)
        return results

    return kernel


def read_inputs(problem):
    """The names of the floating inputs that some output depends on."""
    names = [*(spec.name for spec in problem.inputs), *problem.in_place]
    unread = {"offsets"}
    if problem.differentiated:
        unread |= {"bias"} if "x" in problem.differentiated else {"bias", "w"}
    return [name for name in names if name not in unread]


def each_operand(problem, change):
    """A name and a kernel for each input and each output."""
    for name in read_inputs(problem):
        yield name, altered(problem, inputs={name: change})
    for spec in problem.outputs:
        yield spec.name, altered(problem, outputs={spec.name: change})


@pytest.mark.parametrize("line", IN_BF16)
def test_a_truncating_cast_is_named(line):
    problem = parse_problem(f"{line},dtype=bf16")
    assert check(altered(problem), problem)
    assert (
        "it passes with rounding=truncate declared" in check(altered(problem, cast=lambda x: cut(x, 8)), problem).cause
    )


@pytest.mark.parametrize("line", IN_BF16)
def test_a_result_that_is_a_little_too_large_is_caught_in_bf16(line):
    problem = parse_problem(f"{line},dtype=bf16")
    for spec in problem.outputs:
        assert fails(altered(problem, outputs={spec.name: lambda x: x * 1.004}), problem), spec.name


@pytest.mark.parametrize("line", IN_BF16)
def test_each_operand_of_a_bf16_problem_leaves_the_range_of_f16(line):
    def clamped(x):
        return np.where(np.isfinite(x), x.clip(-65504, 65504), x)

    problem = parse_problem(f"{line},dtype=bf16")
    assert [name for name, kernel in each_operand(problem, clamped) if not fails(kernel, problem)] == []


@pytest.mark.parametrize("line", [line for line in IN_BF16 if "backward" not in line or "conv" in line])
def test_an_inf_that_is_swallowed_is_caught(line):
    problem = parse_problem(f"{line},dtype=bf16")
    name = "grad" if problem.differentiated else problem.positional[0]
    verdict = check(altered(problem, inputs={name: lambda x: np.where(np.isinf(x), 1, x)}), problem)
    assert "Inf" in verdict.reason


# Each has more indexes than codes on all these axes.
FREE_AXES = {
    "layer_norm:rows=4100,cols=33": ["row"],
    "rms_norm:rows=70,cols=9,backward=1": ["row"],
    "rms_norm:rows=10,cols=33000": ["row"],
    "group_norm:n=70,c=140,size=3,groups=70,backward=1": ["n", "c"],
    "batch_norm:n=2,c=4100,size=3,running=1": ["c"],
    "conv:n=70,c=16,k=260,size=4,filter=1": ["n", "k"],
    "conv:n=2,c=70,k=70,size=5,filter=2,groups=70,bias=1,backward=1": ["c", "k"],
    "conv:n=2,c=20,k=300,size=3,filter=2,backward=w": ["c", "k"],
    "conv:n=2,c=512,k=2,size=70x4,filter=3,padding=1": ["h"],
    "conv:n=1,c=2,k=2,size=4000,filter=3,stride=2,transposed=1,backward=1": ["w"],
    "matmul:n=70,k=3,groups=70+0+4100": ["m", "n"],
    f"matmul:n=2,k=3,groups={'+'.join(['1'] * 70)}": ["group"],
    "matmul:m=70,n=130,groups=2+3,group_axis=k": ["m", "n"],
}


def codes_along(spec, view, axis):
    """The table's row and column for each index of an axis, at the first index of the other axes."""
    index = [np.arange(length) if name == axis else 0 for name, length in zip(spec.axes, spec.shape, strict=True)]
    for fold, codes in zip(spec.folds[1:], (view.rows, view.columns), strict=True):
        flat = np.ravel_multi_index([index[each] for each in fold], [spec.shape[each] for each in fold]) if fold else 0
        yield np.broadcast_to(flat if codes is None else codes[0][flat], spec.shape[spec.axes.index(axis)])


@pytest.mark.parametrize(("line", "axes"), FREE_AXES.items(), ids=lambda value: str(value)[:60])
def test_no_two_indexes_have_the_same_code_in_every_call_that_is_a_digit(line, axes):
    problem = parse_problem(line)
    samples = [each for each in SampleStream(problem, HOST, Sampling(seed=3)) if each.call.digit is not None]
    compared = 0
    for spec, axis in itertools.product(problem.operands.values(), axes):
        if axis in spec.axes and spec.size > 1:
            views = [(each.answers | each.inputs)[spec.name][0] for each in samples]
            codes = np.stack([part for view in views for part in codes_along(spec, view, axis)], 1)
            assert len(np.unique(codes, axis=0)) == len(codes), (spec.name, axis)
            compared += 1
    assert compared >= 2


def with_wrong_index(problem, axis, index, other):
    """A name and a kernel for each operand with the axis: it reads or stores one index in place of another."""
    for spec in problem.operands.values():
        if axis in spec.axes and (spec in problem.outputs or spec.name in read_inputs(problem)):
            along = spec.axes.index(axis)
            order = np.arange(spec.shape[along])
            order[index % len(order)] = order[other % len(order)]
            change = {spec.name: lambda x, order=order, along=along: x.take(order, along)}
            if index % len(order) != other % len(order):
                yield spec.name, altered(problem, **{"outputs" if spec in problem.outputs else "inputs": change})


def twins_of_the_first_calls(problem, axis, seed):
    """Two indexes that have the same code for as long as any two do."""
    spec = max((spec for spec in problem.operands.values() if axis in spec.axes), key=lambda spec: spec.size)
    columns, twins = [], (0, 1)
    for sample in SampleStream(problem, HOST, Sampling(seed)):
        columns += codes_along(spec, (sample.answers | sample.inputs)[spec.name][0], axis)
        _, kinds, counts = np.unique(np.stack(columns, 1), axis=0, return_inverse=True, return_counts=True)
        if counts.max() == 1:
            break
        twins = np.flatnonzero(kinds.ravel() == counts.argmax())[:2]
    return twins


def uncaught_twins(problem, axes, seed):
    uncaught = []
    for axis in axes:
        kernels = list(with_wrong_index(problem, axis, *twins_of_the_first_calls(problem, axis, seed)))
        assert kernels
        uncaught += [(axis, name) for name, kernel in kernels if not fails(kernel, problem, seed)]
    return uncaught


@pytest.mark.parametrize(("line", "axes"), FREE_AXES.items(), ids=lambda value: str(value)[:60])
@pytest.mark.slow
def test_one_index_in_place_of_its_closest_twin_is_caught_in_every_operand(line, axes):
    assert uncaught_twins(parse_problem(f"{line},dtype=bf16"), axes, seed=1) == []


@pytest.mark.parametrize(
    ("line", "name", "lost"),
    [
        ("matmul:n=1,k=300000,groups=1", "a", np.s_[:, -1]),
        ("matmul:m=1,n=1,groups=5+300000+7,group_axis=k", "a", np.s_[:, 123456]),
        ("conv:n=1,c=300000,k=1,size=1,filter=1", "x", np.s_[:, 123456]),
        ("conv:n=1,c=1,k=300000,size=1,filter=1,transposed=1,backward=x", "grad", np.s_[:, -1]),
        ("conv:n=100000,c=1,k=1,size=1,filter=1,backward=w", "grad", np.s_[54321]),
        ("conv:n=2,c=1,k=1,size=600x600,filter=1,backward=w", "grad", np.s_[-1, :, -1, -1]),
        ("conv:n=2,c=1,k=1,size=600x600,filter=1,bias=1,backward=bias", "grad", np.s_[0, :, 0, 0]),
    ],
)
@pytest.mark.slow
def test_one_lost_term_of_a_long_sum_shows_in_a_single_bf16_output(line, name, lost):
    def without(x):
        x[lost] = 0
        return x

    problem = parse_problem(f"{line},dtype=bf16")
    verdict = check(altered(problem, inputs={name: without}), problem)
    assert f"in the {Pass.EXACT} pass" in verdict.reason or "peaks at its corners" in verdict.reason


@pytest.mark.parametrize(
    "keys",
    [
        "size=100000,filter=3,padding=1,bias=1,backward=bias",
        "size=400x400,filter=3,backward=w",
        "size=50000,filter=2,stride=2,transposed=1,backward=w",
    ],
)
def test_a_chunk_of_positions_that_a_gradient_loses_shows_in_a_few_bf16_outputs(keys):
    problem = parse_problem(f"conv:n=2,c=2,k=2,dtype=bf16,{keys}")
    assert check(altered(problem), problem)
    for start in (4096, 77777):

        def without_chunk(grad, start=start):
            grad.reshape(2, 2, -1)[1, :, start : start + 32] = 0
            return grad

        assert fails(altered(problem, inputs={"grad": without_chunk}), problem), start


@pytest.mark.parametrize(
    "line",
    [
        "conv:n=4,c=3,k=5,size=9x8,filter=3",
        "conv:n=4,c=3,k=5,size=9x8,filter=3,dtype=bf16,backward=x",
        "matmul:m=9,n=32,k=128,dtype=bf16,dtype_b=u4,scale_b=1x64,zeros_b=1",
        "matmul:m=9,n=32,k=128,dtype=f16,dtype_b=i8,scale_b=row",
        "attention:batch=3,len=9,kv_len=40,dim=8,dtype=bf16,varlen=1",
    ],
)
def test_where_an_inf_may_turn_into_nan_it_must_still_not_change_its_sign(line):
    problem = parse_problem(line)
    right = problem.op.numpy_kernel(problem)

    def replacing_inf(by):
        @functools.wraps(right)
        def kernel(*operands, **keywords):
            returned = right(*operands, **keywords)
            out = keywords["out"] if returned is None else returned[0] if problem.backward else returned
            out[...] = np.where(np.isinf(out), by(out), out)
            return returned

        return kernel

    assert check(replacing_inf(lambda out: np.full_like(out, np.nan)), problem).passed
    verdict = check(replacing_inf(np.negative), problem)
    assert "in the special pass" in verdict.reason
    assert re.search(r"= (-Inf, allowed: Inf or NaN|Inf, allowed: NaN or -Inf)", str(verdict))
