"""The calls must hold what an example holds, such as zeros, and must not depend on what its outputs held."""

import math

import pytest

import kernelproof
from kernelproof import assert_correct, check

torch = pytest.importorskip("torch")
define, nn, functional = kernelproof.define, torch.nn, torch.nn.functional
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(8, 8, generator=GENERATOR)
P, IDS = X.relu() / 4, torch.randint(8, (30,), generator=GENERATOR)


def cross_entropy(p, q):
    return torch.xlogy(p, q).sum()


def summed_logs(p, q):
    return (p * q.log()).sum()


POLES = {  # The reference, its example, and a kernel that gives NaN for that example.
    "positive": (torch.sqrt, [P], lambda v: v * v.rsqrt()),
    "a target": (lambda x, p: functional.kl_div(x, p, reduction="none"), [X, P], lambda x, p: p * (p.log() - x)),
    "two inputs of a sum": (cross_entropy, [P, P], summed_logs),
    "logarithms": (torch.sinc, [-P], lambda x: torch.sinc(x) * x / x),
    "beside one-hot targets": (cross_entropy, [torch.eye(8)[IDS[:8]], P + torch.eye(8)[IDS[:8]]], summed_logs),
    "an end of a range": (lambda p: (1 - p).sqrt(), [X.clamp(-0.9, 1)], lambda p: (1 - p) * (1 - p).rsqrt()),
    "a scalar": (torch.add, [X, torch.tensor(0.0)], lambda x, shift: x + shift * (shift / shift)),
    "a symmetric matrix": (torch.sign, [X.relu() + X.relu().T], lambda x: x / x.abs()),
}


@pytest.mark.parametrize("kind", POLES)
def test_a_kernel_that_gives_nan_for_its_example_fails(kind):
    reference, example, kernel = POLES[kind]
    assert (bool(reference(*example).isfinite().all()), bool(kernel(*example).isnan().any())) == (True, True)
    problem = define(reference, example=example)
    assert_correct(reference, problem)
    assert check(kernel, problem).wrong


def test_a_parameter_gets_its_zeros_too():
    model = nn.PReLU(8, init=0)
    problem = define(model, example=(X,))
    assert "(zeros)" in check(lambda x, slope: x.where(x > 0, x * slope * (slope / slope)), problem).reason


def test_one_value_among_many_decides_a_domain():
    x = torch.rand(200, 200, generator=GENERATOR) + 0.1
    assert_correct(lambda v: v * v.rsqrt(), define(torch.sqrt, example=(x,)).at(rows=5, cols=7))
    x[100, 101] = 0
    assert check(lambda v: v * v.rsqrt(), define(torch.sqrt, example=(x,))).wrong
    x[100, 101] = -0.5
    assert define(torch.log1p, example=(x,)).specs[0].limits({})[0] == -0.5
    x[100, 101] = -math.inf
    assert define(torch.exp, example=(x,)).specs[0].infinities


@pytest.mark.slow
def test_a_gpu_draws_zeros_signs_and_junk_too(fused_check):
    for reference, example, kernel in (POLES["positive"], POLES["an end of a range"]):
        assert fused_check(reference, problem := define(reference, example=example))
        assert fused_check(kernel, problem).wrong
    problem = define(norm := nn.RMSNorm(8), example=(X,))
    assert fused_check(norm, problem)
    assert fused_check(lambda x, weight: functional.rms_norm(x, [8], weight.abs()), problem).wrong
    assert fused_check(count, problem := define(count, example=(IDS, torch.zeros(8).long())))
    assert fused_check(add_counts, problem).wrong


def add_counts(ids, out):
    return out.index_add_(0, ids, torch.ones_like(ids, dtype=out.dtype))


def count(ids, out):
    return add_counts(ids, out.zero_())


OUTPUTS = {  # A reference that writes to its last argument, and its example.
    "cleared first": (count, [IDS, torch.zeros(8).int()]),
    "an out argument": (lambda x, out: torch.argmax(x, 1, out=out), [X, torch.full([8], 2**60)]),
    "flags": (lambda x, out: out.copy_(x > 0), [X, torch.zeros(8, 8).bool()]),
    "some slots": (lambda at, out: out.index_put_((at,), at.byte()), [IDS[:3], torch.zeros(8).byte()]),
    "floating flags": (lambda at, out: out.copy_(at[:, None] == torch.arange(8)), [IDS, torch.zeros(30, 8)]),
}


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_kernel_that_does_nothing_fails_though_the_example_holds_the_answer(kind):
    reference, (given, out) = OUTPUTS[kind]
    problem = define(reference, example=(given, reference(given, out.clone())))
    assert_correct(reference, problem)
    assert check(lambda given, out: out, problem).wrong
    assert define(reference, example=(given, out)).specs[1].is_drawn_freely


def test_a_kernel_must_clear_an_output_that_the_reference_clears():
    assert check(add_counts, define(count, example=(IDS, torch.zeros(8).long()))).wrong


@pytest.mark.parametrize(
    "reference",
    [
        add_counts,
        lambda ids, at: at.copy_(ids[at]),
        lambda ids, at: at.copy_(ids[at.tolist()]),
        lambda ids, at: at.index_put_((ids,), ids, accumulate=True),
        lambda ids, at: add_counts(ids, at.index_fill_(0, ids[:1], 0)),
    ],
)
def test_integers_that_the_reference_reads_before_it_writes_keep_their_values(reference):
    assert not define(reference, example=(IDS, IDS[:8].clone())).specs[1].is_drawn_freely


def test_scratch_keeps_its_values_since_a_kernel_may_need_zeros_there():
    problem = define(lambda x, locks: 2 * x, example=(X, torch.zeros(4).int()), clobbers="locks")
    assert not problem.specs[1].is_drawn_freely


def test_a_norms_weights_get_both_signs_and_its_variances_stay_positive():
    model, seen = nn.Sequential(nn.BatchNorm1d(2), nn.MaxPool1d(2)).eval(), []
    problem = define(model, example=(X.view(4, 2, 8),))
    assert_correct(lambda x: seen.append((model[0].weight.clone(), model[0].running_var.clone())) or model(x), problem)
    for weight, variance in seen:
        assert (bool(weight.prod() < 0), bool(weight.abs().min() >= 0.5), bool(variance.min() > 0)) == (True,) * 3
    assert "accuracy pass" in check(lambda x: model[0](model[1](x)), problem).reason
