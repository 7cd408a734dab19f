"""Defined problems with structure: pools, unique and sorted integers, ties, bits, gradients and recurrences."""

import re

import numpy as np
import pytest

import kernelproof
from kernelproof import InputError, assert_correct, check
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops.defined.draws import pools

torch = pytest.importorskip("torch")
assert_matches = kernelproof.assert_matches
define = kernelproof.define
functional = torch.nn.functional


def calls_of(kernel, problem, checking=check):
    seen = []
    verdict = checking(lambda *each: seen.append([x.clone() for x in each]) or kernel(*each), problem)
    assert verdict.passed, verdict
    return seen


def lookup(table, ids):
    return table[ids]


@pytest.mark.parametrize("is_written", [False, True])
@pytest.mark.parametrize(("length", "codes"), [(10, 5), (1001, 6), (77, 3)])
def test_a_moved_index_finds_its_code_and_some_reach_each_end(length, codes, is_written, monkeypatch):
    monkeypatch.setattr(pools, "_PANEL", 64)
    axis, reached = pools.PoolAxis(length, codes, is_written), set()
    indexes = np.arange(200.0) % (codes - pools.UNUSED_CODES)
    for key in range(2**40, 2**40 + 4):
        moved = axis.moved(HOST, key, indexes).astype(int)
        assert (np.concatenate(axis.panels(HOST, key))[moved] == indexes).all()
        reached.update(moved)
    assert (max(reached), min(reached) == 0 or codes == 3) == (length - 1, True)


@pytest.mark.slow
def test_the_reference_sees_a_few_entries_of_a_table_and_the_kernel_all(fused_check):
    lengths = set()

    def reference(table, ids):
        lengths.add(len(table))
        return table[ids]

    inputs = {"table": "f32[vocab,8]", "ids": "i32[tokens] 0..vocab-1"}
    problem = define(reference, inputs=inputs, sizes={"vocab": 70_001, "tokens": 500}, free="tokens")
    lengths.clear()  # `define` has tried the whole length once.
    for checking in (check, fused_check):
        ids = torch.cat([ids for _, ids in calls_of(lookup, problem, checking)])
        assert (ids.max() > 69_000, ids.min() < 1000, len(ids.unique()) > 1000) == (True,) * 3
    assert max(lengths) < 300
    assert not check(lambda table, ids: table[ids % 2**16], problem)
    huge = [case.operands["table"].size for case in problem.edges(views=(), memory_bytes=2**36)]
    assert [size.bit_length() for size in huge if size > 2**31 * 1.1] == [32, 33]


def test_a_tables_gradient_is_zero_wherever_nothing_looks():
    inputs = {"table": "f32[vocab,4] finite", "ids": "i64[tokens] 0..vocab-1"}
    problem = define(lookup, inputs=inputs, sizes={"vocab": 5000, "tokens": 3001}, free="tokens", backward=True)
    assert problem.signature.pools == {"vocab": True}
    assert_correct(lambda table, ids: functional.embedding(ids, table), problem)
    verdict = check(lambda table, ids: functional.embedding(ids, table, padding_idx=-1), problem)
    assert "of dtable are wrong" in verdict.reason


@pytest.mark.parametrize(
    "reference", [lambda x, ids: x.softmax(0)[ids], lambda x, ids: x[ids] * ids, lambda x, ids: x[ids] + x[0]]
)
def test_an_axis_that_is_used_in_any_other_way_is_no_pool(reference):
    problem = define(reference, inputs={"x": "f32[n]", "ids": "i64[m] 0..n-1"}, sizes={"n": 900, "m": 9})
    assert not problem.signature.pools
    assert_correct(reference, problem)


def test_unique_integers_let_a_scatter_write_in_any_order():
    def reference(cache, new, slot):
        return cache.index_copy(0, slot, new)

    inputs = {"cache": "f32[slots]", "new": "f32[tokens]", "slot": "i64[tokens] 0..slots-1 unique"}
    for slots in (40, 41, 100_000):
        problem = define(reference, inputs=inputs, sizes={"slots": slots, "tokens": 40})
        seen = calls_of(lambda cache, new, slot: reference(cache, new.flip(0), slot.flip(0)), problem)
        assert ({len(slot.unique()) for *_, slot in seen}, seen[0][2].max()) == ({40}, slots - 1)


