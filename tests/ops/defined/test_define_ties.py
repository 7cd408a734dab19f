"""What a kernel may pick where ties, or an unsorted top-k, leave it a choice."""

import pytest

import kernelproof
from kernelproof import assert_correct, check

torch = pytest.importorskip("torch")
assert_matches = kernelproof.assert_matches
define = kernelproof.define


def tied(reference, shape="rows,40", rows=300):
    """Each row has some fifteen different values."""
    return define(reference, inputs={"x": f"bf16[{shape}] 1..1.11"}, sizes={"rows": rows}, free="rows")


def last_first(x):
    return x.shape[1] - 1 - x.flip(1).argsort(dim=1, descending=True, stable=True)


def with_the_least_for_a_tie(x):
    order = last_first(x)
    is_tied = x.gather(1, order[:, 3:5]).diff()[:, 0] == 0
    order[:, 3] = torch.where(is_tied, order[:, -1], order[:, 3])
    return order[:, :4]


@pytest.mark.parametrize(
    ("reference", "arranged"),
    [
        (lambda x: x.topk(4).indices, lambda found: found),
        (lambda x: (-x).argsort()[:, 2:4].int(), lambda found: found[:, 2:].int()),
        (lambda x: x.T.float().softmax(0).topk(4, 0).indices, lambda found: found.T),
        (lambda x: x.topk(4).indices[:, None].mT, lambda found: found[..., None]),
        (lambda x: x.kthvalue(37).indices, lambda found: found[:, 3]),
    ],
)
@pytest.mark.slow
def test_a_tied_index_must_point_at_a_tied_value(reference, arranged):
    problem = tied(reference)
    assert_correct(lambda x: arranged(last_first(x)[:, :4]), problem)
    assert check(lambda x: arranged(with_the_least_for_a_tie(x)), problem).wrong


@pytest.mark.slow
def test_every_copy_of_a_row_is_judged(fused_check, monkeypatch):
    def kernel(x):
        found = last_first(x)[:, :4]
        found[2990:] = with_the_least_for_a_tie(x)[2990:]
        return found

    monkeypatch.setattr("kernelproof.ops.defined.checking.ties._MOST_AT_ONCE", 4000)
    problem = tied(lambda x: x.topk(4).indices, rows=3000)
    assert fused_check(lambda x: last_first(x)[:, :4], problem)
    assert fused_check(kernel, problem).wrong


def test_the_median_of_one_line_may_be_any_of_its_ties():
    problem = define(lambda x: x.median(0).indices, inputs={"x": "bf16[99] 1..1.05"})
    assert_correct(lambda x: 98 - x.flip(0).median(0).indices, problem)
    assert check(torch.argmax, problem).wrong


def test_values_that_tie_only_once_they_are_rounded_may_come_in_any_order():
    def reference(x):
        return (y := x.bfloat16()), y.topk(4).indices

    problem = define(reference, inputs={"x": "f32[9,40] 1..1.11"})
    assert_correct(lambda x: (x.bfloat16(), last_first(x.bfloat16())[:, :4]), problem)


def test_an_unsorted_top_k_may_have_any_order_but_no_other_picks():
    problem = define(lambda x: x.topk(4, sorted=False).indices, example=(torch.randn(300, 40).bfloat16(),))
    assert "out may come in any order" in str(check(lambda x: last_first(x)[:, :4].flip(1), problem))
    assert_correct(lambda x: x.topk(4, sorted=False).indices, problem)
    assert check(lambda x: last_first(x)[:, [0, 1, 2, 4]], problem).wrong


def test_ties_at_the_end_of_an_unsorted_top_k_do_not_stand_for_its_best():
    def without_the_best(x):
        order = last_first(x)
        is_tied = x.gather(1, order[:, 3:5]).diff() == 0
        return torch.where(is_tied, order[:, 1:5], order[:, :4])

    assert check(without_the_best, tied(lambda x: x.topk(4, sorted=False).indices)).wrong


def test_unsorted_values_go_with_their_indexes():
    both = define(lambda x: x.topk(4, largest=False, sorted=False), inputs={"x": "f32[9,40]"})
    assert_correct(lambda x: [each.flip(1) for each in x.topk(4, largest=False)], both)
    assert check(lambda x: ((top := x.topk(4, largest=False)).values.flip(1), top.indices), both).wrong
    values = define(lambda x: x.softmax(1).topk(4, sorted=False).values, inputs={"x": "f32[9,40]"})
    assert_correct(lambda x: x.double().softmax(1).topk(4).values.flip(1).float(), values)
    assert check(lambda x: 1.001 * x.softmax(1).topk(4).values, values).wrong


