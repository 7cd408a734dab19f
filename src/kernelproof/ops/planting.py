"""Plant a fault in a correct kernel, by changing what it is given or what it gives."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from numpy.typing import NDArray

Array = NDArray[Any]
Kernel = Callable[..., Any]
Planter = Callable[[Any], Kernel]  # Takes the problem.


class Planted(NamedTuple):
    """A specimen whose kernel is made for its problem."""

    fault: str
    what: str
    problem: str
    plant: Planter


def misreading(correct: Planter, **changes: Callable[[Any], Any]) -> Planter:
    """Each of these arguments is changed on its way in."""

    def plant(problem: Any) -> Kernel:
        @functools.wraps(kernel := correct(problem))
        def faulty(*operands: Array, **keywords: Any) -> Any:
            given = dict(zip(problem.positional, operands, strict=True)) | keywords
            given |= {name: change(given[name]) for name, change in changes.items()}
            first = [given.pop(name) for name in problem.positional]
            return kernel(*first, **given)

        return faulty

    return plant


def solving(correct: Planter, **fields: str) -> Planter:
    """It solves a problem with other keys."""
    return lambda problem: correct(problem.from_fields(problem.fields() | fields))


def zeroing(index: Any, value: float = 0) -> Callable[[Array], Array]:
    def change(array: Array) -> Array:
        changed = array.copy()
        changed[index] = value
        return changed

    return change
