"""Defined problems: small faults that show only through the data, the maps or the bound being just so."""

import functools
import math

import numpy as np
import pytest

import kernelproof
from kernelproof import assert_correct, check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops.defined.draws import maps

torch = pytest.importorskip("torch")
functional = torch.nn.functional
BF16, F32 = {"x": "bf16[rows,cols]"}, {"x": "f32[rows,cols]"}


def define(reference, inputs, rows=8, cols=64, free="rows", **options):
    sizes = {name: size for name, size in {"rows": rows, "cols": cols}.items() if name in str(inputs.values())}
    return kernelproof.define(reference, inputs=inputs, sizes=sizes, free=free, **options)


def truncated(x):
    return (x.float().contiguous().view(torch.int32) & -(1 << 16)).view(torch.float32).bfloat16()


def recording(kernel, seen):
    return lambda *inputs: seen.append([each.clone() for each in inputs]) or kernel(*inputs)


@pytest.mark.parametrize("net", [0, 1, 3])
@pytest.mark.parametrize("codes", [4, 5, 11])
def test_no_two_indexes_have_the_same_code_in_every_call(codes, net, monkeypatch):
    monkeypatch.setattr(maps, "_PANEL", 2 * 61)
    for length in (net * codes + extra for extra in (2 * codes, 2, 2 * codes + 2, 100, 3000)):
        axis = maps.FreeAxis(length, codes, net)
        drawn = [axis.draw(HOST, 1000 * length + digit, length, digit) for digit in range(axis.digits)]
        plain, signed = (np.array([np.concatenate(each[part]) for each in drawn]) for part in (0, 1))
        assert np.unique(plain, axis=1).shape[1] == length
        assert (signed % codes == plain).all()
        for each in signed if net else ():
            positive, negative = np.bincount(each, minlength=2 * codes).reshape(2, codes)
            assert (positive - negative == net).all()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rows", [2, 700])
def test_a_row_that_reads_another_rows_flag_is_caught(rows, seed):
    problem = define(lambda x, flag: x + flag, {"x": "f32[rows] 1..2", "flag": "bool[rows]"}, rows)
    verdict = check(lambda x, flag: x + flag[[*range(rows - 1), 0]], problem, seed=seed)
    assert verdict.wrong == 1
    assert "intermittent" not in str(verdict)


def test_a_cast_may_truncate_only_if_that_is_declared_and_never_rounds_ties_up():
    def ties_up(x):
        return truncated((x.view(torch.int32) + (1 << 15)).view(torch.float32))

    problem = define(torch.Tensor.bfloat16, {"x": "f32[rows,cols] finite"}, rows=64)
    assert "it passes with rounding=truncate declared" in check(truncated, problem).cause
    assert_correct(truncated, problem.at(rounding="truncate"))
    assert "(zeros)" in check(ties_up, problem).reason


def rotated(x, finish=torch.Tensor.bfloat16):
    a, b = x.float().chunk(2, -1)
    return torch.cat([finish(0.6 * a - 0.8 * b), -finish(0.8 * a + 0.6 * b)], -1).flip(-1)


def stored(x, finish=torch.Tensor.bfloat16):
    out = torch.empty_like(x)
    out[:, ::2], out[:, 1::2] = finish(x[:, ::2].float().sin()), finish(x[:, 1::2].float().exp())
    return out


def gated(x, finish=torch.Tensor.bfloat16):
    return finish(x.flip(-1).float() * functional.silu(x).float())


def in_f64(x, finish=torch.Tensor.bfloat16):
    return finish(x.double().softmax(-1))


@pytest.mark.parametrize("reference", [rotated, stored, gated, in_f64])
def test_a_truncated_result_and_one_that_is_a_roundoff_too_large_are_caught(reference):
    problem = define(lambda x: reference(x), {"x": "bf16[rows,cols] -3..3"}, rows=100)
    assert_correct(lambda x: reference(x, lambda y: (y.float() * 3 / 3).bfloat16()), problem)
    assert "rounding=truncate" in check(lambda x: reference(x, truncated), problem).cause
    assert not check(lambda x: reference(x, lambda y: (1.004 * y).bfloat16()), problem)


