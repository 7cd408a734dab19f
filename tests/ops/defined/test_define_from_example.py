"""Problems from example inputs: functions, modules and KernelBench's files."""

import re

import ml_dtypes
import numpy as np
import pytest
from torch_references import Block, rms_norm

import kernelproof
from kernelproof import InputError, assert_correct, check
from kernelproof.ops import parse_problem

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def calls_of(kernel, problem):
    seen = []
    assert_correct(lambda *each: seen.append([x.clone() for x in each]) or kernel(*each), problem)
    return seen


def test_an_example_gives_types_sizes_and_free_axes_and_its_other_arguments_pass_through():
    example = torch.randn(300, 48).bfloat16(), torch.ones(48), 1e-6
    problem = kernelproof.define(rms_norm, example=example)
    assert (problem.sizes, problem.definition.free) == ({"rows": 300, "cols": 48}, ("rows",))
    assert check(lambda x, weight, eps, out: out.copy_(rms_norm(x, weight, eps)), problem).note is None
    assert "weight is missing as a factor" in check(lambda x, weight, eps: rms_norm(x, 1, eps), problem).cause
    assert "(small values)" in check(lambda x, weight, eps: rms_norm(x, weight, eps / 4), problem).reason
    assert_correct(rms_norm, problem.at(rows=7, cols=33, dtype="f16"))


@pytest.mark.parametrize(
    ("reference", "shapes", "dims", "free"),
    [
        (torch.matmul, [(40, 40), (40, 40)], [("rows", "cols"), ("cols", "x1_dim1")], ("rows", "x1_dim1")),
        (lambda x: x.cumsum(1), [(20, 30, 20)], [("dim0", "dim1", "dim2")], ("dim0", "dim2")),
        (lambda x: x.view(-1, 12).sum(1), [(1, 36)], [("1", "36")], ()),
        (lambda x: functional.group_norm(x, 16), [(9, 32, 32)], [("dim0", "dim1", "dim2")], ("dim0",)),
    ],
)
def test_equal_lengths_are_one_size_only_if_the_reference_needs_that(reference, shapes, dims, free):
    problem = kernelproof.define(reference, example=[torch.randn(shape) for shape in shapes])
    assert problem.definition.free == free
    assert [each.dims for each in problem.specs][-1][0] == dims[-1][0]
    assert len(problem.sizes) >= len({dim for each in dims for dim in each if not dim.isdigit()})
    assert_correct(reference, problem)


def test_lists_and_keywords_reach_the_kernel_as_they_came():
    def reference(parts, *, scale, how):
        return getattr(torch.cat(parts, 1), how)(1) * scale

    example = {"parts": [torch.randn(9, 4), torch.randn(9, 5)], "scale": torch.randn(9), "how": "sum"}
    problem = kernelproof.define(reference, example=example)
    assert problem.positional == ("parts_0", "parts_1", "scale")
    assert_correct(lambda parts, scale, how: (parts[0].sum(1) + parts[1].sum(1)) * scale, problem)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(0, 2, 3, 1),
        lambda x: x[:, :, 1],
        lambda x: x[..., 1:6],
        lambda x: x[..., ::3],
        lambda x: x[:1, :, :1].expand(5, -1, 4, -1),
    ],
)
def test_the_kernel_gets_the_examples_strides(view):
    x, seen = view(torch.randn(5, 6, 3, 8)), set()
    problem = kernelproof.define(torch.sin, example=(x,))
    assert_correct(lambda x: seen.add((x.shape, x.stride(), x.data_ptr() % 16)) or x.sin(), problem)
    assert seen == {(x.shape, x.stride(), x.data_ptr() % 16)}
    assert_correct(torch.sin, problem.at(dim0=2, dim2=7))
    assert "contiguous" in {case.view for case in problem.edges(memory_bytes=0)}


