"""Each kernel on a GPU, forward and backward: at full size in three types, and at every edge."""

import pytest
from cache_write import cache_write, triton_cache_write
from cross_entropy import cross_entropy, triton_cross_entropy
from experts import experts, triton_experts
from paged_decode import paged_decode, triton_paged_decode
from rope import rope, triton_rope
from softmax import softmax, triton_softmax
from swiglu import swiglu, triton_swiglu

import kernelproof


def cases(problem):
    return [problem.at(dtype="f16"), problem.at(dtype="f32"), *problem.edges()]


@pytest.mark.parametrize("problem", cases(swiglu))
def test_swiglu(problem):
    kernelproof.assert_correct(triton_swiglu, problem, device="cuda")


@pytest.mark.parametrize("problem", cases(softmax))
def test_softmax(problem):
    kernelproof.assert_correct(triton_softmax, problem, device="cuda")


@pytest.mark.parametrize("problem", cases(rope))
def test_rope(problem):
    kernelproof.assert_correct(triton_rope, problem, device="cuda")


@pytest.mark.parametrize("problem", cases(cross_entropy))
def test_cross_entropy(problem):
    kernelproof.assert_correct(triton_cross_entropy, problem, device="cuda")


@pytest.mark.parametrize(
    ("kernel", "problem"),
    [(triton_paged_decode, paged_decode), (triton_cache_write, cache_write), (triton_experts, experts)],
)
def test_serving(kernel, problem):
    kernelproof.assert_correct(kernel, problem, device="cuda")
