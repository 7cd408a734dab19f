"""From a config to cases: one for each problem type, size and epilogue. Its kernels are not ours to build."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from kernelproof.config.yaml_nodes import Node, load_foreign_yaml, to_python, walk
from kernelproof.errors import InputError, about
from kernelproof.plan.case import MOST_CASES, Case
from kernelproof.plan.formats import File, remarks
from kernelproof.plan.gemm_ids import join
from kernelproof.plan.refusals import refuse_mistyped_keys
from kernelproof.plan.tensile.marks import Config, read_marks, relative_path
from kernelproof.plan.tensile.meaning import KEYS, SWITCHES, ProblemType
from kernelproof.plan.tensile.sizes import Sizes, read_sizes

recognise = re.compile(r"^(BenchmarkProblems|GlobalParameters|TestParameters)[ \t]*:", re.MULTILINE).search
_STRUCTURE = """
    BenchmarkProblems GlobalParameters TestParameters marks BenchmarkFinalParameters ProblemSizes ActivationArgs Enum
    BiasTypeArgs FactorDimArgs
"""


@dataclass(frozen=True, slots=True)
class Group:
    problem_type: ProblemType
    node: Node


def load(file: File) -> Node:
    documents = load_foreign_yaml(file.text, lambda line: f"{file.path}:{line}")
    if len(documents) > 1:
        raise InputError(f"{file.path}:{documents[1].line}: a config is one YAML document; remove the --- before this")
    return documents[0]


def groups(file: File, root: Node) -> Iterator[Group]:
    settings = to_python(root.get("GlobalParameters"))
    for problem in root.get("BenchmarkProblems").items:
        if not problem.items or not all(isinstance(node.value, dict) for node in problem.items):
            raise InputError(f"{file.path}:{problem.line}: expected a list of a problem type and its groups")
        for key in SWITCHES:
            if isinstance(value := to_python(node := problem.items[0].get(key)), str) and value:
                raise InputError(f"{file.path}:{node.line}: {key}: {value[:80]} is text; write True or False")
        problem_type = ProblemType(to_python(problem.items[0]), settings if isinstance(settings, dict) else {})
        yield from (Group(problem_type, node) for node in problem.items[1:])


def read(file: File) -> Iterator[Case]:
    root, name = load(file), relative_path(file).as_posix()
    refuse_mistyped_keys(walk(root, set()), {*KEYS, *_STRUCTURE.split()}, lambda line: f"{file.path}:{line}")
    marks, comments = read_marks(file, root), tuple(remarks(file.text.split("\n")))
    work, total = [], 0
    for group in groups(file, root):  # All are counted before any is made, so that too many are refused at once.
        final = group.node.get("BenchmarkFinalParameters").items
        options = {
            key: value for node in final if isinstance(node.value, dict) for key, value in to_python(node).items()
        }
        variants = group.problem_type.variants(options)
        for source, sizes in _sizes(file, group, final):
            if (total := total + sizes.count() * len(variants)) > MOST_CASES:
                raise InputError(
                    f"{source}: this makes {total:,} cases or more, and the limit is {MOST_CASES:,}; shorten the range"
                )
            work.append((group.problem_type, variants, source, sizes))
    for problem_type, variants, source, sizes in work:
        origin = Config(name=name, source=f"{file.path}:1", needs=problem_type.needs, remarks=comments, marks=marks)
        with about(source):
            parts = [problem_type.arithmetic(variant) for variant in variants]
            for shape in map(problem_type.shape, sizes):
                for problem, unsupported in (join(shape, part) for part in parts):
                    yield Case(f"{problem}#{name}", source, unsupported, origin=origin)


def _sizes(file: File, group: Group, final: list[Node]) -> Iterator[tuple[str, Sizes]]:
    nodes = [node for parameter in final for node in parameter.get("ProblemSizes").items]
    if not nodes:
        file.notes.append(f"{file.path}:{group.node.line}: this group has no ProblemSizes, so it gives no case")
    for node in nodes:
        source, given = f"{file.path}:{node.line}", to_python(node)
        with about(source):
            if not isinstance(given, dict):
                raise InputError("expected a size, such as Exact: [128, 128, 1, 128]")
            for kind, value in given.items():
                if kind != "MinStride":  # It only makes the client's buffers larger.
                    yield source, read_sizes(kind, value, batched=bool(group.problem_type.given.get("Batched")))