def test_an_output_that_a_later_step_uses_is_strict_itself_and_rounded_for_that_step():
    def added_norm(x, finish=torch.Tensor.bfloat16, uses_rounded=True):
        total = x.float() + x.flip(-1).float() / 3
        used = total.bfloat16().float() if uses_rounded else total
        return finish(total), functional.normalize(used).bfloat16()

    def reference(x):
        total = (x.float() + x.flip(-1).float() / 3).bfloat16()
        return total, functional.normalize(total.float()).bfloat16()

    problem = define(reference, {"x": "bf16[rows,cols] -3..3"})
    for uses_rounded in (False, True):
        assert_correct(functools.partial(added_norm, uses_rounded=uses_rounded), problem)
    assert "of out0 are wrong" in check(lambda x: added_norm(x, truncated), problem).reason


@pytest.mark.parametrize(
    ("reference", "kernel"),
    [
        (lambda x: x.pow(3), lambda x: x * x * x),
        (lambda x: functional.mse_loss(x, x.flip(1), reduction="none"), lambda x: (x - x.flip(1)).square()),
        (functional.hardswish, lambda x: x * functional.hardsigmoid(x)),
    ],
)
def test_a_kernel_may_round_inside_an_operator_as_torchs_own_do_but_not_truncate(reference, kernel):
    problem = define(reference, {"x": "bf16[rows,cols] -3..3"}, rows=256, cols=120)
    assert_correct(kernel, problem)
    assert "rounding=truncate" in check(lambda x: truncated(reference(x.float())), problem).cause


@pytest.mark.parametrize("domain", ["1..1.02", "5..5.1"])
def test_roundings_that_all_fall_one_way_are_no_bias(domain):
    problem = define(
        lambda x, s: x * x.sigmoid() * s.sqrt(), {"x": f"bf16[rows,cols] {domain}", "s": "bf16[] 1..3"}, 64
    )
    assert_correct(lambda x, s: x * x.sigmoid() * s.sqrt(), problem)
    assert_correct(lambda x, s: (functional.silu(x.float()) * s.float().sqrt()).bfloat16(), problem)


def decode(q, k, v, weights=lambda p: p, logits=lambda s: s):
    scores = logits(q.float() @ k.float().T / 4)
    p = (scores - scores.amax(-1, True)).exp()
    return (weights(p) @ v.float() / p.sum(-1, True)).to(q.dtype)


@pytest.mark.parametrize("dtype", ["bf16", "f16"])
def test_a_products_operands_may_be_rounded_and_nothing_else(dtype):
    def rounded(x):
        return x.to(torch.bfloat16 if dtype == "bf16" else torch.float16).float()

    inputs = {"q": "bf16[rows,16] finite", "k": "bf16[cols,16] finite", "v": "bf16[cols,16] finite"}
    problem = define(lambda *each: decode(*each), inputs).at(dtype=dtype)
    assert_correct(lambda *each: decode(*each, weights=rounded), problem)
    assert not check(lambda *each: decode(*each, weights=lambda p: 1.02 * rounded(p)), problem)
    assert f"partials={dtype}" in check(lambda *each: decode(*each, logits=rounded), problem).cause


def test_a_product_with_an_f32_input_stays_in_f32():
    problem = define(lambda x, w: x.float().sin() @ w, {"x": "bf16[rows,cols] -2..2", "w": "f32[cols,8] -2..2"})
    assert not check(lambda x, w: x.sin().float() @ w, problem)
    assert not check(lambda x, w: x.float().sin() @ w.bfloat16().float(), problem)


def llama_norm(x, lost=slice(0)):
    squares = x.float().square()
    squares[:, lost] = 0
    return 3 * (x.float() * (squares.mean(-1, True) + 1e-6).rsqrt()).bfloat16()


@pytest.mark.parametrize("domain", ["finite", "-1..1"])
@pytest.mark.parametrize("lost", [slice(1), slice(-1, None), slice(300, 306)], ids=["first", "last", "middle"])
def test_a_few_lost_terms_show_behind_a_second_rounding(lost, domain):
    problem = define(lambda x: llama_norm(x), {"x": f"bf16[rows,cols] {domain}"}, cols=1024)
    assert not check(lambda x: llama_norm(x, lost), problem)


@pytest.mark.parametrize("domain", ["finite", "-60..60"])
@pytest.mark.parametrize("missed", [slice(8), slice(32, 64), slice(-8, None)], ids=["early", "middle", "late"])
def test_a_maximum_that_misses_a_tile_overflows_with_a_single_row(missed, domain):
    def kernel(x):
        seen = x.clone()
        seen[:, missed] = -math.inf
        weights = (x - seen.amax(1, True)).exp()
        return weights / weights.sum(1, True)

    problem = define(lambda x: x.softmax(1), {"x": f"f32[rows,cols] {domain}"}, rows=1, cols=96)
    assert "an intermediate result overflows" in check(kernel, problem).cause


