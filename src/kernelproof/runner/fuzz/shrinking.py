"""Shrink one failure of each finding, in as many processes at once as the search had workers."""

import collections
import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelproof.processes import Child
from kernelproof.results.findings import Finding, Shrunk
from kernelproof.results.phrases import last_words
from kernelproof.runner.driver import TICK_S
from kernelproof.runner.shrink import ShrinkJob
from kernelproof.runner.slots import Slot

_LEAST_BUDGET_S = 5.0


@dataclass(frozen=True, slots=True)
class _Running:
    finding: Finding
    child: Child
    answer: Path


def shrink_findings(
    findings: Sequence[Finding],
    job_for: Callable[[Finding, float], ShrinkJob],
    split: Callable[[Finding], Finding | None],
    slots: Sequence[Slot],
    budget_s: float,
    tick: Callable[[int, int], None],
) -> None:
    """Fill in `shrunk` or `not_shrunk` of each finding, in order, for as long as the budget lasts.

    `job_for` is given a finding and its share of the budget. `split` is given each one that is done, and may
    return a further one. `tick` is given the number of those that are done, and of all.
    """
    deadline, waiting = time.monotonic() + budget_s, collections.deque(findings)
    running: dict[Slot, _Running] = {}
    done = 0
    with contextlib.ExitStack() as stack:
        while running or (waiting and time.monotonic() < deadline):
            for slot in slots:
                left_s = deadline - time.monotonic()
                if slot in running:
                    if _has_ended(running[slot]):
                        if further := split(running.pop(slot).finding):
                            waiting.append(further)
                        done += 1
                        slot.release()
                elif waiting and left_s > 0:
                    share_s = max(left_s * min(len(slots) / len(waiting), 1), _LEAST_BUDGET_S)
                    finding = waiting.popleft()
                    running[slot] = _start(finding, job_for(finding, share_s), slot)
                    stack.callback(running[slot].child.close)
            tick(done, done + len(waiting) + len(running))
            time.sleep(10 * TICK_S)
    for finding in waiting:
        finding.not_shrunk = "--triage-budget was spent"


def _start(finding: Finding, job: ShrinkJob, slot: Slot) -> _Running:
    launch = slot.take()
    assert launch is not None
    request, answer = launch.folder / "job.pickle", launch.folder / "answer.json"
    request.write_bytes(pickle.dumps(job))
    command = [sys.executable, "-P", "-m", "kernelproof.runner.workers.shrink_worker", str(request), str(answer)]
    return _Running(finding, Child(command, launch.environment, None), answer)


def _has_ended(running: _Running) -> bool:
    code = running.child.poll()
    running.child.read()
    if code is None:
        return False
    if code == 0:
        running.finding.shrunk = msgspec.json.decode(running.answer.read_bytes(), type=Shrunk)
    else:
        running.finding.not_shrunk = last_words(running.child.take_output()).rpartition("\n")[2]
    return True