def test_a_result_that_the_caller_has_is_judged_in_the_same_way():
    def reference(x):
        return x.topk(3, sorted=False).indices

    x = torch.tensor([[5.0, 9, 1, 5, 5]])
    assert_matches(torch.tensor([[4, 1, 0]]), reference, x)
    for wrong in ([4, 1, 2], [4, 3, 0], [4, 1, 4]):
        with pytest.raises(AssertionError, match=r"wrong|repeat another"):
            assert_matches(torch.tensor([wrong]), reference, x)


def test_what_is_computed_in_an_unsorted_order_gets_a_way_out():
    def reference(x):
        return x.topk(4, sorted=False).values.softmax(1)

    verdict = check(reference, define(reference, inputs={"x": "f32[9,40] finite"}))
    assert (verdict.passed, "sort the result of topk by index" in verdict.note) == (False, True)


@pytest.mark.parametrize("pick", [torch.nanmedian, torch.mode])
def test_other_picks_by_rank_may_point_at_any_of_their_ties(pick):
    def reference(x):
        return pick(x, 1)

    problem = tied(reference, rows=8)
    assert_correct(lambda x: (reference(x).values, 39 - reference(x.flip(1)).indices), problem)
    assert check(lambda x: (x.amax(1), x.argmax(1)), problem).wrong


@pytest.mark.parametrize(("dtype", "largest"), [("i32", True), ("u8", False)])
def test_an_unsorted_top_k_of_integers_is_judged_by_its_ranks(dtype, largest):
    problem = define(lambda x: x.topk(4, largest=largest, sorted=False), inputs={"x": f"{dtype}[6,40] 1..99"})
    assert_correct(lambda x: [each.flip(1) for each in x.topk(4, largest=largest)], problem)
    assert check(lambda x: [each[:, 1:] for each in x.topk(5, largest=largest)], problem).wrong
    assert check(
        lambda x: (x.topk(4, largest=largest).values.flip(1), x.topk(4, largest=largest).indices), problem
    ).wrong


def test_tokens_in_the_order_of_their_experts_need_a_stable_sort():
    def verdict(stable):
        def permute(x, experts):
            return x[experts.argsort(stable=stable)]

        return check(permute, define(permute, inputs={"x": "f32[60,4]", "experts": "i64[60] 0..3"}))

    assert ("stable=True" in verdict(False).note, verdict(True).passed) == (True, True)


def router(logits, bias):
    scores = logits.float().sigmoid()
    experts = (scores + bias).topk(4, sorted=False).indices
    weights = scores.gather(1, experts)
    return weights / weights.sum(1, keepdim=True), experts.int()


def router_with_last_ties(logits, bias):
    scores = logits.float().sigmoid()
    experts = last_first(scores + bias)[:, :4]
    return scores.gather(1, experts) / scores.gather(1, experts).sum(1, keepdim=True), experts.int()


def with_unpaired_weights(logits, bias):
    weights, experts = router_with_last_ties(logits, bias)
    return weights.roll(1, 1), experts


@pytest.mark.slow
def test_a_routers_weights_go_with_its_unsorted_experts(fused_check):
    def into_outputs(logits, bias, out0, out1):
        out0[:], out1[:] = router_with_last_ties(logits, bias)

    problem = define(router, inputs={"logits": "bf16[rows,16]", "bias": "f32[16]"}, sizes={"rows": 300}, free="rows")
    assert "sorts out0 by out1" in fused_check(router_with_last_ties, problem).note
    assert fused_check(into_outputs, problem)
    assert fused_check(with_unpaired_weights, problem).wrong > 1000


def test_a_routers_result_that_the_caller_has_is_paired_too():
    logits = torch.tensor([[5.0, 3, 1, 2, 2, 2, 2], [0, 1, 2, 3, 4, 5, 6]])
    assert_matches(router_with_last_ties(logits, 0), router, logits, 0)
    with pytest.raises(AssertionError, match="4 of 8 values of out0 are wrong"):
        assert_matches(with_unpaired_weights(logits, 0), router, logits, 0)


@pytest.mark.slow
def test_special_rows_do_not_prove_an_output_whose_order_is_open():
    def reference(x):
        return x.sigmoid().topk(4, sorted=False).values + 1

    assert "inconclusive" in check(reference, define(reference, example=(torch.randn(9, 40),))).reason
