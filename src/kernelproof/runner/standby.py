"""Workers for kernel cases that start before they have a batch, so that loading torch overlaps with listing."""

import json
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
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
    """One waiting worker for each slot of a run. All of them open the same backend.

    With `refills`, a new worker starts as soon as one is taken. It is then ready when its slot needs another process,
    which is after a crash, and for each group of cases that the rules set apart.
    """

    def __init__(self, choice: Choice, environments: Sequence[Mapping[str, str]], *, refills: bool = False) -> None:
        self._choice, self._refills = choice, refills
        self._waiting: dict[CasesWorker, Mapping[str, str]] = {}
        with disk_errors():
            self._folder = tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)
        for environment in environments:
            self._start(environment)
        self.first = next(iter(self._waiting))  # Its description stays at hand after it has been claimed.

    def keep(self, count: int) -> None:
        """Stop all workers but so many."""
        while len(self._waiting) > max(count, 1):
            worker, _ = self._waiting.popitem()
            worker.close()

    def claim(self, launch: Launch) -> CasesWorker | None:
        """Take the waiting worker that has this launch's environment, if there is one and it is alive."""
        wanted = {**launch.environment, "TMPDIR": ""}
        worker = next((each for each, its in self._waiting.items() if {**its, "TMPDIR": ""} == wanted), None)
        if worker is None:
            return None
        environment = self._waiting.pop(worker)
        if self._refills:
            with suppress(SetupError):  # The run can do without a reserve.
                self._start(environment)
        if worker.child.poll() is not None:
            worker.close()
            return None
        return worker

    def close(self) -> None:
        for worker in self._waiting:  # A process takes a while to give up its GPU, so all of them do that at once.
            worker.child.kill()
        for worker in self._waiting:
            worker.close()
        self._folder.cleanup()

    def _start(self, environment: Mapping[str, str]) -> None:
        launch = Slot(environment, Path(self._folder.name)).take()
        assert launch is not None  # Only a slot that takes the GPU's lock can be refused.
        self._waiting[CasesWorker(self._choice, launch)] = environment
