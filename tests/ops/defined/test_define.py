"""Defined problems: what a kernel is held to."""

import gc
import math
import re

import pytest
from defining import X, define

import kernelproof

torch = pytest.importorskip("torch")
functional = torch.nn.functional


def in_f64(reference):
    return lambda *inputs: reference(*(each.double() if each.is_floating_point() else each for each in inputs)).to(
        inputs[0].dtype
    )


@pytest.mark.slow
def test_the_reference_runs_on_few_rows_however_many_the_kernel_gets():
    seen = set()

    def reference(x, gate):
        seen.add(len(x))
        return x * functional.silu(gate)

    problem = define(reference, dict.fromkeys(("x", "gate"), "bf16[rows,512]"), rows=6000)
    seen.clear()  # `define` has tried whether the rows are free.
    verdict = kernelproof.check(lambda x, gate, out: out.copy_(x.float() * gate / (1 + (-gate.float()).exp())), problem)
    assert (verdict.passed, verdict.note, max(seen)) == (True, None, 64)
    assert "all 3,072,000 values are within an estimated bound" in verdict.reason


@pytest.mark.parametrize(("dtype", "most"), [("f32", 2e-6), ("f16", 0.004), ("bf16", 0.03)])
def test_the_error_that_a_verdict_says_it_would_catch_is_caught(dtype, most):
    problem = define(lambda x: x * torch.sigmoid(x), rows=100).at(dtype=dtype)
    said = re.search(r"error of ([\d.e-]+)(%?) in out", str(kernelproof.check(functional.silu, problem)))
    error = float(said[1]) / (100 if said[2] else 1)
    off = kernelproof.check(in_f64(lambda x: functional.silu(x) * (1 + error)), problem)
    assert (error < most, off.wrong >= 0.9 * 3700) == (True, True)


def one_by_one(terms):
    total = torch.zeros(terms.shape[1:])
    for term in terms.float():
        total += term
    return total


def plain_gelu(x):
    return 0.5 * x * (2 * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def rotated(x):
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([0.6 * a - 0.8 * b, 0.8 * a + 0.6 * b], -1).flatten(-2)


OTHER_WAYS = {
    "a sum, one term at a time": (lambda x: x.sum(1), lambda x: one_by_one(x.T), {"cols": 4099, "rows": 8}),
    "a softmax, summed so": (
        lambda x: x.softmax(1),
        lambda x: (e := (x - x.amax(1, True)).exp()) / one_by_one(e.T)[:, None],
        {"cols": 4099, "rows": 8},
    ),
    "gelu by a sigmoid": (lambda x: functional.gelu(x, approximate="tanh"), plain_gelu, {}),
    "tanh by a sigmoid": (torch.tanh, lambda x: 2 * torch.sigmoid(2 * x) - 1, {}),
    "exp by exp2": (torch.exp, lambda x: torch.exp2(x * math.log2(math.e)), {}),
    "log_softmax by logsumexp": (
        lambda x: x.log_softmax(1),
        lambda x: x - x.amax(1, True) - (x - x.amax(1, True)).logsumexp(1, True),
        {},
    ),
    "a complex product in parts": (
        lambda x: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * (0.6 + 0.8j)).flatten(-2),
        rotated,
        {"inputs": {"x": "f32[rows,2*cols] finite"}},
    ),
}


@pytest.mark.parametrize("way", OTHER_WAYS)
@pytest.mark.slow
def test_another_correct_way_passes(way):
    reference, kernel, options = OTHER_WAYS[way]
    kernelproof.assert_correct(kernel, define(reference, **options))


def test_a_gradient_that_the_reference_gets_exactly_has_a_floor():
    """The second term is zero in the reference, and a rounding error in the kernel."""
    problem = define(lambda x: x + (x - x), {"x": "bf16[rows,cols] -4..4"}, backward=True)
    kernelproof.assert_correct(lambda x: (x.float() * 0.3).to(x.dtype) / 0.3, problem)


def test_a_reference_that_widens_holds_the_kernel_to_that():
    def norm(x):
        return x - x.mean(-1, keepdim=True)

    narrow, wide = (define(each, {"x": "bf16[rows,cols]"}) for each in (norm, lambda x: norm(x.float()).to(x.dtype)))
    assert kernelproof.check(norm, narrow)
    assert "it passes with partials=bf16 declared" in kernelproof.check(norm, wide).cause


def test_tf32_must_be_declared():
    def cut(x):
        return (x.view(torch.int32) & -(1 << 13)).view(torch.float32)

    problem = define(torch.matmul, {"x": "f32[rows,cols] finite", "w": "f32[cols,16] finite"})
    assert "it passes with tf32=1 declared" in kernelproof.check(lambda x, w: cut(x) @ cut(w), problem).cause


