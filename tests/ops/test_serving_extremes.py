"""Serving attention on extreme rows, and on every code of an FP8 cache."""

import numpy as np
import pytest
from support import fails

import kernelproof
from kernelproof import check
from kernelproof.numerics.formats import FORMATS
from kernelproof.ops import parse_problem
from kernelproof.ops.attention import numpy_kernel as plain
from kernelproof.ops.attention import online_kernel
from kernelproof.ops.attention.online_kernel import DESIGNS, Design, OnlineSoftmax
from kernelproof.ops.attention.serving.mutants import filling_with_10000, tanh_from_exp
from kernelproof.ops.attention.serving.numpy_kernel import kernel
from kernelproof.ops.mutation import misreading

DECODE = "attention:batch=2,heads=8,kv_heads=2,len=1,kv_len=100,dim=32"
PREFILL = "attention:heads=2,len=24,dim=16,dtype=bf16,causal=1"
FP8_TYPES = [name for name, fmt in FORMATS.items() if fmt.kind == "f8"]


def replacing(magnitude, value):
    def change(cache):
        values = cache.astype(np.float32)
        return np.where(abs(values) == magnitude, np.sign(values) * value, values)

    return change


@pytest.mark.parametrize("operand", "kv")
@pytest.mark.parametrize(("dtype", "kv_dtype"), list(zip(["bf16", "f16", "f16", "bf16"], FP8_TYPES, strict=True)))
def test_a_cache_that_is_misread_at_either_end_of_its_range_fails(operand, dtype, kv_dtype):
    problem, fmt = parse_problem(f"{DECODE},dtype={dtype},kv_dtype={kv_dtype}"), FORMATS[kv_dtype]
    for change in (replacing(fmt.largest, fmt.largest / 2), replacing(fmt.smallest, 0)):
        verdict = check(misreading(kernel, **{operand: change})(problem), problem)
        assert "some FP8 codes are misread" in verdict.cause


@pytest.mark.parametrize("kv_dtype", FP8_TYPES)
def test_v_holds_every_finite_code(kv_dtype):
    problem, seen = parse_problem(f"{DECODE},dtype=f16,kv_dtype={kv_dtype},v_dim=16"), set()

    def noting(v):
        seen.update(np.unique(v.view(np.uint8)).tolist())
        return v

    kernelproof.assert_correct(misreading(kernel, v=noting)(problem), problem)
    values = np.arange(256, dtype=np.uint8).view(FORMATS[kv_dtype].dtype).astype(np.float32)
    assert seen == set(np.flatnonzero(np.isfinite(values)))


@pytest.mark.parametrize("kv_dtype", FP8_TYPES)
def test_the_scales_may_be_applied_before_or_after_the_steps_in_f16(kv_dtype):
    problem = parse_problem(f"{DECODE},dtype=f16,kv_dtype={kv_dtype}")
    unscaled = kernel(problem, DESIGNS["lazy rescaling"])

    def first(q, k, v, k_scale, v_scale, **given):
        k, v = ((each.astype(np.float32) * scale).astype(q.dtype) for each, scale in ((k, k_scale), (v, v_scale)))
        return unscaled(q, k, v, **given)

    def last(q, k, v, k_scale, v_scale, scale, **given):
        out = unscaled(q, k.astype(q.dtype), v.astype(q.dtype), scale=scale * k_scale[0], **given)
        return (out * v_scale).astype(q.dtype)

    kernelproof.assert_correct(first, problem)
    kernelproof.assert_correct(last, problem)


def test_a_kernel_that_declares_it_may_flush_the_subnormal_codes():
    problem = parse_problem(f"{DECODE},dtype=f16,kv_dtype=f8e4m3,subnormals=flush")
    flushing = replacing(FORMATS["f8e4m3"].smallest, 0)
    kernelproof.assert_correct(misreading(kernel, k=flushing, v=flushing)(problem), problem)


@pytest.mark.parametrize("keys", ["dtype=bf16,softcap=5", "dtype=f16,softcap=50,page=16", "dtype=f64,softcap=30"])
@pytest.mark.parametrize("tanh", [tanh_from_exp, lambda x: np.sinh(x) / np.cosh(x)], ids=["exp", "sinh"])
def test_a_tanh_that_overflows_fails(keys, tanh):
    problem = parse_problem(f"{DECODE},{keys}")
    assert "the cap's tanh overflows" in check(kernel(problem, tanh=tanh), problem).cause


