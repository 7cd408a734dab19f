"""The search that `fuzz` runs: what it draws, what it covers, and what it learns. No kernel is called here."""

import collections
import dataclasses
import itertools
import random

import pytest

from kernelproof import InputError
from kernelproof.ops import REGISTRY, all_operations, parse_problem
from kernelproof.ops.attention.serving import SERVING
from kernelproof.ops.attention.serving.problem import FIXED_KEYS, INDEX_OPERANDS, SCALE_OPERANDS
from kernelproof.ops.domains import NEVER, Count, Drawing, Effort, Hints, ImageSize, Parts
from kernelproof.ops.key_values import choice, parse_count, parse_switch
from kernelproof.ops.norm.problem import RmsNorm
from kernelproof.ops.schema import Schema, key
from kernelproof.plan.search.budget import Machine
from kernelproof.plan.search.explorer import Ending, Observation
from kernelproof.plan.search.search import Search
from kernelproof.plan.search.space import Space, spaces_of
from kernelproof.verify.operands import bytes_needed

GPU, LAPTOP = Machine(is_gpu=True, memory_bytes=80 << 30), Machine(is_gpu=False, memory_bytes=2 << 30)
PASSED = Observation(Ending.PASSED)


def drawn(names, count, answer=lambda problem: PASSED, *, machine=GPU, seed=0):
    search, problems = Search(spaces_of(names), machine, seed), []
    while len(problems) < count and (problem := search.next_problem()):
        search.observe(len(problems), answer(problem))
        problems.append(problem)
    return problems


@pytest.mark.parametrize("domain", [Count(6), Count(600), Count(4000), ImageSize(), Parts(Count(200))], ids=str)
def test_a_value_is_of_the_kind_that_it_was_drawn_for(domain):
    drawing = Drawing(random.Random(0))
    for kind in domain.kinds:
        hits = sum(kind in domain.kinds_of(domain.draw(drawing, kind)) for _ in range(40))
        assert hits >= 20, kind


@pytest.mark.parametrize("op", all_operations(), ids=lambda op: op.problem_class.__name__)
@pytest.mark.slow
def test_every_key_that_selects_a_kernel_is_drawn(op):
    (space,) = (space for space in spaces_of([op.name]) if space.op is op)
    search, seen = Search([space], GPU, 0), set()
    for number in range(2000):
        seen |= search.next_problem().fields().keys()
        search.observe(number, PASSED)
    never = {"rounding", "stream", "algo", "groups", "group_axis", *op.specialised_by}
    if op is SERVING:
        never |= set(FIXED_KEYS)
    assert op.schema.keys.keys() - seen - never <= op.schema.operand_keys
    operands = {key.operand for key in op.schema.keys.values()} - {"", *INDEX_OPERANDS, *SCALE_OPERANDS}
    assert {op.schema.keys[name].operand for name in seen} >= operands


def test_no_operands_own_key_overrides_a_fixed_key_of_all_operands():
    problems = drawn(["quantize:pad=64,offset=8"], 150)
    assert all(problem.fields()["pad"] == "64" and problem.fields()["offset"] == "8" for problem in problems)


def test_an_operation_with_few_free_keys_gets_its_turns():
    narrow = (
        "rms_norm:rows=3,cols=5,dtype=f32,pad=0,offset=0,layout=n,backward=0,params=f32,values=usual,weight=1,bias=0"
    )
    assert any(problem.name == "rms_norm" for problem in drawn(["matmul", narrow], 60))


def test_a_new_key_is_searched_without_further_code():
    class Gated(RmsNorm):
        gate: str = key(choice("none", "silu", "relu"), "The gate's activation.", "none")
        splits: int = key(parse_count, "The parts of a row.", 1)
        residual: bool = key(parse_switch, "Add a residual.", False)

    op = dataclasses.replace(REGISTRY["rms_norm"], problem_class=Gated, schema=Schema.of(Gated, ""))
    search = Search([Space(op, {}, op.problem, Hints({}, lambda problem: Effort(0, 0)))], GPU, 0)
    seen = set()
    for number in range(600):
        problem = search.next_problem()
        seen.add((problem.gate, problem.splits > 1, problem.residual))
        search.observe(number, PASSED)
    assert list(map(set, zip(*seen, strict=True))) == [{"none", "silu", "relu"}, {False, True}, {False, True}]


def test_a_users_kernel_gets_no_key_that_it_cannot_be_told_of():
    keys = {feature.key for space in spaces_of(["matmul"], for_own_kernel=True) for feature in space.features}
    assert keys.isdisjoint({"saturate", "acc", "tf32", "partials", "swizzle"})
    assert keys >= {"alpha", "bias", "lda"}