@pytest.mark.slow
def test_a_copy_from_one_unused_entry_of_a_pool_to_another_is_caught(fused_check):
    def reference(cache, new, slot):
        return cache.index_copy(0, slot, new)

    def kernel(cache, new, slot):
        cache = reference(cache, new, slot)
        cache[12_345] = cache[23_456]
        return cache

    inputs = {"cache": "f32[slots]", "new": "f32[tokens]", "slot": "i64[tokens] 0..slots-1 unique"}
    problem = define(reference, inputs=inputs, sizes={"slots": 30_000, "tokens": 4})
    assert fused_check(reference, problem)
    assert not any(check(kernel, problem, seed=seed) for seed in range(5))


def test_sorted_integers_repeat_and_stop_short_in_some_calls():
    def reference(x, starts):
        return torch.stack([x[a:b].sum() for a, b in zip(starts[:-1], starts[1:], strict=True)])  # noqa: RUF007

    inputs = {"x": "f32[tokens] finite", "starts": "i32[seqs+1] 0..tokens sorted"}
    seen = [
        starts for _, starts in calls_of(reference, define(reference, inputs=inputs, sizes={"tokens": 900, "seqs": 5}))
    ]
    assert all((each.diff() >= 0).all() for each in seen)
    for feature in (lambda s: s[0] == 0, lambda s: s[-1] == 900, lambda s: (s.diff() == 0).any()):
        assert {bool(feature(each)) for each in seen} == {False, True}


def test_a_function_makes_an_input_from_the_sizes_and_a_generator():
    def make_table(sizes, generator):
        return torch.randperm(sizes["pages"], generator=generator)[: sizes["seqs"] * 3].view(-1, 3)

    inputs = {"pool": "f32[pages,4]", "table": ("i32[seqs,3] 0..pages-1", make_table)}
    problem = define(lookup, inputs=inputs, sizes={"pages": 9000, "seqs": 7})
    tables = [table for _, table in calls_of(lookup, problem)]
    assert (tables[0].equal(tables[1]), tables[0].dtype, int(torch.stack(tables).max()) > 8900) == (
        False,
        torch.int32,
        True,
    )


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("i64[n] 0..3 unique", {}, "9 unique values do not fit into 0..3"),
        ("f32[n] 0..1 unique", {}, "unique is for integers"),
        ("i64[n] 0..9 or -1 sorted", {}, "sorted needs a range without"),
        ("i64[n] 0..99 sorted", {"free": "n"}, "n cannot be free"),
        ("f32[n] no nans", {}, "did you mean 'no nan'"),
        (lambda sizes, generator: torch.ones(9), {}, "needs the type and shape beside it"),
        (("f32[n]", lambda sizes, generator: torch.ones(4)), {}, "the function for x gave the shape (4,)"),
        (("f32[n]", lambda sizes: 0), {}, "the function for x raised TypeError"),
        (
            ("i32[n] 0..3", lambda sizes, generator: torch.arange(9)),
            {},
            "gave 4 for the sizes {'n': 9}, which is outside",
        ),
    ],
)
def test_a_wrong_structure_says_what_is_wrong(text, options, said):
    with pytest.raises(InputError, match=re.escape(said)):
        define(torch.clone, inputs={"x": text}, sizes={"n": 9}, **options)


@pytest.mark.parametrize(
    ("words", "left"),
    [("no nan", {"inf", "-inf"}), ("no +inf", {"nan", "-inf"}), ("no nan, no -inf", {"inf"}), ("no inf", {"nan"})],
)
def test_nan_or_one_inf_alone_may_be_left_out(words, left):
    problem = define(torch.neg, inputs={"x": f"f32[rows,9] {words}"}, sizes={"rows": 64}, free="rows")
    for case, due in ((problem, left), (problem.at(finite=True), set())):
        values = torch.cat([x for (x,) in calls_of(torch.neg, case)])
        assert set(map(str, values[~values.isfinite()].tolist())) == due


