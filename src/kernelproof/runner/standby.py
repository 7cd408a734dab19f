"""Workers for kernel cases that start before they have a batch, so that loading torch overlaps with listing."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kernelproof.errors import InputError, SetupError
from kernelproof.processes import Child
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import Launch, no_listing, wait_for
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.workers import lending


class Choice(NamedTuple):
    """What a worker opens. None leaves a part to the worker."""

    backend: str | None = None
    device: str | None = None
    arrays: str | None = None


class CasesWorker(ChannelSession):
    """A process that opens a backend, says what it has opened, and then waits for one job."""

    def __init__(self, choice: Choice, launch: Launch, python: str = sys.executable) -> None:
        self._answer = launch.folder / "answer.json"
        module = "kernelproof.runner.workers.cases_worker"
        start = ["-P", "-m", module] if python == sys.executable else lending.arguments(module)
        command = [python, "-u", "-X", "faulthandler", *start]
        arguments = [json.dumps(choice), str(self._answer)]
        super().__init__(lambda fd: Child([*command, *arguments, str(fd)], launch.environment, None, [fd]))

    def description(self, name: str, limit_s: float) -> dict[str, Any]:
        """Wait until the backend is open, or raise the error that kept it from opening."""
        wait_for(self.child, limit_s, self._answer.exists)
        if not self._answer.exists():
            raise no_listing(self.child, name, limit_s)
        answer: dict[str, Any] = json.loads(self._answer.read_bytes())
        if "error" in answer:
            raise (InputError if answer["bad_input"] else SetupError)(answer["error"])
        return answer

    def give(self, job: Mapping[str, object], launch: Launch) -> None:
        """Hand the worker its job. That goes by a file, since a batch may be too long for the channel's buffer."""
        path = launch.folder / "job.json"
        path.write_text(json.dumps(job))
        self.ask({"job": str(path)})


class Standbys:
    """One waiting worker for each slot of a run. All of them open the same backend."""

    def __init__(self, choice: Choice, environments: Sequence[Mapping[str, str]]) -> None:
        self._environments = environments
        self._claimed: set[int] = set()
        with disk_errors():
            self._folder = tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)
        slots = [Slot(environment, Path(self._folder.name)) for environment in environments]
        self._workers = [CasesWorker(choice, launch) for slot in slots if (launch := slot.take())]

    @property
    def first(self) -> CasesWorker:
        return self._workers[0]

    def keep(self, count: int) -> None:
        """Stop all workers but so many."""
        while len(self._workers) > max(count, 1):
            self._workers.pop().close()

    def claim(self, launch: Launch) -> CasesWorker | None:
        """Take the waiting worker that has this launch's environment, if there is one."""
        for number, (worker, environment) in enumerate(zip(self._workers, self._environments, strict=False)):
            is_fitting = {**environment, "TMPDIR": ""} == {**launch.environment, "TMPDIR": ""}
            if is_fitting and number not in self._claimed and worker.child.poll() is None:
                self._claimed.add(number)
                return worker
        return None

    def close(self) -> None:
        for number, worker in enumerate(self._workers):
            if number not in self._claimed:
                worker.close()
        self._folder.cleanup()