def test_fixed_keys_stay_and_the_others_fit_them():
    problems = drawn(["conv:dtype=bfloat16,c=12", "group_norm:groups=3"], 600)
    assert {problem.name for problem in problems} == {"conv", "group_norm"}
    for problem in problems:
        if problem.name == "conv":
            assert (problem.dtype.name, problem.c) == ("bf16", 12)
        else:
            assert problem.groups == 3
    assert {problem.groups for problem in problems if problem.name == "conv"} >= {1, 2, 3, 4}
    assert len(set(map(str, problems))) == len(problems)
    assert all(parse_problem(str(problem)) == problem for problem in problems)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("atention", "attention"),
        ("conv:dtyp=f16", "dtype"),
        ("conv:dtype=i8", "expected f64, f32, f16 or bf16"),
        ("attention:heads=4,kv_heads=3", "kv_heads=3 does not divide heads=4"),
        ("matmul:m=2^30,n=2^30,k=2,batch=1", "too much memory"),
    ],
)
def test_keys_that_leave_no_problem_are_an_error(name, message):
    with pytest.raises(InputError, match=message):
        drawn([name], 1)


def test_no_problem_needs_more_memory_than_the_user_allows():
    needs = list(map(bytes_needed, drawn(["matmul", "conv"], 200, machine=dataclasses.replace(GPU, most_bytes=2**20))))
    assert len(needs) == 200
    assert 2**19 < max(needs) <= 2**20


def test_one_operand_that_costs_a_worker_teaches_the_search_about_the_others():
    (space,) = spaces_of(["rms_norm"])
    offsets = ({"offset_x": "1"}, {"offset_weight": "3"}, {"offset_weight": "8"})
    odd, also_odd, aligned = (
        space.families_of(set(space.features_of(fields)) - set(space.features_of({}))) for fields in offsets
    )
    assert odd == also_odd != aligned


def test_cheaper_arithmetic_that_a_type_always_needs_is_soon_declared_for_it_alone():
    def answer(problem):
        is_rounded = problem.dtype.name == "f16" and "partials" not in problem.fields()
        return Observation(Ending.FAILED, "rounded", declaration="partials") if is_rounded else PASSED

    late = drawn(["rms_norm"], 500, answer)[250:]
    f16, bf16 = (["partials" in each.fields() for each in late if each.dtype.name == name] for name in ("f16", "bf16"))
    assert len(f16) > 40
    assert sum(f16) > 0.8 * len(f16)
    assert sum(bf16) < 0.4 * len(bf16)
    assert not any("partials" in each.fields() for each in drawn(["rms_norm:partials=f32"], 150, answer))


@pytest.mark.slow
def test_the_problems_depend_on_the_seed_and_not_on_when_verdicts_come():
    def answer(problem):
        return Observation(Ending.REFUSED, "no") if problem.dtype.itemsize != 2 else PASSED

    search, late, waiting = Search(spaces_of(["matmul", "conv"]), GPU, 0), [], []
    while len(late) < 500:
        if problem := search.next_problem():
            waiting.append(len(late))
            late.append(problem)
        else:  # It must have verdicts first, and gets them in reverse.
            number = waiting.pop()
            search.observe(number, answer(late[number]))
    assert late == drawn(["matmul", "conv"], 500, answer)
    assert late[:50] != drawn(["matmul", "conv"], 50, answer, seed=1)


@pytest.mark.slow
def test_the_search_goes_on_for_four_times_as_long_before_it_needs_the_verdict_on_a_huge_problem():
    search, withheld = Search(spaces_of(["rms_norm"]), GPU, 0), []
    while search.next_problem():
        if search.latest_demand.is_huge:
            assert search.latest_demand.peak_bytes <= GPU.memory_bytes
            withheld.append(search.count - 1)
        else:
            search.observe(search.count - 1, PASSED)
    assert search.count == max(4 * (withheld[0] + 1), withheld[0] + 1025)
    search.observe(withheld[0], PASSED)
    assert search.next_problem()


def test_all_pairs_of_kinds_are_covered_and_then_triples():
    op = REGISTRY["layer_norm"]
    fixed = parse_problem("layer_norm:rows=2,cols=2").fields(defaults=True)
    del fixed["rows"], fixed["cols"], fixed["layout"], fixed["eps"]
    hints = op.hints()._replace(keys=op.hints().keys | dict.fromkeys(op.schema.operand_keys, NEVER))
    search, pairs = Search([Space(op, fixed, op.problem, hints)], GPU, 0), set()
    for number in range(700):
        problem = search.next_problem()
        rows, columns = (
            Count(usual).kinds_of(str(size))[0] for usual, size in ((500, problem.rows), (4000, problem.cols))
        )
        pairs.add((rows, columns))
        search.observe(number, PASSED)
    kinds = Count(500).kinds
    is_long = {kind: "long" in kind or "grid" in kind for kind in kinds}
    due = {pair for pair in itertools.product(kinds, kinds[1:]) if not (is_long[pair[0]] and is_long[pair[1]])}
    assert due - pairs <= {pair for pair in due if "beyond a grid" in pair}  # Those may be too dear so early.
    assert search.seen.triples > search.seen.pairs > 150