def test_values_get_both_signs_unless_the_reference_needs_otherwise():
    def reference(x, p, a, decay):
        return x.relu() + p.log() + a.acos() + decay.exp()

    example = [torch.rand(50) for _ in range(3)] + [-torch.rand(50)]
    x, p, a, decay = map(
        torch.cat, zip(*calls_of(reference, kernelproof.define(reference, example=example)), strict=True)
    )
    assert (bool((x < 0).any()), bool((p > 0).all()), bool((p > 1).any())) == (True,) * 3
    assert (bool((a.abs() <= 1).all()), bool((decay <= 0).all())) == (True, True)


def test_special_values_do_not_prove_an_output_whose_ordinary_bound_is_too_wide():
    def reference(x):
        return (x + 1000) - 1000

    problem = kernelproof.define(reference, example=(torch.randn(9, 40).bfloat16(),))
    assert "inconclusive" in check(reference, problem).reason


def test_special_values_prove_an_output_that_is_ordinarily_zero():
    def reference(x):
        return (x - 50).relu()

    problem = kernelproof.define(reference, example=(torch.randn(9, 40),))
    verdict = check(reference, problem)
    assert verdict.passed
    assert "for ordinary inputs, every finite value of out is zero" in str(verdict)
    assert "values are wrong" in check(lambda x: torch.zeros_like(x), problem).reason


def test_a_tensor_with_no_axes_gets_both_signs_too():
    assert_correct(torch.relu, kernelproof.define(torch.relu, example=(torch.tensor(-8.0),)))


def test_a_triangular_example_stays_so_and_labels_are_kept():
    example = torch.rand(20, 20).triu(), torch.randint(0, 2, (40,)) * 2.0 - 1
    problem = kernelproof.define(lambda a, y: a.sum(0)[:, None] * y, example=example)
    (a, y), (other, _), *_ = calls_of(lambda a, y: a.triu().sum(0)[:, None] * y, problem)
    assert (bool((a < 0).any()), a.equal(other), y.equal(example[1])) == (True, False, True)


def test_integers_are_the_examples_unless_a_domain_is_given():
    def lookup(table, ids):
        return table[ids]

    example = torch.randn(500, 8), torch.randint(0, 100, (300,))
    kept = kernelproof.define(lookup, example=example)
    assert all(ids.equal(example[1]) for _, ids in calls_of(lookup, kept))
    assert {case.sizes["rows"] for case in kept.edges(memory_bytes=0)} == {500}
    drawn = kernelproof.define(lookup, example=example, inputs={"ids": "0..499"})
    assert max(int(ids.max()) for _, ids in calls_of(lookup, drawn.at(rows=9000))) == 8999


def test_a_full_text_names_the_examples_axes():
    def write(cache, new, slot):
        cache[slot] = new

    inputs = {"cache": "f32[slots,8]", "slot": "i64[tokens] 0..slots-1 unique"}
    problem = kernelproof.define(write, example=(torch.randn(99, 8), torch.randn(9, 8), torch.arange(9)), inputs=inputs)
    assert problem.sizes == {"slots": 99, "tokens": 9} or problem.sizes.keys() >= {"slots", "tokens"}
    assert_correct(write, problem.at(tokens=40))
    assert not check(lambda cache, new, slot: write(cache, new[:-1], slot[:-1]), problem)


class Renamed(nn.Module):
    def __init__(self, ignores_bias=False):
        super().__init__()
        self.w, self.b, self.gain, self.shift = (nn.Parameter(torch.empty(each)) for each in ((24, 16), 24, 24, 24))
        self.ignores_bias = ignores_bias

    def forward(self, x):
        shift = None if self.ignores_bias else self.shift
        return functional.layer_norm((x @ self.w.T + self.b).tanh(), [24], self.gain, shift)


