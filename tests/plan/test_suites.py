"""`edges` and `huge`: their files are up to date and cover what they claim, and a selection gets only its keys."""

import dataclasses
import functools

import pytest

import kernelproof
from kernelproof.ops import REGISTRY, all_operations, parse_problem
from kernelproof.ops.domains import LONG_KINDS, SHORT_KINDS, Count
from kernelproof.ops.key_values import choice
from kernelproof.ops.norm.problem import RmsNorm
from kernelproof.ops.schema import Schema, key
from kernelproof.ops.suite_parts import Family, Suite
from kernelproof.plan.inputs import make_plan
from kernelproof.plan.search.draw_suites import due_sections, heading_of, updated_sections
from kernelproof.plan.search.space import Space, spaces_of
from kernelproof.plan.suites import DRAWN_SUITES, drawn_file, read_sections, suite_ids

SPACES = spaces_of(REGISTRY, for_own_kernel=True)
SIZES = Family("sizes", ["dtype=f16", "dtype=f32"], 4, "rows=1|2|33|64,cols=7|8|9|64")


class Gated(RmsNorm):
    gate: str = key(choice("none", "silu", "relu"), "The gate's activation.", "none")


def space_with(suites, problem_class=RmsNorm):
    schema = Schema.of(problem_class, "")
    op = dataclasses.replace(REGISTRY["rms_norm"], problem_class=problem_class, schema=schema, suites=suites)
    return Space(op, {}, op.problem, op.hints(), for_own_kernel=True)


@functools.cache
def edges_of(op):
    return [parse_problem(line) for line in suite_ids(REGISTRY[op], "edges")]


@pytest.mark.parametrize("suite", DRAWN_SUITES)
@pytest.mark.parametrize("space", SPACES, ids=lambda space: space.op.problem_class.__name__)
def test_a_file_has_each_family_in_full_and_each_further_key(space, suite):
    sections = read_sections(drawn_file(space.op, suite))
    assert list(sections) == list(due_sections(space, suite)), "run `make suites`"
    for family in space.op.suites.get(suite, Suite()).families:
        assert len(sections[heading_of(family)]) == family.count * len(family.claims), family.name


@pytest.mark.parametrize("op", REGISTRY)
def test_each_id_is_spelled_as_its_problem_spells_it_and_asks_for_no_extreme_values(op):
    assert list(map(str, edges_of(op))) == suite_ids(REGISTRY[op], "edges")
    assert not any(problem.has_extreme_values for problem in edges_of(op))


@pytest.mark.parametrize("space", SPACES, ids=lambda space: space.op.problem_class.__name__)
def test_edges_have_every_key_that_a_kernel_can_be_told_of(space):
    seen = {name for problem in edges_of(space.op.name) if problem.op is space.op for name in problem.fields()}
    # Padding changes nothing for a vector, and an RMS norm has a bias only if it is asked for one.
    lacking = {feature.key for feature in space.features} - seen - {"values"}
    assert {name for name in lacking if not name.startswith("pad_") and "bias" not in name} <= {"offset_x"}


@pytest.mark.parametrize("layout", ["nn", "nt", "tn", "tt"])
@pytest.mark.parametrize("dtype", ["f32", "f16", "bf16"])
def test_a_plain_matmul_of_one_type_and_layout_gets_every_kind_of_size_and_view(dtype, layout):
    own = [each for each in edges_of("matmul") if (str(each.dtype), each.layout) == (dtype, layout)]
    wanted = {"dtype": [dtype], "out": [dtype], "batch": ["1"], "alpha": ["1"], "c": ["none"]}
    own = [each for each in own if each.is_asked_for(wanted) and each.matches(wanted)]
    tiles = {tile + step for tile in (8, 16, 32, 64, 128, 256) for step in (-1, 0, 1)}
    for axis in "mnk":
        assert {each.values[axis] for each in own} >= {0, 1, *tiles}
    kinds = {Count(1).kinds_of(str(each.k))[0] for each in own}
    assert kinds >= {*SHORT_KINDS[:5], *LONG_KINDS[:2]}
    assert {name for each in own for name in each.fields()} >= {
        f"{name}{side}" for name in ("ld", "offset_", "view_") for side in "abd"
    }
    assert not any("flip" in str(each) for each in own)  # torch has no such views.