@pytest.mark.slow
def test_little_time_goes_where_the_backend_refuses():
    def takes(problem):
        return problem.op is REGISTRY["matmul"] and problem.dtype.name in ("f16", "bf16") and problem.batch == 1

    problems = drawn(["matmul"], 2500, lambda problem: PASSED if takes(problem) else Observation(Ending.REFUSED, "no"))
    first, last = (sum(map(takes, part)) / len(part) for part in (problems[:64], problems[-500:]))
    assert first < 0.25
    assert last > 0.7


@pytest.mark.slow
def test_a_fault_that_costs_a_worker_is_avoided_once_it_is_found():
    def crashes(problem):
        return problem.layout == "nhwc" and problem.dtype.name == "f16"

    lost = Observation(Ending.FAILED, "misaligned", lost_worker=True)
    problems = drawn(["batch_norm"], 1200, lambda problem: lost if crashes(problem) else PASSED)
    unheeded = drawn(["batch_norm"], 1200)
    assert 0 < 4 * sum(map(crashes, problems)) < sum(map(crashes, unheeded))


@pytest.mark.slow
def test_the_search_stays_near_problems_that_launch_new_kernels():
    def is_rich(problem):
        return problem.transposed and problem.layout == "nhwc"

    def answer(problem):
        return PASSED._replace(kernels=(str(problem) if is_rich(problem) else "the usual",))

    steered, plain = (sum(map(is_rich, drawn(["conv"], 1500, each))) for each in (answer, lambda problem: PASSED))
    assert steered > 1.5 * plain


@pytest.mark.slow
def test_huge_problems_come_later_on_a_cpu_than_on_a_gpu():
    def has_a_huge_one(machine):
        problems = drawn(["rms_norm"], 1100, machine=machine)
        return any(spec.size * spec.format.itemsize > 2**31 for each in problems for spec in each.inputs)

    assert has_a_huge_one(GPU)
    assert not has_a_huge_one(Machine(is_gpu=False, memory_bytes=512 << 30))


@pytest.mark.slow
def test_operands_cross_the_limits_of_32_bits_where_memory_allows():
    search = Search(spaces_of(["attention:dtype=bf16,mask=add,mask_axes=bhqk,backward=0"]), GPU, 0)
    (explorer,) = search.explorers
    crossed = collections.defaultdict(set)
    for _ in range(40):
        problem = explorer.next_huge_problem().problem
        assert 3 * bytes_needed(problem) <= GPU.memory_bytes
        for name, spec in problem.operands.items():
            crossed[name] |= {limit for limit in (31, 32) if 2**limit < spec.size < 1.3 * 2**limit}
    assert crossed == dict.fromkeys(("q", "k", "v", "mask", "out"), {31, 32})  # noqa: RUF024
    assert max(map(bytes_needed, drawn(list(REGISTRY), 1500, machine=LAPTOP))) < LAPTOP.memory_bytes / 6


@pytest.mark.slow
def test_a_type_that_is_taken_only_in_certain_company_is_searched_there():
    def is_taken(problem):
        return problem.fields().get("layout") == "t" and problem.rows % 16 == problem.cols % 16 == 0

    def answer(problem):
        is_refused = problem.dtype.name == "f64" and not is_taken(problem)
        return Observation(Ending.REFUSED, "no kernel") if is_refused else PASSED

    problems = drawn(["rms_norm"], 2500, answer)
    assert sum(problem.dtype.name == "f64" and is_taken(problem) for problem in problems) > 40


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_search_climbs_to_keys_that_are_taken_only_beside_others_that_are_mostly_refused(seed):
    def is_taken(problem):
        fields = problem.fields(defaults=True)
        scales = fields["scale"], fields["scale_b"]
        if problem.dtype.name in ("f16", "bf16", "f32"):
            return scales == ("none", "none")
        is_aligned = not (problem.n % 16 or problem.k % 16)
        is_fp8 = (fields["dtype"], fields["layout"], fields["batch"]) == ("f8e4m3", "nt", "1") and is_aligned
        return is_fp8 and scales in [("none", "none"), ("1x128", "1x128"), ("1x128", "128x128")]

    def answer(problem):
        return PASSED if is_taken(problem) else Observation(Ending.REFUSED, "no kernel")

    problems = drawn(["matmul:sparse=none"], 6000, answer, seed=seed)
    assert any("scale_b=128x128" in str(problem) and problem.k and is_taken(problem) for problem in problems)


def test_names_that_overlap_give_no_problem_twice():
    problems = drawn(["matmul:m=16,n=16,k=16", "matmul:m=16,n=16,k=16,dtype=f32"], 500)
    assert len(set(map(str, problems))) == len(problems) == 500


def test_a_kernel_that_takes_one_type_gets_mostly_that_type_once_the_search_has_learned_it():
    def answer(problem):
        return PASSED if problem.dtype.name == "f32" else Observation(Ending.REFUSED, "only f32")

    problems = drawn(["matmul:sparse=none"], 700, answer)[200:]
    assert sum(problem.dtype.name == "f32" for problem in problems) > len(problems) / 2