def test_a_modules_parameters_are_inputs_and_go_to_the_kernel_by_name_or_else_in_order():
    model = Block()
    before = {name: each.clone() for name, each in model.state_dict().items()}
    problem = kernelproof.define(model, example=(torch.rand(50, 16),), backward=True)
    for kernel in (Block(), Block, nn.Sequential(Block()), Renamed(), lambda x: model(x)):
        assert_correct(kernel, problem)
    assert_correct(lambda x, w, b, g, s: functional.layer_norm((x @ w.T + b).tanh(), [24], g, s), problem)
    assert "norm_bias is not added" in check(Renamed(ignores_bias=True), problem.at(backward=False)).cause
    assert "has the shape (25, 16), and the reference's (24, 16)" in check(Block(25), problem).reason
    assert "no parameter for the reference's linear.weight" in check(nn.Tanh(), problem).reason
    assert all(each.equal(before[name]) for name, each in model.state_dict().items())
    assert {case.sizes["cols"] for case in problem.edges(views=(), memory_bytes=0)} == {16}


def test_a_recurrent_module_with_nested_results_is_defined_even_in_inference_mode():
    with torch.inference_mode():
        problem = kernelproof.define(nn.LSTM(4, 3), example=(torch.randn(5, 2, 4),))
    assert_correct(nn.LSTM(4, 3), problem)


def test_attention_may_skip_the_nan_that_a_mask_hides_but_not_swallow_another():
    def reference(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def by_row(q, k, v):
        return torch.stack([(q[at] @ k[: at + 1].T / 2).softmax(0) @ v[: at + 1] for at in range(len(q))])

    problem = kernelproof.define(
        reference,
        inputs={"q": "f32[n,4] finite", "k": "f32[n,d] no inf", "v": "f32[n,m] no inf"},
        sizes={"n": 16, "d": 4, "m": 3},
        free="m",
    )
    assert_correct(by_row, problem)
    assert "(NaN)" in check(lambda q, k, v: by_row(q, k, v.nan_to_num()), problem).reason


def test_a_bag_of_embeddings_is_summed_in_fp64_too():
    problem = kernelproof.define(nn.EmbeddingBag(50, 4, mode="sum"), example=(torch.randint(50, (6, 3)),))
    assert_correct(nn.EmbeddingBag(50, 4, mode="sum"), problem)
    assert not check(nn.EmbeddingBag(50, 4, mode="mean"), problem)


def test_running_statistics_are_checked():
    problem = kernelproof.define(nn.BatchNorm1d(12), example=(torch.rand(30, 12),), backward=True)
    assert_correct(nn.BatchNorm1d(12), problem)
    assert "of running_mean are wrong" in check(nn.BatchNorm1d(12, momentum=0.2), problem).reason


@pytest.mark.parametrize(
    ("reference", "options", "said"),
    [
        (nn.Dropout(0.1), {}, "turn dropout off"),
        (lambda x: x + np.random.default_rng().normal(), {}, "two results for the same inputs"),
        (nn.Linear(5, 5), {}, "given the example, raised RuntimeError"),
        (nn.Tanh, {}, "give an instance"),
        (torch.Tensor.to_sparse, {}, "it returns a sparse tensor"),
        (nn.LazyLinear(3), {}, "call the module once first"),
        (lambda x, at: x.narrow(0, at, 0), {"example": (torch.rand(9), torch.tensor(3))}, "out is empty"),
        (torch.sin, {"example": (1.0,)}, "no tensor"),
        (torch.sin, {"example": torch.ones(3, dtype=torch.complex64)}, "is of complex64"),
        (torch.sin, {"example": torch.ones(3, device="meta")}, "not a dense tensor that holds data"),
        (lambda x: x, {"inputs": {"y": "finite"}}, "unknown input 'y'"),
        (lambda x: x, {"inputs": {"x": "bf16[a,b]"}}, "the example is f32[9,4]"),
        (lambda x: x, {"inputs": {"x": "f32[a,a]"}}, "its shape comes to (9, 9)"),
        (torch.sin, {"example": None}, "example=(x, 1e-6)"),
    ],
)
def test_a_bad_example_says_what_is_wrong(reference, options, said):
    with pytest.raises(InputError, match=re.escape(said)):
        kernelproof.define(reference, **{"example": (torch.rand(9, 4),), **options})


def test_a_definition_costs_nothing_at_any_size_and_a_check_says_what_does_not_fit():
    problem = kernelproof.define(lambda x: x.flatten().softmax(0), inputs={"x": "f32[n,n]"}, sizes={"n": 2**20})
    assert (problem.output.shape, check(torch.sin, problem).outcome) == ((2**40,), "oom")


@pytest.fixture
def all_heavy(monkeypatch):
    monkeypatch.setattr("kernelproof.ops.defined.bound.recording._MOST_WORK", 0)
    monkeypatch.setattr("kernelproof.ops.defined.bound.rounding._MOST_POOLED", 1000)


@pytest.mark.slow
def test_a_heavy_problem_is_solved_with_few_runs_and_with_all_before_it_fails(all_heavy, fused_check, monkeypatch):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU())
    problem = kernelproof.define(model, example=(torch.rand(6, 3, 12, 12),))
    monkeypatch.setattr("kernelproof.devices.torch_arrays.TorchArrays.working_bytes", 0, raising=False)
    for checking in (check, fused_check):
        assert checking(model, problem)
        assert "0.10% too large" in checking(lambda x: 1.001 * model(x), problem).cause
    monkeypatch.setattr("kernelproof.ops.defined.bound.recording._with_neighbours", lambda xp, farthest: farthest)
    monkeypatch.setattr("kernelproof.ops.defined.bound.recording._FEW_RUNS", 1)
    assert check(lambda x: model(x.flip(0)).flip(0) * (1 + 2e-7), problem, seed=1)


