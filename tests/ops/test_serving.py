"""Attention with windows, caps, sinks, packed sequences, pages and an FP8 cache."""

import functools
import re

import numpy as np
import pytest
from support import fails, on_any_arrays

import kernelproof
from kernelproof import InputError, check
from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.ops.attention.online_kernel import DESIGNS, Design
from kernelproof.ops.attention.problem import SERVING_KEYS
from kernelproof.ops.attention.serving import SERVING
from kernelproof.ops.attention.serving import calls as serving_calls
from kernelproof.ops.attention.serving.mutants import with_next_key
from kernelproof.ops.attention.serving.numpy_kernel import kernel
from kernelproof.ops.mutation import cut, misreading
from kernelproof.plan import simpler
from kernelproof.plan.suites import own_ids
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

EDGES = [each for each in map(parse_problem, own_ids(SERVING, "edges")) if each.fields().keys() <= SERVING.usual_keys]
DECODE = "attention:batch=9,heads=4,kv_heads=2,len=1,kv_len=200,dim=16,dtype=bf16"


def calls_of(line):
    """Copies of the arguments of each call of a check."""
    calls, right = [], kernel(parse_problem(line))

    def spy(q, k, v, **given):
        calls.append({name: np.array(value) for name, value in {"q": q, "k": k, "v": v, **given}.items()})
        return right(q, k, v, **given)

    kernelproof.assert_correct(spy, line)
    return calls


@pytest.mark.slow
def test_the_usual_designs_pass_the_edge_cases():
    designs = list(DESIGNS.values())
    for number, problem in enumerate(EDGES[::2]):
        kernelproof.assert_correct(kernel(problem, designs[number % len(designs)]), problem)


@pytest.mark.parametrize(
    ("argument", "change"),
    [
        ("window", lambda window: window + 1),
        ("window", lambda window: window - 1),
        ("sinks", lambda sinks: sinks - np.inf),
        ("seqused_k", lambda used: used + 1),
        ("seqused_k", lambda used: used - (used == used.max())),
        ("cu_seqlens_k", with_next_key),
        ("k_scale", lambda scale: scale * np.float32(1.05)),
        ("softcap", lambda cap: 0.0),
    ],
)
@pytest.mark.slow
def test_every_edge_case_with_an_argument_catches_its_misreading(argument, change):
    having = [problem for problem in EDGES if argument in {*problem.operands, *problem.scalars}]
    assert len(having) > 4
    for problem in having:
        assert fails(misreading(kernel, **{argument: change})(problem), problem), problem


@pytest.mark.parametrize("lost", [0, 1234, 4096, 8191])
@pytest.mark.slow
def test_the_exact_pass_shows_one_lost_key_of_a_long_sequence(lost):
    problem = parse_problem("attention:heads=2,kv_heads=1,len=1,kv_len=8192,dim=8,v_dim=64,dtype=bf16,page=1")
    skipping = misreading(kernel, block_table=lambda table: np.delete(table, lost, 1))(problem)
    assert "in the exact pass" in check(skipping, problem).reason


@pytest.mark.parametrize(
    "keys", ["len=1,kv_len=1031,page=16", "len=150,causal=1,varlen=1", "len=300,causal=1,window=200"]
)
@pytest.mark.parametrize(
    "design",
    [
        Design(finishing=functools.partial(cut, bits=8)),
        Design(accumulating=lambda sums: sums.astype("bfloat16").astype(np.float32)),
    ],
    ids=["truncating", "narrow"],
)
@pytest.mark.slow
def test_cheaper_arithmetic_fails(keys, design):
    problem = parse_problem(f"attention:batch=4,heads=2,dim=32,dtype=bf16,{keys}")
    assert re.search(
        "it passes with (rounding=truncate|partials=bf16) declared", check(kernel(problem, design), problem).cause
    )


def test_a_sequence_that_reads_any_others_pages_fails():
    problem = parse_problem("attention:batch=40,len=1,kv_len=4,dim=8,page=4")

    def borrowing(table, other):
        return np.vstack([table[other], table[1:]])

    for other in range(1, 40, 3):
        assert fails(misreading(kernel, block_table=functools.partial(borrowing, other=other))(problem), problem)


