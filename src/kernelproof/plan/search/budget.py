"""Share a search's time among small and large problems, by an estimate, so that the same seed gives the same ones."""

import bisect
import math
from dataclasses import dataclass

from kernelproof.ops.base import Problem
from kernelproof.ops.domains import Effort
from kernelproof.verify.operands import bytes_needed

# A cost counts the smallest checks that would take as long.
_MOST_COSTS = (4.0, 40.0, 400.0)  # Of each class. The first class is not rationed, and only huge problems cost more.
USUAL_HUGE_COST = 500.0
_INCOME = 0.5  # For each of the other classes and for the huge problems, with each problem that is drawn.
# On the host, a huge check takes minutes, which is about so many times its estimate: every page of it is a page fault.
_HUGE_SLOWDOWN_ON_THE_HOST = 8
# On a GPU, the estimate overstates a huge check. The small checks that it is measured in spend most of their time
# waiting for other workers, or for a library to build a plan, and a huge one pays for that only once.
_HUGE_SPEEDUP_ON_A_GPU = 3
_DIAGNOSIS = 5.0  # What a failure adds to the cost of its check, in times that cost.
_ROOM = 3  # For a kernel's own buffers and the other workers, in times what a check needs.
_ROOM_ON_THE_HOST = 6  # There, running out of memory ends a process.
_BYTES_OF_A_SOLVED_VALUE = 10  # The reference holds several fp64 tables, for one of the check's calls at a time.


def peak_bytes(problem: Problem, effort: Effort) -> int:
    """Estimate the most memory that a check takes: its operands, as much again for the kernel, and the reference."""
    return 2 * bytes_needed(problem) + int(_BYTES_OF_A_SOLVED_VALUE * effort.solved)


@dataclass(frozen=True)
class Machine:
    """The device that a search runs on."""

    is_gpu: bool
    memory_bytes: int  # All that it has, since what is free changes from run to run.
    most_bytes: float = math.inf  # The user's limit for one check.

    def fits(self, needed_bytes: int) -> bool:
        room = _ROOM if self.is_gpu else _ROOM_ON_THE_HOST
        return needed_bytes <= self.most_bytes and room * needed_bytes <= self.memory_bytes

    def cost(self, problem: Problem, effort: Effort) -> float:
        """About how many of the smallest checks take as long as this one. It is infinite if that does not fit."""
        needed = bytes_needed(problem)
        if not self.fits(needed):
            return math.inf
        return 1 + needed / (1e8 if self.is_gpu else 4e6) + self._cost_of_computing(effort)

    def suits_a_huge_problem(self, problem: Problem, effort: Effort) -> bool:
        """Whether the reference fits too, and little is computed, since a slow kernel could take many minutes."""
        return peak_bytes(problem, effort) <= self.memory_bytes and self._cost_of_computing(effort) <= _MOST_COSTS[-1]

    def _cost_of_computing(self, effort: Effort) -> float:
        if self.is_gpu:
            return effort.products / 2e10 + effort.solved / 1e8
        return effort.products / 3e7 + effort.solved / 1e6


class Budget:
    """Each class of cost saves up for its next problem, and so gets about the same time as any other."""

    def __init__(self, machine: Machine) -> None:
        self._savings = [0.0] * len(_MOST_COSTS)
        self._huge_savings = 0.0
        self._huge_income = _INCOME * (_HUGE_SPEEDUP_ON_A_GPU if machine.is_gpu else 1 / _HUGE_SLOWDOWN_ON_THE_HOST)

    @property
    def has_room_for_huge(self) -> bool:
        """The last huge problem is paid for."""
        return self._huge_savings >= USUAL_HUGE_COST

    def affords(self, cost: float) -> bool:
        number = bisect.bisect(_MOST_COSTS, cost)
        return number == 0 or (number < len(_MOST_COSTS) and self._savings[number] >= cost)

    def spend(self, cost: float) -> None:
        self._savings = [savings + _INCOME for savings in self._savings]
        self._savings[bisect.bisect(_MOST_COSTS, cost)] -= cost
        self._huge_savings += self._huge_income

    def spend_on_diagnosis(self, cost: float) -> None:
        """Charge the diagnosis of a failed problem to its class of cost."""
        if (number := bisect.bisect(_MOST_COSTS, cost)) < len(_MOST_COSTS):
            self._savings[number] -= _DIAGNOSIS * cost

    def spend_on_huge(self, cost: float) -> None:
        self._huge_savings -= cost