@pytest.mark.parametrize(
    ("reference", "kernel", "theme"),
    [
        (lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, True), "large values"),
        (lambda x: x.softmax(1), lambda x: (e := (x - x.amax(1, True).relu()).exp()) / e.sum(1, True), "a large mean"),
        (
            lambda x: x * (x * x + 1e-6).rsqrt().amin(1, True),
            lambda x: x * (x * x).rsqrt().amin(1, True),
            "small values",
        ),
        (functional.normalize, lambda x: x / x.norm(dim=1, keepdim=True), "zeros"),
        (torch.relu, lambda x: torch.where(x > 0, x, 0), "NaN"),
        (lambda x: x.clamp(min=0), lambda x: x * (x > 0), "Inf"),
    ],
)
def test_each_special_call_finds_its_fault(reference, kernel, theme):
    assert f"in the special pass ({theme})" in kernelproof.check(kernel, define(reference)).reason


def test_a_row_that_is_all_masked_is_held_only_to_a_reference_that_guards_it():
    def plain(x, mask):
        return x.masked_fill(~mask, -math.inf).softmax(1)

    def guarded(x, mask):
        return plain(x, mask).nan_to_num()

    inputs = {"x": "f32[rows,cols] finite", "mask": "bool[rows,cols]"}
    assert "(zeros)" in kernelproof.check(plain, define(guarded, inputs)).reason
    kernelproof.assert_correct(guarded, define(plain, inputs))


def test_ties_of_a_top_k_may_come_in_any_order():
    def last_first(x, skipped=0):
        values, indexes = x.flip(1).sort(dim=1, descending=True, stable=True)
        return values[:, :4], x.shape[1] - 1 - indexes[:, skipped : 4 + skipped]

    problem = define(lambda x: x.topk(4), {"x": "bf16[rows,cols]"}, cols=300)
    kernelproof.assert_correct(last_first, problem)
    assert "of out1 are wrong" in kernelproof.check(lambda x: last_first(x, 1), problem).reason


def test_nan_may_become_any_integer():
    def scaled(x):
        return x / x.abs().amax(1, True) * 100

    problem = define(lambda x: scaled(x).round().char())
    kernelproof.assert_correct(lambda x: scaled(x).nan_to_num(-7).round().char(), problem)


def test_a_lost_end_of_a_long_sum_shows():
    problem = define(lambda x: x.logsumexp(1), {"x": "bf16[rows,cols] finite"}, rows=4, cols=8193)
    assert "(peaks)" in kernelproof.check(lambda x: x[:, :-1].logsumexp(1), problem).reason


def test_a_kernel_is_not_held_to_what_the_reference_gets_wrong_or_refuses():
    def naive(x):
        assert not x.isnan().any()
        return x.exp().sum(1).log()

    problem = define(naive)
    kernelproof.assert_correct(lambda x: x.exp().sum(1).log(), problem)
    kernelproof.assert_correct(lambda x: x.logsumexp(1).nan_to_num(7, math.inf, -math.inf), problem)


def test_domains_hold_in_every_call():
    seen = []
    inputs = {
        "p": "f16[rows] positive",
        "f": "f16[rows] finite",
        "r": "f64[] -2..0.5",
        "i": "i64[rows] 3..cols-1 or -100",
        "u": "u8[rows] 0..255",
        "m": "bool[rows,cols]",
    }

    def reference(p, f, r, i, u, m):
        return p.log() + f * r, i * 2**40, u.clone(), ~m

    kernelproof.assert_correct(
        lambda *each: seen.append([x.clone() for x in each]) or reference(*each), define(reference, inputs)
    )
    p, f, r, i, u, m = (torch.stack(each) for each in zip(*seen, strict=True))
    assert (bool((p > 0).all()), bool(f.isfinite().all()), bool(((r >= -2) & (r <= 0.5)).all())) == (True,) * 3
    assert (set(i.unique().tolist()), u.min(), u.max(), len(m.unique())) == ({-100, *range(3, 37)}, 0, 255, 2)
    assert f.max() > 256


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_quantising_may_differ_only_at_ties(dtype):
    def quantised(x, rounded=torch.round if dtype is torch.int8 else torch.clone, inverse=False):
        scale = x.abs().amax(1, True) / 127
        return rounded(x * (1 / scale) if inverse else x / scale).to(dtype), scale

    problem = define(quantised, {"x": "f32[rows,cols] finite"})
    kernelproof.assert_correct(lambda x: quantised(x, inverse=True), problem)
    assert "of out0 are wrong" in kernelproof.check(lambda x: quantised(x, torch.trunc), problem).reason