def test_block_scales_in_e8m0_come_from_a_view_of_bits_and_go_with_fnuz_values():
    def quantised(x, bias=7):
        exponent = (x.abs().amax(1, True).view(torch.int32) >> 23) - bias
        scale = exponent.clamp(1).to(torch.uint8).view(torch.float8_e8m0fnu)
        return (x / scale.float() / 2).to(torch.float8_e4m3fnuz), scale

    problem = define(lambda x: quantised(x), inputs={"x": "f32[rows,32] finite"}, sizes={"rows": 50}, free="rows")
    assert_correct(quantised, problem)
    assert "wrong values in out1" in str(check(lambda x: quantised(x, 6), problem))
    inputs = {"q": "f8e5m2fnuz[rows,8]", "scale": "e8m0[rows,1]"}
    widened = define(lambda q, scale: q.float() * scale.float(), inputs=inputs, sizes={"rows": 50}, free="rows")
    assert_correct(lambda q, scale: torch.ldexp(q.float(), scale.view(torch.uint8).int() - 127), widened)
    assert not check(lambda q, scale: q.float() * scale.float().roll(1), widened)


def top_p(x, order=lambda x: x.argsort(descending=True), p=0.8):
    places = order(x)
    shares = x.gather(1, places).float().softmax(1)
    return x.masked_fill(torch.empty_like(x, dtype=torch.bool).scatter(1, places, shares.cumsum(1) - shares > p), -9)


@pytest.mark.slow
def test_ties_stay_free_through_a_top_p_mask():
    def shuffled(x):
        order = torch.randperm(x.shape[1], generator=torch.Generator().manual_seed(0))
        return order[x[:, order].argsort(descending=True, stable=True)]

    problem = define(lambda x: top_p(x), inputs={"x": "bf16[rows,2000] 3..3.2"}, sizes={"rows": 8}, free="rows")
    assert_correct(lambda x: top_p(x, shuffled), problem)
    assert not check(lambda x: top_p(x, p=0.6), problem)


@pytest.mark.parametrize(("index", "said"), [(0, "repeat another of their row"), (-1, "allowed: 0 to 15")])
def test_free_indexes_are_distinct_and_in_range_on_a_row_of_nan(index, said):
    def reference(x):
        return x.softmax(1).topk(2).indices.int()

    def kernel(x):
        indexes = reference(x)
        indexes[:, 1] = torch.where(x.isnan().any(1), indexes[:, 0] if index == 0 else index, indexes[:, 1])
        return indexes

    problem = define(reference, inputs={"x": "f32[rows,16]"}, sizes={"rows": 64}, free="rows")
    assert_correct(reference, problem)
    assert said in str(check(kernel, problem))


def doubling(backward):
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda context, x: 2 * x)

    Double.backward = staticmethod(lambda context, grad: backward(grad))
    return Double.apply


DOUBLED = {"inputs": {"x": "f32[rows,cols] -1..1"}, "sizes": {"rows": 5, "cols": 7}, "backward": True}


def test_a_gradient_that_the_kernel_allocates_has_guards():
    def overrunning(grad, more):
        dx = torch.empty_like(grad).copy_(2 * grad)
        np.ctypeslib.as_array((np.ctypeslib.ctypes.c_float * (35 + more)).from_address(dx.data_ptr()))[35:] = 0
        return dx

    problem = define(lambda x: 2 * x, **DOUBLED)
    assert_correct(doubling(lambda grad: overrunning(grad, 0)), problem)
    verdict = check(doubling(lambda grad: overrunning(grad, 3)), problem)
    assert "3 elements past the end of a tensor of the shape (5, 7)" in verdict.reason


def test_an_incoming_gradient_gets_every_view_beside_contiguous_inputs():
    cases = define(lambda x: 2 * x, **DOUBLED).edges(views=(), grad_views=("transposed", "broadcast"), memory_bytes=0)
    strides = {case.grad_view: (case.operands["x"].strides, case.operands["grad"].strides) for case in cases[:4]}
    assert (strides["transposed"], strides["broadcast"]) == (((7, 1), (1, 5)), ((7, 1), (0, 0)))
    kernel = doubling(lambda grad: 2 * grad.as_strided(grad.shape, (7, 1)))
    assert [case.grad_view for case in cases[:4] if not check(kernel, case)] == ["transposed", "broadcast"]


