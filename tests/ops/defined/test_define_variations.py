"""The values of an example that must be varied, since a kernel could ignore them, and those that must stay near it."""

import math

import pytest

import kernelproof
from kernelproof import assert_correct, check

torch = pytest.importorskip("torch")
define = kernelproof.define
GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(12, 40, generator=GENERATOR)
COLUMNS = torch.arange(40)


def masked_softmax(x, mask):
    return x.masked_fill(mask == 0, -math.inf).softmax(-1)


def up_to(x, lengths):
    return masked_softmax(x, torch.arange(x.shape[1]) < lengths[..., None])


def with_rows_from(x, table, offset):
    return x + table[offset + torch.arange(len(x))]


IGNORED = {  # The reference, its arguments after x, and a kernel that ignores the last of them.
    "a mask": (masked_softmax, [torch.ones(12, 40).bool()], lambda x, mask: x.softmax(-1)),
    "a mask of integers": (masked_softmax, [torch.ones(40).long().expand(12, 40)], lambda x, mask: x.softmax(-1)),
    "a mask of what is hidden": (
        lambda x, hidden: masked_softmax(x, ~hidden),
        [torch.zeros(12, 40).bool()],
        lambda x, hidden: x.softmax(-1),
    ),
    "lengths": (up_to, [torch.full([12], 40)], lambda x, lengths: x.softmax(-1)),
    "one length": (up_to, [torch.tensor(40)], lambda x, lengths: x.softmax(-1)),
    "indexes": (lambda x, at: x[at], [torch.arange(12)], lambda x, at: x.clone()),
    "positions": (lambda x, at: x.gather(1, at), [COLUMNS.repeat(12, 1)], lambda x, at: x.clone()),
    "positions after a prefix": (
        lambda x, at: x * at,
        [COLUMNS + torch.arange(12)[:, None]],
        lambda x, at: x * (at[:, :1] + COLUMNS),
    ),
    "all lengths but the first": (up_to, [torch.full([12], 2)], lambda x, lengths: up_to(x, lengths[:1])),
    "a negative constant": (torch.add, [-torch.ones(40)], lambda x, other: x - 1),
    "a block table": (lambda x, at: x[at].sum(1), [torch.arange(12).view(4, 3)], lambda x, at: x.view(4, 3, -1).sum(1)),
    "an offset": (with_rows_from, [X.repeat(20, 1), torch.tensor(0)], lambda x, table, offset: x + table[:12]),
    "scales": (
        lambda x, scale: x * scale.float(),
        [torch.ones(12, 1).to(torch.float8_e8m0fnu)],
        lambda x, scale: x.clone(),
    ),
}


@pytest.mark.parametrize("kind", IGNORED)
@pytest.mark.slow
def test_a_kernel_may_not_ignore_an_input_whose_example_is_regular(kind):
    reference, arguments, ignoring = IGNORED[kind]
    problem = define(reference, example=(X, *arguments))
    assert_correct(reference, problem)
    verdict = check(ignoring, problem)
    assert (verdict.wrong > 0, "accuracy pass" in verdict.reason) == (True, True)


def test_a_varied_mask_is_one_of_padding_and_the_examples_own_comes_too():
    seen = []

    def by_length(x, mask):
        seen.append(mask.sum(1))
        return up_to(x, mask.sum(1))

    assert_correct(by_length, define(masked_softmax, example=(X, torch.ones(12, 40).bool())))
    assert (bool(torch.stack(seen).all()), any((each == 40).all() for each in seen)) == (True, True)


@pytest.mark.parametrize(
    ("reference", "arguments"),
    [
        (with_rows_from, [X, torch.tensor(0)]),
        (lambda x, at: torch.stack([x[at[n] : at[n + 1]].sum(0) for n in range(3)]), [torch.arange(0, 13, 4)]),
        (lambda x, at: x[at[0] : at[1]].sum(0), [torch.tensor([0, 12])]),
        (lambda x, ends: x * torch.bucketize(torch.arange(12), ends, right=True)[:, None], [torch.tensor([4, 8, 12])]),
        (lambda x, w, sizes: x.cumsum(0)[sizes.cumsum(0) - 1, :4] * w, [X[:3, :4], torch.full([3], 4)]),
        (lambda x, at: x[at], [torch.arange(0, 12, 2)]),
        (lambda x, counts: x / counts, [torch.ones(40).long()]),
        (lambda x, at: x[at].sum(0), [torch.arange(12)]),
        (lambda x, at: x.repeat_interleave(at, 0), [torch.full([12], 2)]),
    ],
)
@pytest.mark.slow
def test_an_input_that_cannot_be_varied_safely_is_called_unchecked(reference, arguments):
    verdict = check(reference, define(reference, example=(X, *arguments)))
    assert (verdict.passed, "went UNCHECKED" in verdict.note) == (True, True), verdict