MODEL = """
import torch
class {name}(torch.nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.conv = torch.nn.Conv1d(channels, 4, 3)
    def forward(self, x):
        return {result}
def get_inputs():
    return [torch.rand(5, 3, 20)]
def get_init_inputs():
    return [3]
"""


@pytest.mark.slow
def test_a_kernelbench_file_is_an_input_and_model_new_a_backend(cli, tmp_path):
    (tmp_path / "1_Conv.py").write_text(MODEL.format(name="Model", result="self.conv(x).relu()"))
    (tmp_path / "new.py").write_text(MODEL.format(name="ModelNew", result="self.conv(x.abs()).relu()"))
    done = cli("run", "1_Conv.py", "--backend", "new.py:ModelNew", "--device", "cpu", "--triage", "0")
    assert (done.returncode, "allows the default stream and TF32 in convolutions" in done.stdout) == (1, True)
    assert "kernelproof run 1_Conv.py:Model:" in done.stdout
    (name,) = kernelproof.problems(tmp_path)
    problem = parse_problem(name)
    for result, is_lazy in (("torch.relu(self.conv(x))", True), ("self.conv(x).clamp(min=0)", False)):
        exec(MODEL.format(name="ModelNew", result=result), names := {})
        verdict = check(names["ModelNew"], problem)
        assert (verdict.passed, "only calls the reference's own torch operators" in verdict.note) == (True, is_lazy)


@pytest.mark.parametrize(("count", "varied"), [(40, {"rows"}), (320, set()), (7, {"rows", "cols"})])
def test_edges_keep_a_size_that_an_integer_argument_states(count, varied):
    problem = kernelproof.define(lambda x, count: x / count, example=(torch.randn(8, 40), count))
    cases = problem.edges(views=())
    assert {name for name, size in problem.sizes.items() if any(case.sizes[name] != size for case in cases)} == varied


def test_a_reference_may_fill_an_out_argument():
    x = torch.randn(8, 40)
    problem = kernelproof.define(lambda x, out: torch.mul(x, 2, out=out), example=(x, torch.empty_like(x)))
    assert_correct(lambda x, out: out.copy_(x + x), problem)
    assert not check(lambda x, out: out.copy_(x), problem).passed