@pytest.mark.slow
def test_a_long_scan_is_tried_at_a_short_length_and_checked_at_its_own():
    lengths = []

    def scan(decay, x):
        lengths.append(len(x))
        states = [torch.zeros_like(x[0])]
        for a, b in zip(decay, x, strict=True):
            states.append(a * states[-1] + b)
        return torch.stack(states[1:])

    problem = define(
        scan, inputs={"decay": "f32[t,d] 0.9..1", "x": "f32[t,d] -1..1"}, sizes={"t": 600, "d": 4}, free="d"
    )
    assert lengths.count(600) <= 2
    verdict = check(lambda decay, x: torch.cat([scan(decay[:512], x[:512]), scan(decay[512:], x[512:])]), problem)
    assert "512-599" in str(verdict)


def recurrent(q, k, v, g):
    state, out = torch.zeros(q.shape[1], v.shape[1]), []
    for step in range(len(q)):
        state = state * g[step].exp() + k[step, :, None].float() * v[step].float()
        out.append((q[step, :, None].float() * state).sum(0))
    return torch.stack(out).to(q.dtype)


def chunked(q, k, v, g, factor=1.0, carries=True):
    def dot(a, b):
        return a.to(q.dtype).float() @ b.to(q.dtype).float()

    state, out = torch.zeros(q.shape[1], v.shape[1]), []
    for qs, ks, vs, logs in zip(*(each.float().split(16) for each in (q, k, v, g)), strict=True):
        logs = logs.cumsum(0)[:, None]
        within = dot(qs, ks.T) * (logs - logs.T).tril().exp().tril()
        out.append(dot(within, vs) + dot(qs * logs.exp(), state))
        state = carries * state * logs[-1].exp() + dot((ks * (logs[-1] - logs).exp()).T, vs)
    return (factor * torch.cat(out)).to(q.dtype)


@pytest.mark.parametrize(("dtype", "factor"), [("bf16", 1.02), ("f32", 1.0002)])
@pytest.mark.slow
def test_a_chunked_kernel_passes_against_its_recurrence_and_a_small_error_does_not(dtype, factor):
    inputs = {"q": "bf16[t,16]", "k": "bf16[t,16]", "v": "bf16[t,n]", "g": "f32[t] -0.3..0"}
    problem = define(recurrent, inputs=inputs, sizes={"t": 40, "n": 32}, free="n").at(dtype=dtype)
    assert "left out: NaN and Inf (a correct kernel that computes a recurrence" in check(chunked, problem).note
    assert "too large" in check(lambda *each: chunked(*each, factor), problem).cause
    assert not check(lambda *each: chunked(*each, carries=False), problem)


def test_the_host_takes_a_gpus_tables_of_a_long_problem(fused_check, monkeypatch):
    monkeypatch.setattr("kernelproof.ops.defined.bound.recording._MOST_STEPS", 0)
    problem = define(lambda x: x * x.sigmoid(), inputs={"x": "bf16[rows,64] -3..3"}, sizes={"rows": 64}, free="rows")
    assert "too large" in fused_check(lambda x: 1.05 * x * x.sigmoid(), problem).cause


def test_a_kernel_may_skip_what_the_reference_masks_with_zeros():
    def reference(v):
        return (torch.ones(8, 8).tril() * v[:, 0]) @ v

    def by_row(v):
        return torch.stack([v[: at + 1, 0] @ v[: at + 1] for at in range(8)])

    problem = define(reference, inputs={"v": "f32[8,2] no inf"})
    for seed in range(4):
        assert_correct(by_row, problem, seed=seed)


def test_a_mean_of_millions_keeps_a_bound_below_one_percent():
    x = torch.rand(3_000_000)
    with pytest.raises(AssertionError, match="the only value is wrong"):
        assert_matches(1.01 * x.mean(), torch.mean, x)


