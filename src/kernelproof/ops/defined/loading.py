"""A defined problem on a command line: `FILE.py:NAME`, then perhaps `:KEY=VALUE,...`, then `:edges` or `:huge`."""

from collections.abc import Mapping

from kernelproof.config.python_file import import_file
from kernelproof.errors import InputError, unknown
from kernelproof.ops.defined import edges, kernelbench
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec.placement import VIEWS


def load(file: str, name: str, fields: Mapping[str, str]) -> Defined:
    module = import_file(file)
    names = {key: value for key, value in vars(module).items() if isinstance(value, Defined)}
    if name == kernelbench.MODEL and kernelbench.is_kernelbench(module):
        names[name] = kernelbench.problem_in(module)
    if name not in names:
        known = names or ["(it has none; make one with kernelproof.define)"]
        raise InputError(f"{unknown('defined problem', name, known)}. A kernel goes after --backend")
    return names[name].reached_by(f"{file}:{name}", names[name]).at(**fields)


def suite(problem: Defined, name: str, *, other_views: bool) -> list[Defined]:
    if name not in ("edges", "huge"):
        raise unknown("suite", name, ("edges", "huge"))
    if name == "huge" and not (problem.definition.free or problem.signature.pools):
        raise InputError("the suite `huge` needs a free axis to enlarge; name one in free=")
    views = VIEWS[1:] if other_views else ()
    return edges.edges(problem, views, views) if name == "edges" else edges.huge(problem)