def test_an_example_may_be_given_no_free_axes():
    assert kernelproof.define(torch.sin, example=(torch.randn(8, 40),), free=()).definition.free == ()


def test_model_new_is_made_with_the_random_numbers_of_model(tmp_path):
    (file := tmp_path / "scaled.py").write_text(
        "import torch\n"
        "class Model(torch.nn.Module):\n"
        "    def __init__(self, count): super().__init__(); self.scale = torch.randn(count)\n"
        "    def forward(self, x): return x * self.scale\n"
        "def get_inputs(): return [torch.rand(4, 8)]\n"
        "def get_init_inputs(): return [8]\n"
    )
    problem = parse_problem(f"{file}:Model")
    assert_correct(type(problem.definition.example.binding.module), problem)


class Transposing(nn.Linear):
    def __init__(self, is_lazy):
        super().__init__(6, 5)
        self.wt = None if is_lazy else self.weight.detach().T

    def forward(self, x):
        self.wt = self.weight.T.contiguous() if self.wt is None else self.wt
        return x @ self.wt + self.bias


@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_module_that_keeps_a_copy_of_its_weight_is_told_so(is_lazy):
    problem = kernelproof.define(nn.Linear(6, 5), example=(torch.randn(9, 6),))
    verdict = check(Transposing(is_lazy), problem)
    assert (verdict.passed, "new weights, but leaves its wt as it is" in verdict.note) == (False, True)
    assert "stale" not in check(nn.Linear(6, 5), problem).note


def test_a_norm_is_tried_on_a_small_piece_of_its_weight():
    model, sizes = nn.LayerNorm((200, 300)), []
    model.register_forward_pre_hook(lambda module, given: sizes.append(0 if given[0].is_meta else given[0][0].numel()))
    problem = kernelproof.define(model, example=(torch.randn(2, 200, 300),))
    assert (max(sizes) < 3000, model.normalized_shape, problem.definition.free) == (True, (200, 300), ("dim0",))


def test_an_example_may_hold_numpys_arrays():
    x = np.random.default_rng(0).random((9, 4))[::-1].astype(ml_dtypes.bfloat16)
    problem = kernelproof.define(torch.add, example=(x, np.broadcast_to(np.float32(2), (4,))))
    assert [str(each.format) for each in problem.specs] == ["bf16", "f32"]
    assert_correct(torch.add, problem)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32])
@pytest.mark.slow
def test_wide_unsigned_integers_keep_their_top_bit(dtype, fused_check):
    def reversed_bits(x, mask=-1):
        return (torch.iinfo(dtype).max - x.long() & mask).to(dtype)

    example = torch.randint(torch.iinfo(dtype).max, (9, 8)).to(dtype)
    for inputs, checking in (({}, check), ({"x": f"0..{torch.iinfo(dtype).max}"}, fused_check)):
        problem = kernelproof.define(reversed_bits, example=(example,), inputs=inputs)
        assert checking(reversed_bits, problem)
        assert checking(lambda x: reversed_bits(x, torch.iinfo(dtype).max // 2), problem).wrong


@pytest.mark.parametrize("backward", [False, True])
def test_a_reference_may_use_a_16_bit_operator_that_only_a_gpu_has(backward):
    pool = torch.nn.AvgPool3d(2)
    problem = kernelproof.define(pool, example=(torch.ones(2, 2, 2, 4, 4).bfloat16(),), backward=backward)
    assert_correct(lambda x: pool(x.float()).bfloat16(), problem)
    assert check(lambda x: (1.02 * pool(x.float())).bfloat16(), problem).wrong


def test_an_example_with_integers_beyond_fp64_is_named():
    for attempt in (
        lambda x: kernelproof.define(torch.neg, example=(x,)),
        lambda x: kernelproof.assert_matches(-x, torch.neg, x),
    ):
        with pytest.raises(InputError, match="the example's x0 has integers beyond 2\\^53"):
            attempt(torch.tensor([1, 2**60]))