@pytest.mark.parametrize(
    ("op", "wanted", "least"),
    [
        ("matmul", {"dtype": "f32", "layout": "nt", "alpha": "1", "c": "none"}, 44),
        ("matmul", {"dtype": "f32", "layout": "nn", "batch": "1", "alpha": "1", "c": "none"}, 41),
        ("matmul", {"dtype": "bf16", "layout": "nt"}, 124),
        ("matmul", {"dtype": "bf16", "out": "bf16", "batch": "1", "alpha": "1", "c": "none"}, 176),
        ("matmul", {"dtype_b": "u4", "zeros_b": "1"}, 13),
        ("matmul", {"sparse": "a"}, 19),
        ("matmul", {"group_axis": "m", "scale": "row"}, 9),
        ("attention", {"dtype": "bf16", "mask": "none", "backward": "0"}, 18),
        ("attention", {"page": "16", "window": ["none", "33"]}, 2),
    ],
)
def test_the_manuals_filters_select_no_fewer_problems_than_they_have(op, wanted, least):
    wanted = {name: [value] if isinstance(value, str) else value for name, value in wanted.items()}
    assert sum(each.is_asked_for(wanted) and each.matches(wanted) for each in edges_of(op)) >= least


def test_the_manuals_keywords_select_no_fewer_problems_than_they_have():
    assert len(make_plan(["edges"], "dtype=f32,layout=nt").cases) >= 113
    assert len(make_plan(["edges"], "k=63,dtype=f32").cases) >= 8


@pytest.mark.parametrize("op", ["attention", "conv", "layer_norm", "quantize"])
def test_a_selection_has_a_further_key_only_if_it_names_that_key(op):
    def keys(**wanted):
        return {
            name for line in kernelproof.problems("edges", op=op, **wanted) for name in parse_problem(line).fields()
        }

    assert keys().isdisjoint(REGISTRY[op].schema.operand_keys)
    assert keys(view_out=["plain", "step"]) & REGISTRY[op].schema.operand_keys == {"view_out"}


def test_every_family_is_given_without_being_asked_for_unless_it_is_rare():
    for op in all_operations():
        sections = read_sections(drawn_file(op, "edges"))
        by_id = {str(each): each for each in edges_of(op.name)}
        for family in (each for each in op.suites.get("edges", Suite()).families if not each.is_rare):
            for line in sections[heading_of(family)]:
                assert by_id[line].fields().keys() <= op.usual_keys, line


def test_each_claim_gets_each_kind_and_the_claims_share_out_the_pairs():
    space = space_with(
        {"edges": Suite([dataclasses.replace(SIZES, claims=[*SIZES.claims, "dtype=bf16", "dtype=f64"])])}
    )
    family, *others = due_sections(space, "edges")
    problems = list(map(parse_problem, updated_sections(space, "edges", dict.fromkeys(others, ()))[family]))
    for dtype in ("f16", "f32", "bf16", "f64"):
        own = [each for each in problems if str(each.dtype) == dtype]
        assert (sorted(each.rows for each in own), sorted(each.cols for each in own)) == ([1, 2, 33, 64], [7, 8, 9, 64])
    assert len({(each.rows, each.cols) for each in problems}) >= 14


def test_a_new_key_reaches_edges_and_leaves_the_other_ids_alone():
    suites = {"edges": Suite([SIZES])}
    before = updated_sections(space_with(suites), "edges", {})
    assert before == updated_sections(space_with(suites), "edges", {})
    first = heading_of(SIZES)
    before[first] = before[first][::-1]  # As if the search had drawn otherwise then.
    space = space_with(suites, Gated)
    after = updated_sections(space, "edges", before)
    added = [
        space.op.problem(dict(pair.split("=") for pair in line.partition(":")[2].split(",")))
        for line in after.pop("the key gate")
    ]
    assert after == before
    assert [each.gate for each in added] == ["silu", "relu"]
    assert [each.is_asked_for({}) for each in added] == [False, False]
    assert added[0].is_asked_for({"gate": ["silu"]})


def test_a_changed_family_is_drawn_anew():
    before = updated_sections(space_with({"huge": Suite([SIZES])}), "huge", {})
    (after,) = updated_sections(
        space_with({"huge": Suite([dataclasses.replace(SIZES, count=2)])}), "huge", before
    ).values()
    assert len(after) == 4


def test_an_operation_without_families_gets_suites_from_its_schema():
    space = space_with({})
    edges, huge = (
        [parse_problem(line) for ids in updated_sections(space, suite, {}).values() for line in ids]
        for suite in DRAWN_SUITES
    )
    assert {Count(4000).kinds_of(str(each.cols))[0] for each in edges} == {*SHORT_KINDS, *LONG_KINDS[:2]}
    assert {name for each in edges for name in each.fields()} >= {"backward", "eps", "layout", "view_grad"}
    assert min(each.rows for each in edges) == 0
    assert {(each.output.size > 2**31) + (each.output.size > 2**32) for each in huge} == {0, 1, 2}