class Scale(torch.autograd.Function):
    """x·w, whose gradient for w adds up rows as it is told."""

    @staticmethod
    def forward(context, x, w, add):
        context.x, context.w, context.add = x, w, add
        return x * w

    @staticmethod
    def backward(context, grad):
        return grad * context.w, context.add((grad.float() * context.x).flatten(0, -2)).to(grad.dtype), None


@pytest.mark.parametrize(
    ("add", "passes"),
    [
        (one_by_one, True),
        (lambda terms: terms[:-1].sum(0), False),
        (lambda terms: terms[: len(terms) // 2].sum(0) * 2, False),
        (lambda terms: sum(part.sum(0).bfloat16() for part in terms.split(64)), False),
    ],
)
@pytest.mark.slow
def test_a_gradient_that_sums_over_free_axes(add, passes):
    inputs = {"x": "bf16[rows,cols,64]", "w": "bf16[64]"}
    problem = define(
        lambda x, w: (x.float() * w).bfloat16(), inputs, ["rows", "cols"], rows=101, cols=50, backward=True
    )
    verdict = kernelproof.check(lambda x, w: Scale.apply(x, w, add), problem)
    assert (verdict.passed, "of dw" in verdict.reason) == (passes, not passes), verdict


def test_an_axis_of_several_panels(monkeypatch):
    monkeypatch.setattr("kernelproof.ops.defined.draws.maps._PANEL", 2 * 509)
    problem = define(lambda x, w: x * w, {"x": "f32[rows] -2..2", "w": "f32[] 1..2"}, rows=12_001, backward=True)
    kernelproof.assert_correct(lambda x, w: x * w, problem)
    wraps = kernelproof.check(lambda x, w: torch.cat([x[: 2**13], x[: len(x) - 2**13]]) * w, problem.at(backward=False))
    assert (wraps.wrong > 3700, "8192" in str(wraps)) == (True, True)


def test_outputs_with_different_free_axes_share_a_gradient():
    def reference(q, k, w):
        return q * w, k * w

    inputs = {"q": "f32[rows,8] -2..2", "k": "f32[cols,8] -2..2", "w": "f32[8] -2..2"}
    kernelproof.assert_correct(
        reference, define(reference, inputs, ["rows", "cols"], rows=600_001, cols=999, backward=True)
    )


def adam(param, grad, m):
    m.mul_(0.9).add_(grad, alpha=0.1)
    param.sub_(m)


def test_mutated_inputs_are_outputs_and_others_must_stay():
    inputs = dict.fromkeys(("param", "grad", "m"), "f32[rows] -2..2")
    written = define(adam, inputs, mutates=["param", "m"])
    returned = define(lambda p, g, m: (p - (m := 0.9 * m + 0.1 * g), m), inputs, mutates=["param", "m"])
    for problem in (written, returned):
        kernelproof.assert_correct(adam, problem)
        assert "of m are wrong" in kernelproof.check(lambda p, g, m: adam(p, g, m.clone()), problem).reason
        assert (
            "changed its input grad"
            in kernelproof.check(lambda p, g, m: adam(p, g, m) or g.zero_().grad, problem).reason
        )
    assert "write them into the inputs" in kernelproof.check(returned.definition.reference, returned).cause


def test_an_input_may_be_scratch_but_its_guards_stay():
    problem = define(torch.sin, clobbers="x")
    kernelproof.assert_correct(torch.Tensor.sin_, problem)
    overrun = kernelproof.check(lambda x: (x.sin(), x.as_strided([x.numel() + 1], [1]).zero_())[0], problem)
    assert "just past its end" in overrun.reason


@pytest.mark.parametrize(
    ("kernel", "said"),
    [
        (lambda x, w: (x * w).detach(), "has no gradient"),
        (lambda x, w: x * w.detach(), "gives no gradient for w"),
        (lambda x, w: (x * w, x), "returned 2 new values"),
        (lambda x, w: (x * w).double(), "the type float64"),
        (lambda x, w: (x * w)[1:], "shape"),
        (lambda x: x, "does not fit the call kernel(x, w)"),
    ],
)
def test_a_bad_call_is_explained(kernel, said):
    verdict = kernelproof.check(kernel, define(torch.mul, X | {"w": "f32[cols]"}, backward=True))
    assert (verdict.outcome, said in str(verdict)) == ("failed", True), verdict


def test_repeat_finds_a_race_and_gives_its_rate():
    calls = iter(range(1000))
    verdict = kernelproof.check(lambda x: x.sin() + (next(calls) % 3 == 2), define(torch.sin), repeat=12)
    assert ("intermittent" in verdict.cause, "of 12 runs" in verdict.reason) == (True, True)


@pytest.mark.parametrize(
    "reference", [lambda x: x * 0, lambda x: (x + 1000) - 1000 - x, lambda x: (x, torch.softmax(x[:, :1], 1) - 1)]
)
def test_a_check_that_zeros_would_pass_is_no_pass(reference):
    verdict = kernelproof.check(reference, define(reference, {"x": "bf16[rows,cols]"}))
    assert (verdict.passed, verdict.reason.startswith("inconclusive")) == (False, True)


def test_with_no_free_axis_it_is_a_full_reference():
    problem = define(lambda x: x.cumsum(0).mean(), free=(), rows=40)
    kernelproof.assert_correct(in_f64(lambda x: x.cumsum(0).mean()), problem)
    assert not kernelproof.check(lambda x: x.cumsum(1).mean(), problem)


def test_a_verdict_claims_no_special_values_where_the_domain_has_none():
    verdict = kernelproof.check(torch.sin, define(torch.sin, {"x": "f32[rows] -1..1"}))
    assert verdict.reason.endswith("in each of 2 calls: ordinary values")


def test_no_tensor_waits_for_the_garbage_collector():
    problem = define(torch.sigmoid, backward=True, cols=11)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        kernelproof.assert_correct(torch.sigmoid, problem)
        gc.collect()
        assert not [each.shape for each in gc.garbage if type(each) is torch.Tensor]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_the_callers_torch_settings_do_not_reach_the_reference():
    problem = define(torch.tanh, backward=True, cols=5)
    with torch.no_grad():
        kernelproof.assert_correct(torch.tanh, problem)
    with torch.inference_mode():
        kernelproof.assert_correct(torch.tanh, problem.at(backward=False))
    assert torch.get_default_dtype() is torch.float32


def test_a_dict_is_matched_by_its_keys():
    problem = define(lambda x: {"low": x.amin(-1), "high": x.amax(-1)})
    assert kernelproof.check(lambda x: {"high": x.amax(-1), "low": x.amin(-1)}, problem).passed
    assert kernelproof.check(lambda x: {"high": x.amin(-1), "low": x.amax(-1)}, problem).wrong
    absent = define(lambda x: {"low": x.amin(-1), "high": None})
    assert not kernelproof.check(lambda x: {"low": None, "high": x.amin(-1)}, absent).passed
    assert "the key 'top'" in kernelproof.check(lambda x: {"low": x.amin(-1), "top": x.amax(-1)}, problem).reason


def test_a_row_of_zeros_may_have_any_gradient_but_nan():
    problem = define(lambda x: functional.normalize(x, dim=-1), backward=True)
    unguarded = kernelproof.check(lambda x: x / x.square().sum(-1, keepdim=True).sqrt().clamp(min=1e-12), problem)
    assert ("(zeros)" in unguarded.reason, unguarded.cause) == (True, "NaN where a number is due")
    kernelproof.assert_correct(lambda x: torch.where(x < 0, 0, x), define(torch.relu, backward=True).at(rows=9))


def test_a_summed_gradient_may_be_nan_at_zeros_where_the_references_is():
    def scaled(x, w):
        return functional.normalize(x, dim=-1) * w

    problem = define(scaled, {"x": "f16[rows,64]", "w": "f16[64]"}, rows=2000, backward=True)
    kernelproof.assert_correct(scaled, problem)


def test_a_verdict_says_how_much_ties_leave_unchecked_and_their_values_can_be_checked():
    def chosen(x, indexes):
        return x.gather(-1, indexes), indexes.sort().values.diff() != 0

    def first_of_each_value(x):
        return (x[:, None, :] == x.topk(8).values[:, :, None]).int().argmax(-1)

    inputs = {"x": "bf16[rows,256] finite"}
    plain = define(lambda x: x.topk(8).indices, inputs)
    assert re.search(r"ties leave \d+% of out a choice", str(kernelproof.check(lambda x: x.topk(8).indices, plain)))
    assert "repeat another of their row" in kernelproof.check(first_of_each_value, plain).reason
    strict = define(lambda x: chosen(x, x.topk(8).indices), inputs)
    assert kernelproof.check(lambda x: chosen(x, first_of_each_value(x)), strict).wrong


@pytest.mark.parametrize(
    ("kernel", "way_out"),
    [
        (lambda x, y: None, "a parameter named `out` would be passed too"),
        (lambda x: None, "return the result, or take `out`"),
        (lambda x: x.mul_(2), "mutates="),
    ],
)
def test_a_wrappers_mistake_gets_a_way_out(kernel, way_out):
    assert way_out in kernelproof.check(kernel, define(lambda x: 2 * x)).cause