def test_bf16_values_leave_the_range_of_f16():
    problem = define(torch.relu, {"x": "bf16[rows,cols] positive"})
    verdict = check(lambda x: torch.where(x < 1, x, x.half().bfloat16()), problem)
    assert "values pass through f16" in verdict.cause


def test_peaks_and_stretches_stay_within_ranges_whose_ends_the_type_lacks():
    seen, ranges = [], [(0.001, 0.999), (-200.3, -0.01), (1.01, 2.03)]
    inputs = {f"x{number}": f"bf16[rows,cols] {low}..{high}" for number, (low, high) in enumerate(ranges)}
    problem = define(lambda a, b, c: a * b * c, inputs, cols=128)
    assert_correct(recording(lambda a, b, c: a * b * c, seen), problem)
    for values, (low, high) in zip(zip(*seen, strict=True), ranges, strict=True):
        assert low <= torch.stack(values).min().item() < torch.stack(values).max().item() <= high
    assert any((a.amax(1) > 30 * a.median(1).values).all() for a, _, _ in seen)


def paged_sum(scale, pool, table, lengths, masked=torch.where):
    values = pool[table].flatten(1)
    return scale * masked(torch.arange(values.shape[1]) < lengths[:, None], values, 0.0).sum(1)


@pytest.mark.parametrize("rows", [2, 500])
def test_slots_past_a_length_hold_nan_however_many_rows_share_the_pool(rows):
    inputs = {"scale": "f32[rows]", "pool": "f32[16,8]", "table": "i64[rows,2] 0..15", "lengths": "i32[rows] 1..16"}
    problem = define(lambda *each: paged_sum(*each), inputs, rows)
    assert_correct(lambda *each: paged_sum(*each), problem)
    verdict = check(lambda *each: paged_sum(*each, lambda live, values, _: live * values), problem)
    assert "elements that no output depends on are read" in verdict.cause


def overwritten(x):
    y = x.clone()
    y[:, 1] = y[:, 0]
    return y.relu().sum(1)


@pytest.mark.parametrize(
    ("reference", "unread"),
    [
        (lambda x: x[:, 1:3].exp(), [0, 3]),
        (overwritten, [1]),
        (lambda x: x.exp().masked_fill(torch.arange(4) == 2, 0).amax(1), [2]),
        (lambda x: x[:, :3].unfold(1, 2, 1).sum(-1), [3]),
        (lambda x: x[:, :3] * torch.tensor([0.0, 1, 1]), [3]),
        (lambda x: torch.where(x[:, :1] > 0, x[:, 1:2], x[:, 2:3]), [3]),
    ],
)
def test_exactly_the_unread_elements_are_poisoned(reference, unread):
    seen = []
    verdict = check(recording(reference, seen), define(reference, F32, cols=4))
    assert (verdict.passed, verdict.findings.calls[-1].distribution) == (True, "NaN in unread elements")
    assert (seen[-1][0].isnan() == torch.isin(torch.arange(4), torch.tensor(unread))).all()


def test_a_finite_input_is_not_poisoned_and_the_note_says_so():
    verdict = check(lambda x: x[:, 1:] + 0 * x[:, :1], define(lambda x: x[:, 1:] + 0, {"x": "f32[rows,cols] finite"}))
    assert (verdict.passed, "NaN in unread elements (no input's domain" in verdict.note) == (True, True)


@pytest.mark.slow
def test_a_gpu_draws_the_same_poison_and_is_as_strict(fused_check):
    def reference(q, k, v, length, weights=lambda p: p):
        live = torch.arange(len(k), device=k.device) < length
        masked = [torch.where(live[:, None], each, 0) for each in (k, v)]
        return decode(q, *masked, weights, lambda scores: scores.masked_fill(~live, -math.inf))

    inputs = {"q": "bf16[rows,16]", "k": "bf16[cols,16]", "v": "bf16[cols,16]", "length": "i32[] 20..50"}
    problem = define(lambda *each: reference(*each), inputs, rows=40)
    verdict = fused_check(lambda *each: reference(*each, lambda p: p.bfloat16().float()), problem)
    assert (verdict.passed, verdict.findings.slow_path) == (True, ""), verdict
    assert not fused_check(lambda *each: reference(*each, lambda p: 1.01 * p), problem)
    verdict = fused_check(
        lambda q, k, v, length: reference(q, k, torch.where(v[-1].isnan(), v[-1], v), length), problem
    )
    assert "(NaN in unread elements)" in verdict.reason


