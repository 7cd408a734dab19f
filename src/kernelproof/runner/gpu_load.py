"""Start a process that keeps a worker's GPU busy, and give reruns a worker beside it."""

import contextlib
import dataclasses
import re
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from kernelproof.processes import Child, describe_exit
from kernelproof.results.phrases import clipped
from kernelproof.runner.driver import TICK_S, Launch
from kernelproof.runner.slots import Slot
from kernelproof.runner.supervisor import Workers
from kernelproof.runner.workers.link import GPU_LOCK

_SCRIPT = Path(__file__).parent.parent / "devices" / "gpu_load.py"
_PREFIX = "kernelproof load: "
_ANSWER = re.compile(rf"{_PREFIX}(.*)\n".encode())
_RUNNING = "running"
BUDGET_SPENT = "the triage budget was spent"


class NoLoad(Exception):
    """There is no load on the GPU. The text says why."""


@dataclass(frozen=True, slots=True)
class Load:
    """A process that was seen to keep a GPU busy."""

    workers: Workers  # Its one worker runs on that GPU.
    child: Child

    def require_running(self) -> None:
        if (code := self.child.poll()) is not None:
            raise NoLoad(f"the load ended early, with {describe_exit(code)}")


@contextlib.contextmanager
def running_load(workers: Workers, suite_python: str, go_on: Callable[[], bool]) -> Iterator[Load]:
    """Load the GPU of the first worker, or raise NoLoad. Every wait ends when `go_on` says so.

    That GPU's lock is held throughout, since the load would disturb another job's turn.
    """
    slot = workers.slots[0]
    with contextlib.ExitStack() as stack:
        while (launch := slot.take(lock_gpu=True)) is None:
            if not go_on():
                raise NoLoad(f"{BUDGET_SPENT} while another process had the GPU's lock")
            _pause(workers)
        stack.callback(slot.release)
        child = _start_in_any_interpreter(workers, launch, suite_python, go_on)
        stack.callback(child.close)

        def tick() -> None:
            child.read()  # A library's log could fill the pipe, and so stop the load.
            workers.tick()

        environment = dict(launch.environment)
        if slot.has_gpu_lock:  # A rerun that asks for the lock must not wait for us, so it gets one of its own.
            environment[GPU_LOCK] = str(launch.folder / "gpu.lock")
        yield Load(dataclasses.replace(workers, slots=[Slot(environment, launch.folder)], tick=tick), child)


def _start_in_any_interpreter(workers: Workers, launch: Launch, suite_python: str, go_on: Callable[[], bool]) -> Child:
    interpreters = {"kernelproof's interpreter": sys.executable}
    if suite_python != sys.executable:
        is_path = Path(suite_python).exists()
        interpreters["the suite's interpreter"] = str(Path(suite_python).absolute()) if is_path else suite_python
    environment = {**launch.environment, **workers.environment}
    environment.pop("PYTHONSAFEPATH", None)  # The script removes the first entry of its path by itself.
    refusals: dict[str, list[str]] = {}
    for name, python in interpreters.items():
        if not go_on():
            raise NoLoad(BUDGET_SPENT)
        with contextlib.ExitStack() as stack:
            child = Child([python, str(_SCRIPT), _PREFIX], environment, launch.folder)
            stack.callback(child.close)
            answer = _answer_of(child, workers, go_on)
            if answer == _RUNNING:
                stack.pop_all()
                return child
        refusals.setdefault(answer, []).append(name)
    raise NoLoad(", and ".join(f"{answer} (in {' and '.join(names)})" for answer, names in refusals.items()))


def _answer_of(child: Child, workers: Workers, go_on: Callable[[], bool]) -> str:
    deadline = time.monotonic() + workers.limits.startup_s
    while True:
        code = child.poll()
        child.read()
        if answer := _ANSWER.search(child.output):
            return clipped(answer[1].decode(errors="replace"), 120)
        if code is not None:
            return f"the load ended as it started, with {describe_exit(code)}"
        if not go_on():
            raise NoLoad(f"{BUDGET_SPENT} while the load started")
        if time.monotonic() > deadline:
            return "the load did not start within --startup-timeout"
        _pause(workers)


def _pause(workers: Workers) -> None:
    time.sleep(TICK_S)
    workers.tick()
