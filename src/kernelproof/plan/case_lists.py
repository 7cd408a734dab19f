"""Our own files of cases: one problem on each line, or YAML in which a list in a field multiplies out."""

import difflib
import itertools
import math
import re
from collections.abc import Iterator, Sequence

from kernelproof.config.yaml_nodes import Node, load_yaml
from kernelproof.errors import InputError, about, unknown
from kernelproof.ops import REGISTRY, find_operation, is_in_file, make_problem, parse_problem
from kernelproof.ops.schema import format_id
from kernelproof.plan.case import MOST_CASES, Case
from kernelproof.plan.demands import Demands
from kernelproof.plan.solutions import Solution, tagged

_EXAMPLE = "- {op: matmul, m: [1, 33], n: 64, k: 64}"
_PROBLEM_LINE = re.compile(r"^[ \t]*(\w+[ \t]*:[ \t]*\w+[ \t]*=|[^\s:]+\.py:\w)", re.MULTILINE)


def is_problem_lines(text: str) -> bool:
    return bool(_PROBLEM_LINE.search(text))


def case_of_line(line: str, source: str = "") -> Case:
    """Read a problem. Of what follows a `#`, only a solution and demands say anything about the check."""
    problem = parse_problem(line.partition("#")[0].strip())
    return Case(Demands.of(line).added_to(tagged(str(problem), Solution.of(line))), source)


def problem_among_others(line: str, source: str) -> Case | None:
    """Read a log's line, where `WORD:KEY=` may mean anything. A word that is nearly an operation is a mistake."""
    word = line.partition(":")[0].strip().lower()
    if _PROBLEM_LINE.match(line) and (is_in_file(line) or difflib.get_close_matches(word, REGISTRY, cutoff=0.85)):
        return case_of_line(line, source)
    return None


def read_problem_lines(text: str, name: str) -> Iterator[Case]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.partition("#")[0].strip():
            yield _parsed(line, f"{name}:{number}")


def read_yaml_cases(text: str, name: str) -> Iterator[Case]:
    root = load_yaml(text, name)
    if root is not None and isinstance(root.value, dict):
        if "steps" in root.value:
            raise InputError(
                f"{name} is a job file; give it to `kernelproof run` alone, with --dry-run to see its plan"
            )
        for key, node in root.value.items():
            if key != "cases":
                raise InputError(f"{name}:{node.line}: {unknown('key', key, ['cases'])}")
        root = root.value.get("cases")
    if root is None or not isinstance(root.value, list):
        raise InputError(
            f"{name}:{root.line if root else 1}: found no cases; give problems one on each line, bench commands or "
            f"logs, or a YAML list such as: {_EXAMPLE}"
        )
    yield from cases_of_entries(root.value, name)


def cases_of_entries(entries: Sequence[Node], name: str) -> Iterator[Case]:
    total = 0
    for entry in entries:
        fields = entry.value.values() if isinstance(entry.value, dict) else ()
        total += math.prod(len(node.value) for node in fields if isinstance(node.value, list))
        if total > MOST_CASES:
            raise InputError(
                f"{name}:{entry.line}: this makes {total:,} cases, and the limit is {MOST_CASES:,}; shorten the lists"
            )
    for entry in entries:
        yield from _expand(entry, name)


def _parsed(problem: str, source: str) -> Case:
    with about(source):
        return case_of_line(problem, source)


def _expand(entry: Node, name: str) -> Iterator[Case]:
    source = f"{name}:{entry.line}"
    if isinstance(entry.value, str):
        yield _parsed(entry.value, source)
        return
    if not isinstance(entry.value, dict) or "op" not in entry.value:
        raise InputError(f"{source}: a case is a problem, or a mapping with an op, as in: {_EXAMPLE}")
    choices = {key: _choices(key, node, name) for key, node in entry.value.items()}
    for op in choices.pop("op"):
        # One value at a time first, so that a bad one is reported on its own line.
        for key, node in [("op", op), *((key, node) for key, nodes in choices.items() for node in nodes)]:
            with about(f"{name}:{node.line}"):
                operation = find_operation(str(op.value))
                if key != "op":
                    operation.canonical(key, str(node.value).strip().lower())
        for nodes in itertools.product(*choices.values()):
            fields = {key: node.value for key, node in zip(choices, nodes, strict=True)}
            with about(f"{source}: {format_id(str(op.value), fields)}"):
                yield Case.of(make_problem(str(op.value), fields), source)


def _choices(key: str, node: Node, name: str) -> list[Node]:
    nodes = node.value if isinstance(node.value, list) else [node]
    if not nodes or not all(isinstance(each.value, str) and each.value for each in nodes):
        raise InputError(f"{name}:{node.line}: {key} needs a value, or a flat list of at least one")
    return nodes