@pytest.mark.slow
def test_a_logarithm_may_lean_to_one_side_in_a_long_sum_that_cancels():
    def reference(x, y):
        return (x.log() - y.log()).sum()

    def kernel(x, y, lean):
        return (x.double().log() * (1 + lean) - y.double().log()).sum().float()

    x = 111 + 2 * torch.rand(2, 400_000, generator=torch.Generator().manual_seed(0))
    assert_matches(kernel(*x, 2**-27), reference, *x)
    with pytest.raises(AssertionError, match="the only value is wrong"):
        assert_matches(kernel(*x, 2**-21), reference, *x)


@pytest.mark.parametrize("keys", [20, 600])
@pytest.mark.slow
def test_a_window_that_is_wider_than_the_small_problem_leaves_its_axes_not_free(keys):
    def windowed(q, k):
        return (q @ k.T).masked_fill(torch.arange(len(q))[:, None] - torch.arange(len(k)) >= 512, 0)

    problem = define(windowed, example=(torch.randn(600, 4), torch.randn(keys, 4)))
    assert_correct(windowed, problem)
    assert not check(lambda q, k: q @ k.T, problem).passed
    with pytest.raises(InputError, match="n is not a free axis"):
        define(windowed, inputs={"q": "f32[n,4]", "k": "f32[20,4]"}, sizes={"n": 600}, free="n")


@pytest.mark.parametrize("is_kept", [lambda ids: ids < 2500, lambda ids: ids != 4999])
def test_a_table_is_no_pool_if_large_indexes_are_treated_in_another_way(is_kept):
    def masked(table, ids):
        return table[ids] * is_kept(ids)[:, None]

    inputs = {"table": "f32[vocab,4]", "ids": "i64[n] 0..vocab-1"}
    problem = define(masked, inputs=inputs, sizes={"vocab": 5000, "n": 40}, free="n")
    assert_correct(masked, problem)
    assert not check(lambda table, ids: table[ids], problem).passed


def test_indexes_that_a_function_puts_in_order_reach_the_kernel_so():
    def in_order(sizes, generator):
        return torch.randint(sizes["experts"], (sizes["n"],), generator=generator).sort().values

    inputs = {"table": "f32[experts,4]", "ids": ("i64[n] 0..experts-1", in_order)}
    problem = define(lambda table, ids: table[ids], inputs=inputs, sizes={"experts": 1000, "n": 40})
    assert_correct(lambda table, ids: table[ids.sort().values], problem)


@pytest.mark.parametrize(
    "reference",
    [
        lambda x: x.argsort(descending=True)[:, :8],
        lambda x: x.argsort(descending=True)[:, :8].int().long(),
        lambda x: x[:, None].topk(8).indices.view(-1, 8),
    ],
)
def test_a_view_of_free_indexes_has_each_in_range_and_only_once(reference):
    def first_of_each_tie(x):
        return (x[:, None] == x.topk(8).values[..., None]).float().argmax(-1)

    def none_for_a_tie(x):
        values, indexes = x.topk(8)
        return indexes.masked_fill(values == values.roll(1, -1), -1)

    problem = define(reference, inputs={"x": "bf16[9,300] finite"})
    assert_correct(lambda x: 299 - x.flip(-1).argsort(descending=True, stable=True)[:, :8], problem)
    assert "repeat another of their row" in str(check(first_of_each_tie, problem))
    assert not check(none_for_a_tie, problem).passed


@pytest.mark.parametrize("shape", [(-1,), (-1, 3), (8, 9)])
def test_indexes_of_several_rows_in_one_line_may_repeat(shape):
    def reference(x):
        return x.topk(8).indices.view(shape)

    assert_correct(reference, define(reference, inputs={"x": "f32[9,10] finite"}))


def test_a_functions_fractions_are_not_cut_to_integers():
    ids = ("i64[5] 0..8", lambda sizes, generator: torch.full((5,), 0.5))
    with pytest.raises(InputError, match=r"ids gave 0\.5; let it give whole numbers"):
        define(lookup, inputs={"table": "f32[9,4]", "ids": ids})