def test_irregular_values_are_kept_and_the_verdict_says_so():
    verdict = check(lambda x, mask: masked_softmax(x, X > -1), define(masked_softmax, example=(X, X > -1)))
    assert (verdict.passed, "only the example's values were tried in mask" in verdict.note) == (True, True)


def scan(a, x):
    states = [torch.zeros_like(x[:, 0])]
    for step in range(x.shape[1]):
        states.append(a[:, step] * states[-1] + x[:, step])
    return torch.stack(states[1:], 1)


def by_doubling(a, x):
    for shift in (1 << bits for bits in range((x.shape[1] - 1).bit_length())):
        x = torch.cat([x[:, :shift], a[:, shift:] * x[:, :-shift] + x[:, shift:]], 1)
        a = torch.cat([a[:, :shift], a[:, shift:] * a[:, :-shift]], 1)
    return x


@pytest.mark.parametrize(
    "gate", [lambda a: a, lambda a: (-a).exp(), lambda a: a[:, :1].expand_as(a)], ids=["plain", "exp", "constant"]
)
@pytest.mark.slow
def test_the_gate_of_a_scan_stays_in_the_examples_range(gate):
    problem = define(lambda a, x: scan(gate(a), x), example=(torch.rand(12, 40, generator=GENERATOR), X))
    verdict = check(lambda a, x: by_doubling(gate(a), x), problem)
    assert (verdict.passed, "only the example's range was tried in a," in verdict.note) == (True, True), verdict
    assert check(lambda a, x: by_doubling(gate(a), x.clamp(-50, 50)), problem).wrong


def test_a_scan_may_be_a_matrix_product_of_its_gates_logarithms():
    def as_product(a, x):
        logs = a.double().log().cumsum(1)
        return ((logs[:, :, None] - logs[:, None]).tril().exp().tril() @ x.double()[..., None])[..., 0].float()

    assert_correct(as_product, define(scan, example=(X.sigmoid(), X)), seed=1)


def softmax_by_blocks(x):
    peak, total = x[:, 0], torch.ones_like(x[:, 0])
    for column in x.unbind(1)[1:]:
        total = total * (peak - (peak := peak.maximum(column))).exp() + (column - peak).exp()
    return (x - peak[:, None]).exp() / total[:, None]


@pytest.mark.parametrize("reference", [lambda x: scan(x.sigmoid(), x), lambda x: x * x * x * x, softmax_by_blocks])
def test_other_factors_still_get_large_values(reference):
    assert not define(reference, example=(X[:, :8],)).specs[0].range


@pytest.mark.parametrize("gate", [lambda a: a, torch.exp], ids=["decay", "logarithm"])
@pytest.mark.parametrize("value", [0.0, -0.25])
def test_a_kernel_may_not_ignore_a_gate_whose_example_is_constant(gate, value):
    example = torch.full([6, 6], value), X[:6, :6]
    problem = define(lambda a, x: scan(gate(a), x), example=example)
    assert max(abs(gate(torch.tensor(problem.specs[0].limits({}))))) <= 1
    assert check(lambda a, x: scan(gate(example[0]), x), problem).wrong


@pytest.mark.parametrize(
    ("gate", "inputs"),
    [(lambda a: a, {"a": "0.5..1"}), (torch.exp, {"a": "-1..0"}), (torch.sigmoid, {})],
    ids=["range", "logarithm", "sigmoid"],
)
def test_any_scan_may_spread_nan_to_earlier_steps(gate, inputs):
    problem = define(lambda a, x: scan(gate(a), x), example=(X[:2, :6], X[:2, :6]), inputs=inputs)
    assert_correct(lambda a, x: scan(gate(a), x) + 0 * x.sum(1, keepdim=True), problem)


