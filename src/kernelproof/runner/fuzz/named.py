"""The operations that the user has named: the keys that stay fixed, and whether each has been checked at all."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kernelproof.errors import InputError
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.plan import simpler
from kernelproof.plan.search.space import Space
from kernelproof.results.outcome import UNCHECKED, Result


@dataclass(frozen=True, slots=True)
class Named:
    """One argument of `fuzz`, such as `attention:dtype=bf16`."""

    text: str
    spaces: Sequence[Space]

    @property
    def fixed(self) -> dict[str, str]:
        return self.spaces[0].fixed

    def has(self, problem: Problem) -> bool:
        """Whether a problem is of this operation and has the fixed values, even if its id leaves them out."""
        op = self.spaces[0].op
        # Each defined problem is an operation of its own, whereas a key may select another built-in one of this name.
        if problem.op is not op and (op.has_torch_reference or problem.op.name != op.name):
            return False
        try:
            return problem.from_fields(problem.fields() | self.fixed) == problem
        except InputError:
            return False

    def is_checked_by(self, problem: Problem) -> bool:
        """A problem without values says next to nothing of a kernel, so it counts only if a size is fixed at 0."""
        if not self.has(problem):
            return False
        if all(spec.size for spec in (*problem.inputs, *problem.outputs) if spec.name in problem.positional):
            return True
        return any(0 in simpler.sizes_of(problem, key) for key in simpler.size_keys(problem) if key in self.fixed)


def fixed_keys(named: Iterable[Named], problem: Problem) -> tuple[str, ...]:
    """The keys of a drawn problem that the user has fixed. The kernel may take no other values for them."""
    keys = {key for each in named if each.has(problem) for key in each.fixed}
    return tuple(key for key in problem.fields(defaults=True) if key in keys)


def never_checked(named: Iterable[Named], results: Iterable[Result]) -> list[Named]:
    left = list(named)
    for result in results:
        if left and result.outcome not in UNCHECKED:
            problem = parse_problem(result.id)
            left = [each for each in left if not each.is_checked_by(problem)]
    return left
