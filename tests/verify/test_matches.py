"""`assert_matches`: results that the caller already has."""

import math

import numpy as np
import pytest
from torch_references import Block, rms_norm

import kernelproof
from kernelproof import InputError

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_result_is_judged_on_the_callers_own_data():
    x, weight = torch.randn(40, 64).bfloat16(), torch.randn(64)
    right = rms_norm(x, weight, 1e-6)
    kernelproof.assert_matches(right, rms_norm, x, weight, 1e-6)
    kernelproof.assert_matches(right, lambda x, w: rms_norm(x.float(), w, 1e-6), x, weight)
    right[3, 5] *= 1.02
    with pytest.raises(AssertionError, match=r"(?s)rms_norm\(bf16\[40,64\], f32\[64\]\).*1 of 2,560 .*out\[3, 5\]"):
        kernelproof.assert_matches(right, rms_norm, x, weight, 1e-6)
    with pytest.raises(AssertionError, match="the shape"):
        kernelproof.assert_matches(right[1:], rms_norm, x, weight, 1e-6)
    with pytest.raises(InputError, match="random numbers"):
        kernelproof.assert_matches(x.clone(), functional.dropout, x)


def test_own_data_may_be_numpys_hold_nan_or_give_zeros_and_stays_as_it_is():
    x = np.array([[1, math.nan, -2], [3, 4, math.inf]], np.float32)
    kernelproof.assert_matches((np.tanh(x), x.argmax(1)), lambda x: (x.clone().tanh_(), x.argmax(1)), x)
    kernelproof.assert_matches(torch.zeros(3), torch.relu_, given := -torch.ones(3))
    assert given.tolist() == [-1] * 3
    model, x = Block(), torch.randn(9, 16)
    kernelproof.assert_matches(model(x), model, x)
    with pytest.raises(AssertionError, match="passes with partials=bf16"):
        kernelproof.assert_matches((y := x.bfloat16()).exp().log1p(), lambda x: x.float().exp().log1p(), y)


@pytest.mark.parametrize("dtype", [torch.int32, torch.bool])
def test_narrow_integers_match_only_if_the_references_fit_into_them(dtype):
    flags, large = torch.tensor([1, 0, 1]), torch.tensor([70_000, 5, 100_000])
    kernelproof.assert_matches(flags.to(dtype), torch.square, flags)
    with pytest.raises(AssertionError, match="not int64"):
        kernelproof.assert_matches(large.square().to(dtype), torch.square, large)


def test_numpys_reversed_views_and_scalars_may_be_matched():
    x = np.arange(9, dtype=np.float32)[::-1]
    kernelproof.assert_matches(x.sum(), torch.sum, x)


def test_a_python_number_may_be_matched():
    x = torch.randn(50)
    for reference in (torch.sum, lambda x: x.double().mean(0, keepdim=True).float(), torch.argmax, torch.any):
        kernelproof.assert_matches(reference(x).item(), reference, x)
        with pytest.raises(AssertionError, match="the only value is wrong"):
            kernelproof.assert_matches(reference(x).item() * 1.01, reference, x)
    with pytest.raises(AssertionError, match="the only value is wrong"):
        kernelproof.assert_matches(x.double().sum().float().item(), torch.sum, x.double())


def test_a_sum_that_numpy_made_of_unsigned_integers_is_judged():
    x = np.arange(12, dtype=np.uint8).reshape(3, 4)
    kernelproof.assert_matches(x.sum(1), lambda x: x.sum(1), x)
    with pytest.raises(AssertionError):
        kernelproof.assert_matches(x.sum(1) + 1, lambda x: x.sum(1), x)


def relu_into(x, out):
    return out.copy_(x.relu())


IN_PLACE = {  # The arguments of `assert_matches`, after a kernel has written zeros over x.
    "the input": lambda x: (x, torch.relu, x),
    "a reference that works in place too": lambda x: (x, torch.relu_, x),
    "a part of it": lambda x: (x[:, 3:], lambda x: x[:, 3:].relu(), x),
    "beside a view": lambda x: ({"b": x, "a": x}, lambda x: {"a": x, "b": x.relu()}, x),
    "a reversed array": lambda x: (x.numpy()[::-1], torch.relu, x.numpy()[::-1]),
    "a closure": lambda x: (x, lambda scale: x.relu() * scale, torch.ones(8)),
    "an output that is added to": lambda x: (x, lambda y, out: out.add_(y), torch.zeros(6, 8), x),
    "a cache whose other rows must stay": lambda x: (x, lambda at, x: x.index_fill_(0, at, 0), torch.tensor([2]), x),
}


@pytest.mark.parametrize("kind", IN_PLACE)
def test_a_result_that_has_overwritten_an_input_is_refused(kind):
    with pytest.raises(InputError, match=r"shares its memory with .* clone that input before you call the kernel"):
        kernelproof.assert_matches(*IN_PLACE[kind](torch.zeros(6, 8)))


def test_a_result_may_be_a_view_lie_beside_an_input_or_be_an_argument_that_is_only_written():
    x, out = torch.randn(6, 16).chunk(2, 1)
    kernelproof.assert_matches((x.T, x.sum(1)), lambda x: (x.T, x.sum(1)), x)
    kernelproof.assert_matches(relu_into(x, out), torch.relu, x)
    kernelproof.assert_matches(out, relu_into, x, out)
    kernelproof.assert_matches(out, lambda x, at, out: out.index_put_((at,), x.relu()), x, torch.arange(6), out)
    with pytest.raises(AssertionError, match="are wrong"):
        kernelproof.assert_matches(out.zero_(), relu_into, x, out)
