"""The causes that wrong values show by themselves, whatever the operation."""

import pytest

import kernelproof

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch


def cause(kernel, reference, x="f16[rows,256]"):
    verdict = kernelproof.check(
        kernel, kernelproof.define(reference, inputs={"x": x}, sizes={"rows": 8}, free=["rows"])
    )
    assert verdict.outcome == "failed"
    return verdict.cause or ""


def rms_norm(x, squares_in=torch.float32):
    return (x.float() * x.to(squares_in).square().float().mean(-1, keepdim=True).add(1e-6).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("finish", [torch.clone, torch.abs])
def test_zeros_that_an_overflow_leaves_are_not_called_unwritten(finish):
    found = cause(lambda x: finish(rms_norm(x, torch.float16)), lambda x: finish(rms_norm(x)))
    assert "overflow" in found
    assert "never written" not in found


def test_negative_zeros_are_computed_and_plain_ones_may_be_fresh_memory():
    assert cause(lambda x: 0 * x, lambda x: x.tanh()).startswith("the wrong values are zero")
    assert cause(lambda x: torch.zeros_like(x), lambda x: x.tanh()).startswith("never written, it seems")


def test_a_byte_that_equals_the_sentinel_by_chance_is_not_called_unwritten():
    def quantise(x, largest=91):
        return (x * 40).round().clamp(-128, largest).to(torch.int8)

    def skips_a_column(x, out):
        out[:, 1:] = quantise(x)[:, 1:]

    assert "never written" not in cause(lambda x: quantise(x, 90), lambda x: quantise(x), "f32[rows,256] -3..3")
    assert cause(skips_a_column, lambda x: quantise(x), "f32[rows,256] -3..3").startswith("never written")


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
@pytest.mark.parametrize(
    ("fault", "text"),
    [
        (lambda y: 2 * y, "the values are 2 times the right ones"),
        (lambda y: -0.5 * y, "the values are -0.5 times the right ones"),
        (lambda y: 1.1 * y, "the results are 10% too large"),
        (lambda y: -y, "the signs are flipped"),
        (lambda y: y - 0.5, "the results are too low by 0.5"),
    ],
)
def test_a_factor_an_offset_or_a_sign_is_named(fault, text, dtype):
    found = cause(lambda x: fault(x.float().tanh()).to(x.dtype), lambda x: x.tanh(), f"{dtype}[rows,256]")
    assert text in found


@pytest.mark.parametrize(("fault", "declaration"), [(1, "partials"), (1 + 2**-6, "")])
def test_a_factor_counts_as_cheaper_arithmetic_only_if_one_rounding_makes_it(fault, declaration):
    def rounds_its_statistics(x, *, weight, bias, eps):
        variance, mean = torch.var_mean(x.float(), -1, correction=0, keepdim=True)
        rstd = (variance + eps).rsqrt().to(x.dtype).float()
        return (fault * ((x.float() - mean.to(x.dtype)) * rstd * weight + bias)).to(x.dtype)

    verdict = kernelproof.check(rounds_its_statistics, "layer_norm:rows=3,cols=24,dtype=bf16", arrays="torch", seed=2)
    assert "% too large" in verdict.cause
    assert verdict.findings.declaration == declaration


@pytest.mark.parametrize("kernel", [torch.sin, torch.ones_like, lambda x: x.tanh().flip(1)])
def test_another_function_is_not_taken_for_a_factor_or_an_offset(kernel):
    found = cause(lambda x: kernel(x), lambda x: x.tanh())
    assert not any(words in found for words in ("times the right", "the results are too", "% too", "signs"))