@pytest.mark.parametrize("keys", ["window=4096", "batch=3,varlen=1", "kv_dtype=f8e5m2", "lse=1,logits=bf16"])
def test_a_finite_mask_fails_with_any_key_of_serving(keys):
    problem = parse_problem(f"{PREFILL},{keys}")
    assert "a finite number stands in for -Inf" in check(kernel(problem, hide=filling_with_10000), problem).cause


@pytest.mark.parametrize("keys", ["window=4096", "sinks=1", "kv_len=90,page=16"])
def test_a_finite_mask_that_is_added_fails(keys):
    problem = parse_problem(f"{PREFILL},{keys}")
    assert fails(kernel(problem, hide=lambda logits, is_seen: logits - np.float32(1e4) * ~is_seen), problem)


def test_rounded_logits_do_not_excuse_a_finite_mask_in_plain_attention():
    def weigh(logits):
        return plain.stable_weights(np.where(logits == -np.inf, -1e4, logits))

    problem = parse_problem(f"{PREFILL},logits=bf16")
    assert fails(plain.kernel(problem, weigh=weigh), problem)


def test_rounded_logits_do_not_excuse_a_cap_that_is_missing_or_follows_the_mask():
    problem = parse_problem(f"{PREFILL},softcap=50,logits=bf16")
    assert fails(kernel(problem, tanh=lambda x: x), problem)
    assert fails(kernel(problem, hide=lambda logits, is_seen: np.where(is_seen, logits, -50)), problem)


def test_a_clamp_in_place_of_the_tanh_is_named():
    problem = parse_problem(f"{PREFILL},softcap=30")
    assert check(kernel(problem, tanh=lambda x: x.clip(-1, 1)), problem).cause.startswith("the logits are clamped")


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("tile", [1, 9, 70])
def test_a_maximum_that_skips_any_tile_fails(reverse, tile):
    def skipping(old, block, number):
        return old if number == tile else np.maximum(old, block)

    problem = parse_problem("attention:heads=8,kv_heads=1,len=1,kv_len=1200,dim=16,dtype=f16,kv_dtype=f8e5m2")
    assert fails(kernel(problem, Design(block=16, reverse=reverse, new_maximum=skipping)), problem)


def test_a_denominator_in_16_bits_fails():
    problem = parse_problem("attention:batch=2,heads=8,kv_heads=1,len=1,kv_len=1000,dim=32,dtype=bf16,page=16")
    design = Design(totalling=lambda total: total.astype("bfloat16").astype(np.float32))
    assert fails(kernel(problem, design), problem)


@pytest.mark.parametrize("keys", ["", ",lse=1"])
def test_a_kernel_that_declares_it_may_flush_faint_weights(monkeypatch, keys):
    narrowed = OnlineSoftmax.narrowed
    monkeypatch.setattr(OnlineSoftmax, "narrowed", lambda self, p: np.where(p < 2**-14, 0, narrowed(self, p)))
    problem = parse_problem(f"attention:heads=8,len=4,kv_len=1100,dim=64,dtype=f16,subnormals=flush{keys}")
    kernelproof.assert_correct((kernel if keys else online_kernel.kernel)(problem, Design()), problem)


def test_a_ramp_far_below_a_sink_raises_no_false_alarm_in_f64():
    problem = parse_problem("attention:heads=8,len=20,kv_len=1100,dim=32,dtype=f64,causal=end,window=200,sinks=1")

    def hiding_after_two_roundings(logits, is_seen):
        return np.where(is_seen, logits * (1 + 2.0**-52 * (-1) ** np.arange(logits.shape[-1])), -np.inf)

    kernelproof.assert_correct(kernel(problem, hide=hiding_after_two_roundings), problem)


@pytest.mark.parametrize(
    ("keys", "note"),
    [
        ("dim=16,dtype=f16,lse=1,logits=f16", "logits of -65,536 (such logits overflow with logits=f16)"),
        ("dim=16,dtype=f16,softcap=50,scale=0.0001", "logits far beyond the cap (with this scale, no query of f16"),
        ("dim=16,dtype=bf16,softcap=50", "a new maximum in every 16 keys, and many faint weights after a large one"),
        ("dim=4,window=9", "a hidden key 24,576 above the rest (that data needs a dim of 8 or more)"),
        ("dim=16,lse=1", "some kinds of extreme row"),
        ("dim=16,dtype=f16,kv_dtype=f8e5m2,partials=f16", "the ends of f8e5m2's range"),
        ("dim=8,kv_dtype=f8e4m3", "some codes in the middle of f8e4m3's range"),
    ],
)
def test_the_rows_and_codes_that_a_problem_cannot_have_are_named(keys, note):
    problem = parse_problem(f"attention:len=8,kv_len=40,{keys}")
    assert note in check(kernel(problem), problem).note