def test_heads_with_the_same_keys_and_other_queries_are_told_apart_in_five_calls(monkeypatch):
    monkeypatch.setattr(serving_calls, "_BUDGET", 16)  # As if the sequences were long.
    calls = calls_of("attention:batch=32,heads=32,len=1,kv_len=8,dim=8,dtype=bf16,varlen=1")
    assert len(calls) == 5
    for operand in "qkv":
        heads = np.hstack([given[operand].swapaxes(0, 1).reshape(32, -1) for given in calls[1:4]])
        assert len({head.tobytes() for head in heads}) == 32
    assert len({head.tobytes() for head in calls[1]["q"][0]}) == 8


@pytest.mark.parametrize("dtype", ["bf16", "f32"])
def test_any_two_heads_have_other_sinks_in_a_call_where_sinks_have_weight(monkeypatch, dtype):
    monkeypatch.setattr(serving_calls, "_BUDGET", 16)
    calls = calls_of(f"attention:batch=32,heads=32,len=1,kv_len=8,dim=8,dtype={dtype},sinks=1")
    # The exact call is left out because its maps are random, and the calls with far sinks because they have peaks.
    sinks = np.array([given["sinks"] for given in calls[1:] if abs(given["sinks"]).max() < 100])
    distances = abs(sinks[:, :, None] - sinks[:, None]).max(0)
    assert (distances + np.eye(32) > 0.1).all()


def test_a_nan_in_a_heads_only_query_does_not_hide_which_keys_it_reads(monkeypatch):
    monkeypatch.setattr(serving_calls, "_BUDGET", 16)
    calls = calls_of("attention:heads=32,len=1,kv_len=8,dim=8,window=7")[1:]
    keys = np.hstack([given["k"].reshape(32, -1) for given in calls if not np.isnan(given["q"]).any()])
    assert len(np.unique(keys, axis=0)) == 32


