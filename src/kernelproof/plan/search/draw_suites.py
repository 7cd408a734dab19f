"""Bring the files of `edges` and `huge` up to date: `python -m kernelproof.plan.search.draw_suites`.

A section of a file is drawn once, and kept for as long as its family is the same, so that ids in users' rules go on
matching. To draw one anew, delete it.
"""

import dataclasses
import functools
import random
import zlib
from collections.abc import Mapping, Sequence

from kernelproof.ops import REGISTRY, parse_problem
from kernelproof.ops.base import Problem
from kernelproof.ops.domains import BEYOND_A_GRID, ELEMENTS_BETWEEN, EMPTY, Hints, Listed, hint_for
from kernelproof.ops.suite_parts import Family, Suite, each_of
from kernelproof.plan.search.covering import Covering, with_further_key
from kernelproof.plan.search.space import Space, spaces_of
from kernelproof.plan.suites import DRAWN_SUITES, HEADING, drawn_file, read_sections

_PREAMBLE = "# `make suites` has drawn these problems, for the families in suites.py and for each further key.\n"
_LEAST_HOST_ELEMENTS = 256
# A gap around one operand shows whether a kernel follows that operand's strides. Families try gaps that misalign.
_ALIGNED_GAP = Listed.of("16")
_parsed = functools.cache(parse_problem)


def updated_sections(space: Space, suite: str, old: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """Keep the sections of a file that are still due, and draw the others."""
    sections: dict[str, list[str]] = {}
    due = due_sections(space, suite)
    taken = {each for heading in due for each in old.get(heading, ())}
    for heading, subject in due.items():
        rng = random.Random(f"{space.op.name} {suite} {heading}")
        if heading in old:
            sections[heading] = old[heading]
        elif isinstance(subject, Family):
            sections[heading] = list(map(str, Covering(space, _hints(space), subject, rng).problems(taken)))
        else:
            earlier = [each for ids in sections.values() for each in ids]
            sections[heading] = list(map(str, _of_further_key(space, subject, rng, earlier)))
    return sections


def due_sections(space: Space, suite: str) -> dict[str, Family | str]:
    """Map the heading of each section to its family, or to its further key."""
    families = space.op.suites.get(suite, Suite()).families or _usual_families(space, suite)
    due: dict[str, Family | str] = {heading_of(family): family for family in families}
    if suite == "edges":
        named = {"values"}.union(*(family.keys for family in families))  # A plain check asks for no extreme values.
        due |= {f"the key {each.key}": each.key for each in space.features if each.key not in named}
    return due


def heading_of(family: Family) -> str:
    """Name a family, with a checksum of all that it states."""
    values = ((getattr(family, field.name), field.default) for field in dataclasses.fields(family))
    stated = [value for value, default in values if value != default]
    return f"{family.name} ({zlib.crc32(repr(stated).encode()):08x})"


def _usual_families(space: Space, suite: str) -> list[Family]:
    """Describe the suite of an operation that has no families of its own, by the keys that all its ids have."""
    keys = [name for name in space.op.schema.keys if name in space.op.usual_keys]
    sizes = [name for name in space.sized_keys if name in keys]
    if suite == "edges":
        empty = Family("an empty size", [""], len(sizes), each_of(",".join(sizes), EMPTY), at_once=1)
        return [Family("all kinds", [""], 60, ",".join(keys)), empty]
    grid = Family("beyond a grid", [""], len(sizes), each_of(",".join(sizes), BEYOND_A_GRID), at_once=1)
    return [Family("32-bit indexes", [""], 6, beside=",".join(keys), grows=",".join(sizes)), grid]


def _of_further_key(space: Space, name: str, rng: random.Random, earlier: Sequence[str]) -> list[Problem]:
    """Draw a problem for each kind of a key, or only one if the key places an operand, since those keys are many."""
    hints, schema = _hints(space), space.op.schema
    if (hint := hint_for(schema.keys[name], schema, hints.keys)).domain is ELEMENTS_BETWEEN:
        hints = hints._replace(keys={**hints.keys, name: dataclasses.replace(hint, domain=_ALIGNED_GAP)})
    hosts = [each for each in map(_parsed, earlier) if _is_good_host(each)]
    plain = [each for each in hosts if each.fields().keys() <= space.op.usual_keys]
    # It shares a problem with another further key only if it needs that one.
    problems = with_further_key(space, hints, name, plain, rng) or with_further_key(space, hints, name, hosts, rng)
    return problems[:1] if schema.keys[name].operand else problems


def _is_good_host(problem: Problem) -> bool:
    """Whether a problem is large enough for strides to matter, and leaves each operand in its usual place."""
    is_large = all(problem.operands[name].size >= _LEAST_HOST_ELEMENTS for name in problem.positional)
    is_placed = any(name in problem.op.schema.operand_keys or name in ("pad", "offset") for name in problem.fields())
    return is_large and not is_placed


def _hints(space: Space) -> Hints:
    hints: Hints = space.op.hints() if space.op.hints else Hints({}, space.effort)
    return hints


def main() -> None:
    # A key that no argument tells of reaches a suite only through a family, since a user's kernel cannot follow it.
    for space in spaces_of(REGISTRY, for_own_kernel=True):
        for suite in DRAWN_SUITES:
            path = drawn_file(space.op, suite)
            old = read_sections(path) if path.exists() else {}
            sections = updated_sections(space, suite, old)
            for heading in (each for each in sections if each not in old):
                print(f"{path.parent.name}/{path.name}: drew {len(sections[heading])} for {heading}")
            texts = ["\n".join([f"\n{HEADING}{heading}", *ids, ""]) for heading, ids in sections.items()]
            path.write_text(_PREAMBLE + "".join(texts), encoding="utf-8")


if __name__ == "__main__":
    main()
