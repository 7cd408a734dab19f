"""Find the earlier tests that make a later one fail, by halving those that ran before it in its process."""

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kernelproof.runner.gpu_load import BUDGET_SPENT

_MOST_CULPRITS = 3  # A failure that needs more is one of accumulation, such as a leak, and no test is to blame.
# It runs some tests and then the failed one in a fresh process, and says whether that failed. None: there is no time.
Trial = Callable[[Sequence[str]], bool | None]


class Ending(enum.Enum):
    FOUND = enum.auto()
    NOT_REPRODUCED = enum.auto()
    INCONSISTENT = enum.auto()
    TOO_MANY = enum.auto()
    OUT_OF_TIME = enum.auto()


@dataclass(frozen=True, slots=True)
class Search:
    """How a search has ended."""

    ending: Ending
    suspects: Sequence[str]  # The fewest tests after which it was seen to fail.
    confirmations: int = 0

    @property
    def culprits(self) -> Sequence[str]:
        return self.suspects if self.ending is Ending.FOUND else ()

    def describe(self) -> str:
        match self.ending:
            case Ending.FOUND:
                times = self.confirmations
                return f"fails in {times} of {times} runs after {' and '.join(self.suspects)}"
            case Ending.NOT_REPRODUCED:
                return "passes when rerun after the same tests, so it may be a rare race"
            case Ending.INCONSISTENT:
                return "fails after the same tests again, but not every time, so it may be a race"
            case Ending.TOO_MANY:
                return "fails again only after many of the earlier tests together, as with a leak"
            case Ending.OUT_OF_TIME:
                text = f"{BUDGET_SPENT} in the search for the earlier test"
                if self.suspects:
                    text += f", which ran between {self.suspects[0]} and {self.suspects[-1]}"
                return text


class _Stop(Exception):
    def __init__(self, ending: Ending) -> None:
        self.ending = ending


def find_culprits(earlier: Sequence[str], trial: Trial, confirmations: int) -> Search:
    """Search the tests that ran before one that passes alone. A culprit among N takes about 1.5 log2 N trials.

    A race could mislead the search, so the test must then fail after the culprits each time, and still pass alone.
    """
    fewest: Sequence[str] = ()
    found = 0

    def fails_after(indexes: Sequence[int]) -> bool:
        nonlocal fewest
        tests = [earlier[index] for index in sorted(indexes)]
        if (has_failed := trial(tests)) is None:
            raise _Stop(Ending.OUT_OF_TIME)
        if has_failed and (not fewest or len(tests) < len(fewest)):
            fewest = tests
        return has_failed

    def needed(candidates: Sequence[int], others: Sequence[int]) -> list[int]:
        """Return those of the candidates that the failure needs, given that it needs some beside the others."""
        nonlocal found
        if len(candidates) == 1:
            found += 1
            if found > _MOST_CULPRITS:
                raise _Stop(Ending.TOO_MANY)
            return list(candidates)
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        for half in (second, first):
            if fails_after([*others, *half]):
                return needed(half, others)
        of_second = needed(second, [*others, *first])
        return [*needed(first, [*others, *of_second]), *of_second]

    try:
        if not earlier or not fails_after(range(len(earlier))):
            return Search(Ending.NOT_REPRODUCED, ())
        culprits = needed(range(len(earlier)), [])
        for _ in range(confirmations):
            if not fails_after(culprits) or fails_after([]):
                return Search(Ending.INCONSISTENT, ())
    except _Stop as stop:
        return Search(stop.ending, fewest)
    return Search(Ending.FOUND, [earlier[index] for index in culprits], confirmations)