def test_pages_are_shuffled_and_shared_and_what_is_unused_is_poison():
    calls, shared = calls_of(f"{DECODE},page=16"), []
    for given in calls:
        table, is_used = given["block_table"], np.zeros(given["k"].shape[:2], bool)
        for pages, length in zip(table, given["seqused_k"], strict=True):
            is_used[pages[np.arange(length) // 16], np.arange(length) % 16] = True
        assert not is_used.all(1).all()
        assert not is_used.any(1).all()
        for cache in (given["k"], given["v"]):
            assert not (abs(cache[~is_used].astype(np.float64)) < 1e12).any()
        shared.append(is_used.sum() < given["seqused_k"].sum())
    assert set(shared) == {False, True}
    assert any(np.isnan(given["v"].astype(np.float64)).any() for given in calls)
    assert len({given["block_table"].tobytes() for given in calls}) == len(calls)


def test_a_kernel_that_multiplies_unused_slots_by_zero_fails():
    def attention(q, k, v, block_table, seqused_k, scale):
        keys, values = (cache[block_table].reshape(len(q), -1, *cache.shape[2:]).swapaxes(1, 2) for cache in (k, v))
        logits = np.where(
            np.arange(keys.shape[2]) < seqused_k[:, None, None, None], scale * q @ keys.swapaxes(2, 3), -np.inf
        )
        weights = np.exp(logits - logits.max(-1, keepdims=True))
        return weights @ values / weights.sum(-1, keepdims=True)

    assert "in the special pass" in check(attention, "attention:batch=3,heads=2,len=1,kv_len=50,dim=8,page=16").reason


@pytest.mark.parametrize("keys", ["batch=7,len=128,causal=end,page=16", "batch=16,len=200"])
def test_a_mixed_batch_has_a_sequence_that_decodes_and_one_that_extends(keys):
    lengths = parse_problem(f"attention:kv_len=512,dim=8,varlen=1,{keys}").lengths
    assert any(queries == 1 and keys > 256 for queries, keys in lengths)
    assert any(1 < queries < keys for queries, keys in lengths[1:])


def test_packed_sequences_are_unequal_and_empty_and_change_places():
    calls = calls_of("attention:batch=7,len=9,kv_len=200,dim=8,causal=end,varlen=1")
    queries, keys = (np.diff(calls[0][name]) for name in ("cu_seqlens_q", "cu_seqlens_k"))
    assert {(0, 0), (1, 1), (9, 200)} <= set(zip(queries, keys, strict=True))
    assert ((queries == 0) & (keys > 0)).any()
    assert len({given["cu_seqlens_k"].tobytes() for given in calls}) > 1


@pytest.mark.parametrize(
    "change", [lambda lse: lse / np.float32(np.log(2)), lambda lse: lse.astype("bfloat16").astype(np.float32)]
)
def test_a_log_sum_exp_in_another_base_or_in_16_bits_fails(change):
    right = kernel(problem := parse_problem(f"{DECODE},lse=1"))

    def attention(q, k, v, **given):
        out, lse = right(q, k, v, **given)
        return out, change(lse)

    assert "values of lse are wrong" in check(attention, problem).reason


def test_a_peaks_equal_terms_raise_no_false_alarm():
    line = "attention:batch=4,heads=3,len=2,kv_len=128,dim=129,dtype=f64,causal=1,sinks=1,lse=1,kv_dtype=f8e4m3"
    kernelproof.assert_correct(kernel(parse_problem(line)), line, seed=446)


def test_a_mask_leaves_the_only_query_with_a_key_alone():
    problem = parse_problem("attention:heads=7,kv_heads=1,len=8,kv_len=1,dim=8,causal=end,mask=bool,masked_rows=1")
    kernelproof.assert_correct(problem.op.numpy_kernel(problem), problem)


def test_huge_pages_lie_past_2_to_the_31_and_32_elements():
    sizes = [parse_problem(line).operands["k"].size for line in own_ids(SERVING, "huge") if "page" in line]
    assert 1.1 * 2**31 < min(sizes) < 2**32 < max(sizes) / 1.1


def test_the_keys_at_their_defaults_leave_a_plain_attention():
    plain = parse_problem("attention:len=8,dim=8,backward=1")
    assert parse_problem(f"{plain},window=none,softcap=0,sinks=0,lse=0,varlen=0,page=0,kv_dtype=none") == plain
    assert (
        simpler.changed(parse_problem("attention:len=8,dim=8,window=0"), {"window": None}).op is REGISTRY["attention"]
    )


def test_a_selection_has_only_the_keys_that_it_asks_for():
    def features(**wanted):
        chosen = map(parse_problem, kernelproof.problems("edges", op="attention", **wanted))
        return {key for problem in chosen if problem.op is SERVING for key in problem.features}

    assert features(causal=1) == set()
    assert features(page=16) == {"page"}
    assert features(page=16, varlen=[0, 1]) == {"page", "varlen"}
    assert {key for problem in EDGES if len(problem.features) == 1 for key in problem.features} == set(SERVING_KEYS)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("window=3,backward=1", "only in the forward direction"),
        ("varlen=1,mask=bool", "takes no mask"),
        ("kv_dtype=f16", "expected a type of FP8"),
        ("softcap=-1", "give a number above 0"),
        ("window=1,causal=1,kv_len=3", "windows lie beyond the keys"),
        ("sinks=1,masked_rows=1", "here all do"),
        ("page=16,batch=0", "give batch, len and kv_len from 1"),
        ("page=16,kv_len=0", "give batch, len and kv_len from 1"),
        ("page=16,batch=2^30", "have 32 bits"),
        ("page=16,pad_lse=1", "give lse=1"),
    ],
)
def test_keys_that_make_no_sense_say_why(keys, message):
    with pytest.raises(InputError, match=message):
        parse_problem(f"attention:len=8,dim=8,{keys}")


@pytest.mark.torch
@pytest.mark.slow
def test_flex_attention_passes_with_every_key():
    (problem,) = (each for each in EDGES if len(each.features) == len(SERVING_KEYS))
    verdict = BoundBackend.choose("torch", "cpu", None).check(problem, Options())
    assert verdict.passed, verdict


@pytest.mark.torch
def test_flex_attention_is_not_given_a_cache_whose_copies_would_fill_a_gpu():
    problem = parse_problem("attention:batch=2401,heads=16,kv_heads=8,len=1,kv_len=4096,dim=128,dtype=bf16,page=16")
    with pytest.raises(kernelproof.Unsupported, match=r"a copy of over 2\^33 elements of K"):
        problem.op.torch_call(problem, True)