def test_edges_have_channels_last_and_broadcast_inputs():
    inputs = {"x": "f32[rows,3,4,5] -2..2", "y": "f32[rows,3,4,5] -2..2", "w": "f32[5] -2..2"}
    problem = define(torch.addcmul, inputs, rows=3, backward=True)
    strides = {}
    for case in problem.edges(views=("channels_last", "broadcast", "broadcast_others"), memory_bytes=0):
        if case.view != "contiguous":
            seen = strides[case.view] = set()
            assert_correct(lambda *each: seen.add(tuple(x.stride() for x in each)) or torch.addcmul(*each), case)  # noqa: B023
    dense, last, broadcast = (60, 20, 5, 1), (60, 1, 15, 3), (0, 20, 5, 1)
    assert strides == {
        "channels_last": {(last, last, (1,))},
        "broadcast": {(broadcast, dense, (1,))},
        "broadcast_others": {(dense, broadcast, (0,))},
    }


@pytest.mark.parametrize("view", ["broadcast", "broadcast_others"])
def test_a_summed_gradient_is_right_beside_broadcast_inputs(view):
    problem = define(torch.mul, {"x": "f32[rows,cols] -2..2", "w": "f32[cols] -2..2"}, 700, 8, backward=True)
    assert_correct(torch.mul, problem.at(view=view))


def affine(x, w, b):
    return (functional.leaky_relu(x.float(), 0.1) * w + b).to(x.dtype)


def square_norm(x):
    return (x.float() * x.float().square().sum(1, True).rsqrt()).to(x.dtype)


@pytest.mark.parametrize("dtype", ["f32", "bf16"])
@pytest.mark.parametrize(
    ("reference", "kernel", "cause"),
    [
        (functional.leaky_relu, lambda x: functional.leaky_relu(x, 0.2), "x is negative: there the slope is 20 times"),
        (torch.sin, lambda x: 2 * x.sin(), "2 times the right ones"),
        (functional.leaky_relu, torch.relu, "x is negative: there the result is zero"),
        (torch.exp, lambda x: x.clamp(-2, 2).exp(), "only where x is large"),
        (torch.sin, torch.clone, "the result is x itself"),
        (lambda x: x.float().cumsum(1), lambda x: x.float().cumsum(1) / 64, "1/cols times the right ones"),
        (torch.sin, lambda x: x[[1, *range(1, 8)]].sin(), "the right values of another row"),
        (square_norm, lambda x: x * x[:, :32].square().sum(1, True).rsqrt(), "each row is off by a factor of its own"),
        (affine, lambda x, w, b: affine(x, w, 0), "b is not added"),
        (lambda x, w, b: x * w, lambda x, w, b: x * w * w, "w is a factor once too often"),
    ],
)
def test_a_common_mistake_gets_its_cause(reference, kernel, cause, dtype):
    further = {"w": "bf16[cols]", "b": "bf16[cols]"} if "w" in cause.split() or "b" in cause.split() else {}
    assert cause in check(kernel, define(reference, BF16 | further).at(dtype=dtype)).cause


def test_an_input_that_is_not_updated_is_named():
    assert "x is not updated" in check(lambda x: None, define(torch.Tensor.sin_, F32, mutates="x")).cause


def test_an_overflow_of_f16_is_not_taken_for_an_unwritten_output():
    verdict = check(
        lambda x: x * (x * x).sum(1, True).rsqrt(),
        define(square_norm, {"x": "f16[rows,cols] 30..90"}).at(partials="f16"),
    )
    assert ("overflow" in verdict.cause, "never written" in verdict.cause) == (True, False)


@pytest.mark.gpu
def test_the_gradient_of_an_interpolation_may_round_its_coordinates():
    def resized(x):
        return functional.interpolate(x, scale_factor=1.5, mode="bicubic")

    sizes = {"n": 2, "c": 4, "h": 2, "w": 4008}
    problem = kernelproof.define(resized, inputs={"x": "f64[n,c,h,w]"}, sizes=sizes, free=["n", "c"], backward=True)
    assert_correct(resized, problem, device="cuda")
    assert not check(lambda x: resized(x) * (1 + 1e-9), problem, device="cuda").passed