def test_a_scan_is_known_through_casts():
    def reference(a, x):
        states = [x[:, 0]]
        for step in range(x.shape[1]):
            states.append(torch.addcmul(x[:, step], a[:, step].sigmoid(), states[-1]))
        return torch.stack(states, 1)

    assert "NaN" in define(reference, inputs=dict.fromkeys("ax", "bf16[2,6]")).signature.disputed


def lstm_like(x):
    states = [x[:, 0]]
    for column in x.unbind(1):
        states.append(states[-1] * column.sigmoid() + (states[-1] + column).tanh())
    return torch.stack(states, 1)


@pytest.mark.parametrize("reference", [lstm_like, softmax_by_blocks])
def test_a_loop_that_is_no_scan_still_gets_nan(reference):
    assert not define(reference, example=(X[:, :8],)).signature.disputed


def test_inputs_that_one_loop_steps_through_share_their_length():
    assert define(scan, example=(X[:, :6].sigmoid(), X[:, :6])).sizes == {"rows": 12, "cols": 6}


def test_a_number_that_ends_a_range_of_lengths_holds_their_axis():
    for end, varied in (("40", ("rows",)), ("cols", ("rows", "cols"))):
        problem = define(up_to, example=(X, torch.full([12], 40)), inputs={"lengths": f"1..{end}"})
        assert problem.definition.varied_sizes == varied


def test_the_boundaries_of_a_search_stay_in_order():
    problem = define(lambda x, ends: torch.bucketize(x, ends), example=(X, torch.linspace(-2, 2, 9))).at(finite=True)
    assert_correct(lambda x, ends: (ends < x[..., None]).sum(-1), problem)


@pytest.mark.parametrize(
    "reference", [masked_softmax, lambda x, keep: masked_softmax(x, keep)], ids=["by its name", "by its use"]
)
@pytest.mark.slow
def test_floating_ones_may_be_a_mask(reference):
    problem = define(reference, example=(X, torch.ones(12, 40)))
    assert_correct(lambda x, mask: up_to(x, mask.sum(1)), problem)
    assert "accuracy pass" in check(lambda x, mask: x.softmax(-1), problem).reason


def test_other_floating_ones_are_a_weight():
    problem = define(lambda x, weight: x * weight, example=(X, torch.ones(40)))
    assert "accuracy pass" in check(lambda x, weight: x * (weight != 0), problem).reason


@pytest.mark.parametrize("length", [1, 40])
@pytest.mark.slow
def test_a_kernel_may_mask_with_minus_inf_where_the_reference_has_a_large_number(length):
    def reference(x, lengths):
        return x.masked_fill(torch.arange(x.shape[1]) >= lengths[:, None], -1e9).softmax(-1)

    problem = define(reference, example=(X, torch.full([12], length)))
    assert_correct(up_to, problem)
    assert_correct(reference, problem)
    assert not check(lambda x, lengths: up_to(x, lengths + 1), problem)


@pytest.mark.parametrize(
    "hidden", [lambda mask: 1.0 - mask.bfloat16(), lambda mask: torch.ones_like(mask) - mask, lambda mask: -mask + 1]
)
def test_a_mask_that_is_scaled_and_added_does_not_widen_the_bound(hidden):
    def reference(x, mask):
        return (x + hidden(mask) * -1e9).softmax(-1)

    problem = define(reference, example=(X, (torch.arange(12)[:, None] + 20 > COLUMNS).float()))
    assert_correct(reference, problem)
    assert "accuracy pass" in check(lambda x, mask: reference(1.001 * x, mask), problem).reason


@pytest.mark.slow
def test_a_range_of_slots_in_pages_leaves_the_other_inputs_their_special_values():
    def read(cache, slots):
        return cache[slots // 16, slots % 16]

    problem = define(read, example=(torch.randn(12, 16, 4), torch.arange(9)), inputs={"slots": "0..191"})
    assert "special pass (NaN)" in check(lambda cache, slots: read(cache, slots).nan_to_num(), problem).reason
