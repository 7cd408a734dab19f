"""Attention: every usual design passes, and wrong softmaxes, roundings and indexes do not."""

import dataclasses
import functools
import random
import sys

import numpy as np
import pytest

import kernelproof
from kernelproof import check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.dot_products import MatrixUnits
from kernelproof.ops import parse_problem
from kernelproof.ops.attention import numpy_kernel, online_kernel
from kernelproof.ops.attention.calls import axis_lengths, choose_codes, planned_samples
from kernelproof.ops.attention.online_kernel import DESIGNS, Design
from kernelproof.ops.mutation import cut, misreading
from kernelproof.ops.sample import Sample, Sampling

FORWARD = [
    "heads=2,len=40,kv_len=300,dim=32,dtype=bf16",
    "len=200,dim=16,dtype=f16,causal=1",
    "len=1,kv_len=333,dim=64,dtype=bf16",
    "batch=2,heads=4,kv_heads=2,len=1,kv_len=400,dim=16,dtype=f16,mask=bool,mask_axes=bk",
    "len=5,kv_len=260,dim=16,dtype=bf16,causal=end,mask=add",
]
BACKWARD = ["len=70,kv_len=200,dim=32,dtype=bf16,backward=1", "len=200,dim=32,dtype=f16,causal=1,backward=1"]
WIDE = ["len=9,kv_len=200,dim=8,dtype=f32,mask=add,masked_rows=1", "len=9,kv_len=200,dim=8,dtype=f64"]


def verdict_of(keys, design, seed=0):
    problem = parse_problem(f"attention:{keys}")
    return check(online_kernel.kernel(problem, design), problem, seed=seed)


def through(dtype):
    return lambda array: array.astype(dtype).astype(array.dtype)


def saturated_to_f16(array):
    return array.astype("f4").clip(-65504, 65504).astype("f2").astype(array.dtype)


@pytest.mark.parametrize("keys", FORWARD + BACKWARD + WIDE)
@pytest.mark.slow
def test_every_usual_design_passes(keys):
    for seed, (name, design) in enumerate(DESIGNS.items()):
        assert (verdict := verdict_of(keys, design, seed)), (name, str(verdict))


@pytest.mark.parametrize("keys", ["len=360,kv_len=6657,dim=1,causal=end", "len=8,kv_len=32768,dim=4,v_dim=32"])
@pytest.mark.slow
def test_many_equal_keys_may_round_their_slopes_alike_but_dq_may_not_lose_a_tile_of_them(keys):
    problem = parse_problem(f"attention:{keys},dtype=bf16,backward=q")
    right = online_kernel.kernel(problem, Design(block=4096))
    assert [seed for seed in range(3) if not check(right, problem, seed=seed).passed] == []

    def losing_a_tile(q, k, v, grad, scale, causal):
        k, v = (np.delete(each, np.s_[2048:2112], 2) for each in (k, v))
        return right(q, k, v, scale, causal, grad=grad)

    def with_a_tile_in_the_last_product_times(factor):
        def kernel(q, k, v, grad, scale, causal):
            queries, keys, values, g = (each.astype("f8") for each in (q, k, v, grad))
            logits = numpy_kernel.masked(queries @ keys.swapaxes(2, 3) * scale, None, causal)
            weights, dp = np.exp(logits - logits.max(-1, keepdims=True)), g @ values.swapaxes(2, 3)
            weights /= weights.sum(-1, keepdims=True)
            slopes = weights * (dp - (weights * dp).sum(-1, keepdims=True))
            slopes[..., 2048:2112] *= factor
            return (slopes @ keys * scale).astype(q.dtype)

        return kernel

    assert check(losing_a_tile, problem).wrong
    assert check(with_a_tile_in_the_last_product_times(1), problem).passed
    assert check(with_a_tile_in_the_last_product_times(0), problem).wrong