@pytest.mark.torch
def test_flash_attention_is_unsupported_on_a_cpu_and_its_call_fits_the_operator():
    import torch

    problem = parse_problem(f"{DECODE},varlen=1,window=9,lse=1")
    verdict = BoundBackend.choose("torch:flash", "cpu", None).check(problem, Options())
    assert (verdict.outcome, verdict.reason) == (
        "unsupported",
        "torch's flash attention takes these keys only on a GPU",
    )
    assert BoundBackend.choose("torch-compile", "cpu", None).check(problem, Options()).outcome == "unsupported"
    tensors = {
        spec.name: torch.empty(spec.shape, dtype=getattr(torch, spec.format.array_name), device="meta")
        for spec in problem.inputs
    }
    found = problem.op.torch_call(problem, True).forward(tensors)
    assert [each.shape for each in found.values()] == [spec.shape for spec in problem.outputs]


@pytest.mark.parametrize(
    "keys",
    [
        "batch=7,heads=2,len=1,kv_len=300,causal=end,window=30,page=16",
        "heads=2,len=1,kv_len=4096,causal=end,window=1024,page=16",
        "batch=3,len=9,kv_len=300,causal=1,varlen=1",
        "len=9,kv_len=300,causal=1,window=4",
        "len=2,kv_len=300,causal=end,window=0",
    ],
)
def test_some_query_sees_the_inf_whatever_the_window_and_the_mask(keys):
    problem = parse_problem(f"attention:{keys},dim=8,dtype=bf16")
    right = kernel(problem)

    def swallowing_inf(*operands, **given):
        out = right(*operands, **given)
        return np.where(np.isinf(out), 0, out)

    assert check(right, problem).passed
    assert "in the special pass" in check(functools.wraps(right)(swallowing_inf), problem).reason


@pytest.mark.slow
def test_the_lse_of_no_keys_may_be_either_infinity_but_not_nan(fused_check, fused_engine):
    problem = parse_problem("attention:batch=7,heads=2,len=1,kv_len=40,dim=8,masked_rows=1,lse=1,varlen=1,page=16")
    right = on_any_arrays(problem, fused_engine.device)

    def giving(value):
        def attention(*operands, **given):
            found = right(*operands, **given)
            return found["out"], found["lse"].masked_fill(found["lse"] == -np.inf, value)

        return attention

    assert fused_check(giving(np.inf), problem)
    assert fused_check(giving(-np.inf), problem)
    assert "a query that sees no key must give -Inf or Inf" in fused_check(giving(np.nan), problem).cause


@pytest.mark.parametrize(
    ("keys", "argument", "change", "cause"),
    [
        ("page=16", "seqused_k", lambda used: used - (used > 1), "the last key that a query should see is left out"),
        ("page=16,view_block_table=transposed", "seqused_k", lambda used: used // 16 * 16, "the last, partial page"),
        ("page=16,layout_k=bhld", "seqused_k", lambda used: -(-used // 16) * 16, "the unused slots of the last page"),
        ("page=16", "block_table", np.sort, "unused slots of the cache are read"),
        ("varlen=1,window=20", "window", lambda window: window - 1, "the window is one key too short"),
        ("window=20,layout=blhd", "window", lambda window: window + 1, "the window is one key too long"),
        ("varlen=1", "scale", lambda scale: 1.0, "the logits are not scaled"),
        ("kv_dtype=f8e4m3", "v_scale", np.ones_like, "V is not multiplied by v_scale"),
    ],
)
def test_a_usual_mistake_is_named(keys, argument, change, cause):
    problem = parse_problem(f"{DECODE},{keys}")
    assert check(misreading(kernel, **{argument: change})(problem), problem).cause.startswith(cause)


def test_a_kernel_that_overwrites_its_lengths_gets_a_verdict():
    def attention(q, k, v, block_table, seqused_k):
        block_table[:], seqused_k[:] = 2**30, -5
        return q

    assert "the kernel changed its input seqused_k" in str(check(attention, f"{DECODE},page=16"))


def test_a_batch_with_too_few_lengths_says_so():
    problem = parse_problem("attention:len=1,kv_len=32,dim=8,page=16")
    assert "sequences shorter than the longest" in check(kernel(problem), problem).note
