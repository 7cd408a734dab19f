"""Defined problems: what a definition may say, the ids of its problems, and their edges."""

import math
import re

import pytest
from defining import define

import kernelproof
from kernelproof import InputError
from kernelproof.ops import parse_problem

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(
    ("reference", "options", "said"),
    [
        (lambda x: x.softmax(0), {}, "rows is not a free axis: out at one index of that axis depends on other indexes"),
        (lambda x: x + torch.arange(len(x))[:, None], {}, "rows is not a free axis"),
        (lambda x: x * (torch.arange(len(x)) < 16)[:, None], {}, "rows is not a free axis"),
        (torch.Tensor.sin_, {}, "it writes to x; list that input in mutates="),
        (lambda x: x / len(x), {}, "rows is not a free axis"),
        (lambda x: x.sum(0), {}, "out is reduced over it"),
        (lambda x: x.amax(), {}, "out is reduced over it"),
        (lambda x: x.flatten(), {}, "no axis of it is rows alone"),
        (lambda x: x.softmax(1), {"free": ["rows", "cols"]}, "cols is not a free axis"),
        (torch.sin, {"inputs": {"x": "f32[2*rows]"}}, "rows cannot be free"),
        (torch.sin, {"free": "row"}, "did you mean 'rows'"),
        (torch.sin, {"inputs": {"x": "f32[rows,n]"}}, "the input x: sizes has no n"),
        (torch.sin, {"inputs": {"x": "f32[rows,cols/2]"}}, "cols/2 is 18.5"),
        (torch.sin, {"inputs": {"x": "f32[rows,__import__('os')]"}}, "cannot be worked out"),
        (torch.sin, {"inputs": {"x": "f32 rows"}}, "expected a type and a shape"),
        (torch.sin, {"inputs": {"x": "bf61[rows]"}}, "did you mean 'bf16'"),
        (torch.sin, {"inputs": {"x": "i32[rows]"}}, "needs a range"),
        (torch.sin, {"inputs": {"x": "i8[rows] 0..300"}}, "300 is not a value of i8"),
        (torch.sin, {"inputs": {"x": "f32[rows] postive"}}, "did you mean 'positive'"),
        (torch.sin, {"rows": 0}, "must be a whole number, 1 or more"),
        (torch.sin, {"rows": 1.5}, "rows=1.5"),
        (lambda x: x.view(300, 37), {}, "tried with rows=3, raised RuntimeError at test_define_arguments.py"),
        (lambda x: x * torch.rand_like(x), {}, "two results for the same inputs"),
        (lambda x: (x + 0).view(torch.int32).add_(1), {}, "writes to a tensor that view"),
        (lambda x: torch.from_numpy(x.numpy() * 2), {}, "converts a tensor to NumPy"),
        (lambda x: 1.0, {}, "returns a float"),
        (lambda x: None, {}, "returns nothing"),
        (lambda x: x.sum(1), {"mutates": "x"}, "neither writes to x"),
        (lambda x: x.argmax(1), {"backward": True}, "no gradient for x"),
    ],
)
def test_a_wrong_definition_says_what_is_wrong(reference, options, said):
    with pytest.raises(InputError, match=re.escape(said)):
        define(reference, **options)


def test_an_id_names_the_same_problem_again(tmp_path):
    (tmp_path / "k.py").write_text("""import kernelproof
loose = kernelproof.define(abs, inputs={"x": "bf16[n]"}, sizes={"n": 9}, free="n").at(partials="bf16", view="offset")
strict = loose.at(partials="none", view="contiguous")""")
    for name in ("strict", "loose:partials=none", "strict:n=5:edges", "loose:view=contiguous,partials=none:edges"):
        cases = list(map(parse_problem, kernelproof.problems(f"{tmp_path}/k.py:{name}")))
        assert {case.partials for case in cases} == {None}
    assert {case.view for case in cases} == {"contiguous"}


@pytest.mark.slow
def test_edges_surround_tiles_and_leave_out_what_could_not_fail():
    problem = define(lambda x: x.softmax(1), cols=5000, backward=True)
    cases = problem.edges(memory_bytes=0)
    assert {1, 3, 97, 127, 128, 129, 4095, 4097, 5000} <= {case.sizes["cols"] for case in cases}
    assert {1, 31, 33, 1025} <= {case.sizes["rows"] for case in cases}
    assert [case.backward for case in cases if case.sizes["cols"] == 1] == [False]
    assert problem in cases
    assert len({case.__name__ for case in cases}) == len(cases)
    for memory_bytes, limits in ((2**36, 0), (2**37, 1), (2**38, 2)):
        sizes = [math.prod(case.sizes.values()) for case in problem.edges(views=(), memory_bytes=memory_bytes)]
        assert [size.bit_length() for size in sizes if size > 2**30] == [32, 33][:limits]


def test_edges_find_each_assumption_about_the_layout():
    problem = define(torch.add, {"x": "f32[rows,cols] -2..2", "y": "f32[rows,cols] -2..2"})
    views = [case for case in problem.edges(memory_bytes=0) if "view" in str(case)]

    def failing(kernel):
        return [case.view for case in views if not kernelproof.check(kernel, case)]

    broadcasts = ["broadcast", "broadcast_others"]
    assert failing(torch.add) == []
    assert failing(lambda x, y: x + y.as_strided(y.shape, (y.stride(0), 1))) == ["stepped", "transposed"]
    assert failing(lambda x, y: x + y.as_strided(y.shape, x.stride())) == ["padded", "stepped", *broadcasts]
    assert failing(lambda x, y: x + y.as_strided(y.shape, y.stride(), y.storage_offset() // 4 * 4)) == ["offset"]


def test_an_axis_of_rows_goes_past_the_limits_with_rows_that_are_not_tiny():
    cases = define(torch.sin, free=["rows", "cols"], cols=5000).edges(views=(), memory_bytes=2**37)
    huge = [case.sizes for case in cases if math.prod(case.sizes.values()) > 2**31]
    assert [min(each.values()) for each in huge] == [200, 200, 5, 5]