@pytest.mark.slow
def test_rounded_logits_may_change_the_tiny_weights_that_are_left_where_a_group_of_values_is_all_zero():
    def tf32(array):
        return ((array.astype("f4").view("i4") + 0x1000) & ~0x1FFF).view("f4")

    def scaling_first(q, k, v, scale, mask):
        root = np.sqrt(np.float32(scale))
        logits = np.where(mask, tf32(q * root) @ tf32(k * root).swapaxes(-1, -2), -np.inf)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return tf32(weights / weights.sum(-1, keepdims=True)) @ tf32(v)

    def leaking(q, k, v, scale, mask):
        return scaling_first(q, k, v, scale, mask) + np.float32(1e-9)

    line = "attention:heads=15,len=16,kv_len=19720,dim=96,v_dim=4,dtype=f32,mask=bool,scale=0.7,tf32=1"
    assert check(scaling_first, line, seed=1).passed
    assert "in the exact pass" in check(leaking, line, seed=1).reason


def test_the_gradients_of_a_large_group_of_heads_may_be_added_one_by_one():
    def kernel(q, k, v, grad, scale):
        each = np.repeat(grad.sum(-2, keepdims=True), v.shape[-2], -2)  # One key takes all the weight.
        return np.cumsum(each, 1, dtype="f4")[:, -1:]

    assert check(kernel, "attention:heads=30000,kv_heads=1,len=1,kv_len=1,dim=4,dtype=f32,backward=v")


def test_each_head_of_a_group_may_round_its_own_subnormal_gradient():
    """FlashAttention and cuDNN store dV for each query head, and then add those up."""

    def kernel(q, k, v, grad, scale, causal):
        logits = q.astype("f4") @ k.astype("f4").repeat(2, 1).swapaxes(-1, -2) * np.float32(scale)
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        weights = (weights / weights.sum(-1, keepdims=True)).astype("f2").astype("f4")
        each = (weights.swapaxes(-1, -2) @ grad.astype("f4")).astype("f2")
        return each[:, ::2] + each[:, 1::2]

    problem = "attention:batch=3,heads=4,kv_heads=2,len=1,kv_len=16,dim=16,dtype=f16,causal=end,backward=v"
    assert check(kernel, problem, seed=3)


def test_a_fast_exp_may_miss_one_at_zero():
    problem = parse_problem("attention:heads=8,len=4,kv_len=70,dim=64,dtype=f16")
    assert check(numpy_kernel.kernel(problem, lambda x: numpy_kernel.stable_weights(x) * np.float32(0.9999)), problem)


@pytest.mark.slow
def test_f16_weights_may_be_subnormal_after_their_division():
    assert verdict_of("len=16,kv_len=100000,dim=2,dtype=f16", Design(block=2**17, divides_first=True))


def stale(old, block, _number):
    return np.where(old == -np.inf, block, old)


@pytest.mark.parametrize("keys", FORWARD + BACKWARD + WIDE)
@pytest.mark.slow
def test_a_stale_maximum_or_a_lost_rescaling_is_caught(keys):
    last = (parse_problem(f"attention:{keys}").keys_seen - 1) // 64

    def stale_at_the_end(old, block, number):
        return stale(old, block, number) if number == last else np.maximum(old, block)

    for design in (
        Design(new_maximum=stale),
        Design(new_maximum=stale, reverse=True),
        Design(new_maximum=stale_at_the_end),
        dataclasses.replace(DESIGNS["lazy rescaling"], rescaling=np.ones_like),
    ):
        assert verdict_of(keys, design).wrong, design


@pytest.mark.parametrize(
    ("keys", "block"),
    [
        ("len=1,kv_len=70,dim=8,dtype=bf16", 16),
        ("heads=4,len=2,kv_len=130,dim=16,dtype=f16,causal=end", 16),
        ("len=32,kv_len=130,dim=16,mask=bool", 16),
        ("len=170,dim=8,dtype=f64,causal=1", 32),
        ("len=100,dim=8,dtype=bf16,causal=1,backward=1", 16),
        ("len=16,kv_len=2100,dim=8,dtype=bf16", 256),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.slow
def test_a_maximum_that_skips_any_one_block_is_caught(keys, block, reverse):
    for skipped in range(1, -(-parse_problem(f"attention:{keys}").keys_seen // block)):

        def skipping(old, new, number, skipped=skipped):
            return stale(old, new, number) if number == skipped else np.maximum(old, new)

        assert verdict_of(keys, Design(block=block, reverse=reverse, new_maximum=skipping), skipped).wrong, skipped


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("kv_len=40,dim=4", "a dim of 8"),
        ("kv_len=40,dim=8,logits=f16", "logits=f16"),
        ("kv_len=70000,dim=8", "every 32"),
    ],
)
def test_the_note_says_where_the_stairs_do_not_cover_the_keys(keys, reason):
    verdict = verdict_of(f"len=16,v_dim=2,dtype=f16,{keys}", Design(block=2**14))
    assert verdict.passed
    assert "a new maximum in every 16 keys" in verdict.note
    assert reason in verdict.note


@pytest.mark.parametrize(
    "keys",
    ["len=70,dtype=bf16,causal=1", "len=2,kv_len=50,dtype=f16,causal=end", "len=40,kv_len=9,causal=end,masked_rows=1"],
)
@pytest.mark.slow
def test_a_finite_number_does_not_hide_a_key(keys):
    def kernel(q, k, v, scale, causal):
        logits = q.astype("f4") @ k.astype("f4").swapaxes(2, 3) * np.float32(scale)
        is_seen = numpy_kernel.masked(logits, None, causal) != -np.inf
        weights = numpy_kernel.stable_weights(logits + np.where(is_seen, np.float32(0), np.float32(-1e4)))
        out = weights @ v.astype("f4") / weights.sum(-1, keepdims=True)
        return np.where(is_seen.any(-1, keepdims=True), out, 0).astype(q.dtype)

    for seed in range(5):
        assert "peaked rows" in check(kernel, f"attention:{keys},dim=16", seed=seed).reason


@pytest.mark.parametrize("keys", FORWARD + WIDE)
@pytest.mark.slow
def test_a_maximum_may_not_start_at_a_finite_number(keys):
    design = Design(new_maximum=lambda old, block, _: np.maximum(np.maximum(old, block), -5e4))
    assert "peaked rows" in verdict_of(keys, design).reason


@pytest.mark.parametrize(
    ("keys", "block"),
    [
        ("len=300,dim=32,dtype=bf16,causal=1", 64),
        ("len=1,kv_len=400,dim=32,dtype=f16", 32),
        ("len=1024,dim=16,dtype=bf16,causal=1", 128),
    ],
)
@pytest.mark.slow
def test_a_narrow_denominator_is_caught(keys, block):
    design = Design(block=block, totalling=through(parse_problem(f"attention:{keys}").dtype.dtype))
    for seed in range(3):
        assert verdict_of(keys, design, seed).wrong


@pytest.mark.parametrize("keys", ["len=200,dtype=bf16,causal=1", "len=3,kv_len=900,dtype=f16,causal=end"])
@pytest.mark.parametrize("lost", [-1, -2, -3])
@pytest.mark.slow
def test_a_dq_that_loses_one_of_the_last_keys_is_caught(keys, lost):
    def kernel(q, k, v, scale, causal, grad):
        queries, all_keys, values, g = (each.astype("f4") for each in (q, k, v, grad))
        logits = numpy_kernel.masked(queries @ all_keys.swapaxes(2, 3) * np.float32(scale), None, causal)
        weights = numpy_kernel.stable_weights(logits)
        weights /= weights.sum(-1, keepdims=True)
        slopes = weights * (g @ values.swapaxes(2, 3) - (weights @ values * g).sum(-1, keepdims=True))
        slopes[..., lost] = 0
        return (slopes @ all_keys * scale).astype(q.dtype)

    for seed in range(4):
        assert check(kernel, f"attention:{keys},dim=32,backward=q", seed=seed).wrong


@pytest.mark.parametrize("keys", ["len=100,dim=16,causal=1", "len=8,kv_len=100,dim=16,dtype=bf16,mask=bool"])
def test_a_maximum_that_includes_hidden_keys_is_caught(keys):
    def kernel(q, k, v, scale, causal, mask=None):
        logits = q.astype("f4") @ k.astype("f4").swapaxes(2, 3) * np.float32(scale)
        weights = np.exp(numpy_kernel.masked(logits, mask, causal) - logits.max(-1, keepdims=True))
        return (weights @ v.astype("f4") / weights.sum(-1, keepdims=True)).astype(q.dtype)

    assert "peaked rows" in check(kernel, f"attention:{keys}").reason


@pytest.mark.parametrize("keys", [*FORWARD, *BACKWARD, "len=520,dim=32,dtype=bf16,causal=1"])
@pytest.mark.slow
def test_a_truncating_cast_is_named_and_a_factor_shows_even_then(keys):
    bits = parse_problem(f"attention:{keys}").dtype.precision
    assert "passes with rounding=truncate" in verdict_of(keys, Design(finishing=lambda out: cut(out, bits))).cause
    for factor in (0.98, 1.01):
        assert not verdict_of(f"{keys},rounding=truncate", Design(finishing=functools.partial(np.multiply, factor)))


@pytest.mark.parametrize("keys", [*FORWARD[:4], "heads=16,len=32,kv_len=512,dim=16,dtype=bf16"])
@pytest.mark.slow
def test_a_narrow_accumulator_needs_its_declaration(keys):
    narrow = through(parse_problem(f"attention:{keys}").dtype.dtype)
    for design in (Design(accumulating=narrow), Design(part=128, storing_part=narrow)):
        assert "passes with partials=" in verdict_of(keys, design).cause


@pytest.mark.parametrize("declared", ["logits=bf16", "partials=bf16"])
@pytest.mark.parametrize("keys", [FORWARD[2], BACKWARD[0]])
def test_no_declaration_hides_two_percent(keys, declared):
    assert not verdict_of(f"{keys},{declared}", Design(finishing=lambda out: 1.02 * out))


@pytest.mark.parametrize("keys", [FORWARD[0], FORWARD[2], BACKWARD[0], "len=3,dim=1,dtype=bf16"])
@pytest.mark.slow
def test_a_trip_through_f16_is_caught(keys):
    problem = parse_problem(f"attention:{keys}")
    assert verdict_of(keys, Design(finishing=saturated_to_f16)).wrong
    for spec in problem.inputs:
        assert check(misreading(numpy_kernel.kernel, **{spec.name: saturated_to_f16})(problem), problem).wrong, (
            spec.name
        )


@pytest.mark.parametrize("keys", [*FORWARD, *WIDE, "len=2,dim=4,causal=1"])
def test_an_inf_in_v_must_reach_the_output(keys):
    for wrong in (0, np.nan):
        design = Design(finishing=lambda out, wrong=wrong: np.where(np.isinf(out), wrong, out))
        assert "Inf" in verdict_of(keys, design).reason


@pytest.mark.parametrize("keys", ["len=9,kv_len=40,dim=8,dtype=f32", "len=9,kv_len=40,dim=8,dtype=f32,window=30"])
def test_matrix_units_may_turn_an_f32_inf_into_nan_but_not_the_reverse_nor_change_its_sign(keys, monkeypatch):
    monkeypatch.setattr(sys.modules[check.__module__], "matrix_units", lambda target: MatrixUnits(truncate=True))
    problem = parse_problem(f"attention:{keys}")
    right = problem.op.numpy_kernel(problem)

    def replacing(is_chosen, by):
        def kernel(q, k, v, **given):
            out = right(q, k, v, **given)
            return np.where(is_chosen(out), by, out)

        return functools.wraps(right)(kernel)

    assert check(replacing(np.isinf, np.nan), problem).passed
    assert "in the special pass" in check(replacing(np.isinf, -np.inf), problem).reason
    assert "in the special pass" in check(replacing(np.isnan, np.inf), problem).reason


@pytest.mark.parametrize("keys", ["len=9,dtype=bf16", "len=1,dtype=f16", "len=9,mask_axes=k,backward=1"])
@pytest.mark.parametrize(
    "change",
    [
        lambda mask: np.where(mask < -9000, -np.inf, mask),
        lambda mask: np.where((mask < -60000) & (mask > -np.inf), 0, mask),
    ],
    ids=["a whole row is hidden", "the lowest numbers are lost"],
)
@pytest.mark.slow
def test_large_finite_numbers_in_a_mask_are_added_as_any_other(keys, change):
    problem = parse_problem(f"attention:{keys},kv_len=70,dim=8,mask=add")
    assert "large finite numbers" in check(misreading(numpy_kernel.kernel, mask=change)(problem), problem).reason


def test_one_lost_key_of_very_many_is_caught():
    problem = parse_problem("attention:len=1,kv_len=20000,dim=2,v_dim=16,dtype=bf16")

    def weigh(logits):
        logits[..., 12345] = -np.inf
        return numpy_kernel.stable_weights(logits)

    assert "exact pass" in check(numpy_kernel.kernel(problem, weigh), problem).reason


@pytest.mark.parametrize(
    "keys",
    [
        "batch=2,heads=16,len=8192,dim=128,dtype=bf16,causal=1",
        "batch=70,heads=64,kv_heads=8,len=1,kv_len=4096,dim=128",
        "batch=9,heads=40,len=1100,dim=64,dtype=f16,mask=bool,backward=1",
    ],
)
def test_no_two_indexes_have_the_same_code_in_every_call(keys):
    problem = parse_problem(f"attention:{keys}")
    codes = choose_codes(problem, full=False)
    for seed in range(3):
        planned = planned_samples(problem, HOST, Sampling(seed), codes, lambda sample: None)
        samples = [each for each in planned if isinstance(each, Sample) and each.call.digit is not None]
        for axis, length, count in zip(codes._fields, axis_lengths(problem), codes, strict=True):
            maps = np.array([sample.index_map(axis, length, count).map for sample in samples])
            assert len(np.unique(maps, axis=1).T) == length


def wrong_indexes(problem, seed):
    """Kernels that take one index for another, one for each free axis of each operand."""
    rng = random.Random(seed)
    right = numpy_kernel.kernel(problem)
    for spec in (*problem.inputs, *problem.outputs):
        for axis, length in enumerate(spec.shape):
            if length < 2:
                continue
            index = list(range(length))
            sees_one_key = problem.causal == "1" and spec.axes[axis] == "position"  # The first query does not matter.
            wrong, source = rng.sample(index[1:] if sees_one_key else index, 2)
            index[wrong] = source
            change = functools.partial(np.take, indices=index, axis=axis)
            if spec in problem.inputs:
                yield (spec.name, axis), misreading(numpy_kernel.kernel, **{spec.name: change})(problem)
                continue

            @functools.wraps(right)
            def storing(*operands, change=change, spec=spec, **keywords):
                found = right(*operands, **keywords)
                results = zip(problem.outputs, found if problem.backward else [found], strict=True)
                return {each.name: change(result) if each is spec else result for each, result in results}

            yield (spec.name, axis), storing


@pytest.mark.parametrize(
    "keys",
    [
        "batch=3,heads=8,kv_heads=4,len=40,dim=32,dtype=bf16,causal=1",
        "batch=3,heads=4,kv_heads=2,len=34,kv_len=24,dim=8,dtype=bf16,mask=bool,mask_axes=bhqk,backward=1",
    ],
)
@pytest.mark.slow
def test_one_wrong_index_of_any_operand_is_caught(keys, monkeypatch):
    monkeypatch.setattr("kernelproof.ops.attention.calls._BUDGET", 64)  # As few codes as a long problem has.
    problem = parse_problem(f"attention:{keys}")
    kernelproof.assert_correct(numpy_kernel.kernel(problem), problem)
    for place, kernel in wrong_indexes(problem, 0):
        assert check(kernel, problem).wrong, place


def gradients_from_rounded_weights(q, k, v, grad, scale, causal):
    """As in torch's memory-efficient kernel, the weights are rounded before dS is taken. Those below f16 are lost."""
    q, k, v, grad = (x.astype("f4") for x in (q, k, v, grad))
    logits = numpy_kernel.masked(q @ k.swapaxes(-1, -2) * np.float32(scale), None, causal)
    weights = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    mean, weights = (grad * (weights @ v).astype("f2")).sum(-1, keepdims=True), weights.astype("f2").astype("f4")
    slopes = (np.float32(scale) * weights * (grad @ v.swapaxes(-1, -2) - mean)).astype("f2").astype("f4")
    return [x.astype("f2") for x in (slopes @ k, slopes.swapaxes(-1, -2) @ q, weights.swapaxes(-1, -2) @ grad)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "seed"),
    [
        ("batch=2,len=554,kv_len=24,dim=64,scale=1,layout_grad=blhd", 0),
        ("heads=8,len=40,kv_len=4096,dim=8,causal=end", 6),  # Thousands of weights are lost, on keys with a mean.
        ("heads=8,len=32,kv_len=4096,dim=8,scale=0.02", 1),  # The weights are kept, and their dS is lost.
        ("heads=2,len=40,kv_len=4096,dim=4,scale=0.002,causal=end", 0),  # Equal, subnormal dS are rounded alike.
        ("len=33,kv_len=500,dim=24,v_dim=1,scale=0.00025,causal=end", 53),  # So are those of the other groups of keys.
    ],
)
def test_a_backward_pass_may_round_its_weights_before_it_takes_their_slopes(keys, seed):
    kernelproof.assert_correct(gradients_from_rounded_weights, f"attention:{keys},dtype=f16,backward=1", seed=seed)


@pytest.mark.parametrize(
    ("keys", "lost"),
    [
        ("heads=2,len=32,kv_len=1500,dim=64,subnormals=flush", slice(500, 501)),
        ("heads=2,len=40,kv_len=4096,dim=32,subnormals=flush", slice(2048, 2080)),
        ("len=8,kv_len=4096,dim=16,scale=0.002", slice(2048, 2052)),
        ("len=8,kv_len=2048,dim=8,scale=0.0005", slice(1024, 1028)),
    ],
)
def test_underflow_does_not_hide_keys_that_dq_has_lost(keys, lost):
    def kernel(q, k, v, grad, scale, lost=slice(0)):
        q, k, v, grad = (x.astype("f8") for x in (q, k, v, grad))
        weights = numpy_kernel.stable_weights(q @ k.swapaxes(-1, -2) * scale)
        weights /= weights.sum(-1, keepdims=True)
        slopes = scale * weights * (grad @ v.swapaxes(-1, -2) - (grad * (weights @ v)).sum(-1, keepdims=True))
        slopes[..., lost] = 0
        return (slopes @ k).astype("f2")

    line = f"attention:{keys},dtype=f16,backward=q"
    kernelproof.assert_correct(kernel, line, seed=5)
    assert "in the exact pass" in check(functools.partial(kernel, lost=lost), line, seed=5).reason


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "scales_first"),
    [
        ("len=2048,dim=128,scale=0.0078125,causal=1", False),
        ("heads=2,len=32,kv_len=2048,dim=32,v_dim=256,mask=bool,scale=64", True),
    ],
)
def test_the_large_gradient_does_not_blame_a_kernel_that_stores_its_steps_in_f16(keys, scales_first):
    def kernel(q, k, v, grad, scale, causal, mask=None):
        def stored(x):
            with np.errstate(over="ignore"):
                return x.astype("f2").astype("f4")

        q, k, v, grad = (x.astype("f4") for x in (q, k, v, grad))
        weights = numpy_kernel.stable_weights(numpy_kernel.masked(q @ k.swapaxes(-1, -2) * scale, mask, causal))
        weights /= weights.sum(-1, keepdims=True)
        dp = grad @ v.swapaxes(-1, -2)
        first, last = (scale, 1) if scales_first else (1, scale)
        slopes = stored(first * weights * (dp - (weights * dp).sum(-1, keepdims=True)))
        return [(stored(x) * last).astype("f2") for x in (slopes @ k, slopes.swapaxes(-1, -2) @ q)]

    kernelproof.assert_correct(kernel, f"attention:{keys},dtype=f16,backward=q+k,subnormals=flush")


def test_each_heads_part_of_dv_may_be_flushed_only_if_that_is_declared():
    """Parts that are just subnormal can have a sum that is not, and the result is then zero."""

    def kernel(q, k, v, grad, scale):
        logits = q.astype("f8") @ k.astype("f8").repeat(4, 1).swapaxes(-1, -2) * scale
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        parts = (weights / weights.sum(-1, keepdims=True)).swapaxes(-1, -2) @ grad.astype("f8")
        parts[abs(parts) < np.finfo("f2").smallest_normal] = 0
        return numpy_kernel.summed_over_groups(parts, 4).astype(q.dtype)

    line = "attention:heads=4,kv_heads=1,len=1,kv_len=256,dim=32,dtype=f16,backward=v"
    assert check(kernel, line).wrong
    kernelproof.assert_correct(kernel, f"{line},subnormals=flush")
