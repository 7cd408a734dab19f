"""Kernel cases. The backend and the device are only ever touched in a worker."""

import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kernelproof.errors import SetupError
from kernelproof.plan.case import Case
from kernelproof.results.outcome import Outcome
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import Driver, Judged, Launch, Listing, Session, split
from kernelproof.runner.rerun import RerunCommand
from kernelproof.runner.standby import CasesWorker, Choice, Standbys
from kernelproof.verify.options import Options

_DEFAULT_OPTIONS = dataclasses.asdict(Options())
_RUNS_PER_WORKER = 64  # Cases are dealt in so many runs of about equal cost.
_SHARED = re.compile(r"(?<=[:,])(?:k|dtype)=\w+")
_LENGTH = re.compile(r"[:,]k=(\d+)")
_FIXED_COST = 1000  # What any check costs the host, in terms of K.
_MOST_COST = 64 * _FIXED_COST  # Or one very long case would leave all the others in one run.


@dataclass
class CasesDriver(Driver):
    name: str
    cases: Mapping[str, Case]
    choice: Choice  # Listing fills in what the user left open.
    options: Mapping[str, str | int]
    arrays: str | None = None  # As the user asked. Another backend may need others than this one chose.
    label: str = ""  # The suite's name, if that is not the backend's.
    needs_gpu: bool = False  # Nobody asked for the CPU, so falling back on it is an error.
    python: str = sys.executable  # The interpreter of its workers, whose torch they use.
    chip_files: Sequence[Path] = ()  # Only for its rerun commands. Its workers get them in their environment.
    standbys: Standbys | None = None  # Workers that have this backend open already, or soon will.
    description: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # A worker's, once it has been listed.

    def list_tests(self, launch: Launch, limit_s: float) -> Listing:
        answer = self.description = self._description(launch, limit_s)
        opened = Choice(*answer["opened"])
        if self.needs_gpu and opened.device == "cpu":
            raise SetupError(
                f"there is no GPU to use, and the step would be {answer['remark']}; "
                "run it on a GPU with torch, or give it `device: cpu`"
            )
        self.choice, self.name = opened, self.label or str(opened.backend)
        hipblaslt = answer["versions"].get("hipblaslt")
        settled = [
            Judged(id_, Outcome.UNSUPPORTED, reason)
            for id_, case in self.cases.items()
            if (reason := case.unsupported or (hipblaslt and case.other_build(hipblaslt)))
        ]
        sources = {id_: case.source for id_, case in self.cases.items()}
        settings = {"kind": "cases", **opened._asdict(), "target": answer["target"], **self.options}
        settings |= answer["paths"]
        return Listing(
            list(self.cases),
            settled,
            sources,
            settings,
            answer["versions"],
            answer["remark"],
            target=answer["target"] + answer["features"],
            cases=list(self.cases.values()),
            files=self._kernel_files(),
        )

    def _description(self, launch: Launch, limit_s: float) -> dict[str, Any]:
        if self.standbys is not None:
            return self.standbys.first.description(self.name, limit_s)
        with closing(CasesWorker(self.choice, launch, self.python)) as worker:
            return worker.description(self.name, limit_s)

    def _kernel_files(self) -> list[Path]:
        """Return the user's file, for a backend such as `kernels.py:matmul`."""
        path = Path((self.choice.backend or "").rpartition(":")[0]).expanduser()
        return [path] if path.suffix == ".py" and path.is_file() else []

    def deal(self, tests: Sequence[str], count: int) -> list[list[str]]:
        """Divide the cases into batches of about equal cost, keeping together those that share small problems.

        Those are the cases of one length and type. Each batch starts at another place in that order, so the workers
        of a GPU compile different kernels of the check's own at any one time, and find the others in the cache.
        """
        if count == 1 or len(tests) < count * _RUNS_PER_WORKER:
            return split(tests, count)
        on_gpu = self.choice.device not in (None, "cpu")  # There, solving a long K costs next to nothing.
        in_order = sorted(tests, key=lambda test: _SHARED.findall(test)[::-1])
        costs = {test: _FIXED_COST if on_gpu else _cost(test) for test in in_order}
        run_cost = sum(costs.values()) / (count * _RUNS_PER_WORKER)
        batches, loads, taker, full = [list[str]() for _ in range(count)], [0] * count, 0, run_cost
        for test, cost in costs.items():
            if loads[taker] >= full:
                taker = loads.index(min(loads))
                full = loads[taker] + run_cost
            batches[taker].append(test)
            loads[taker] += cost
        starts = (number * len(batch) // count for number, batch in enumerate(batches))
        return [batch[start:] + batch[:start] for batch, start in zip(batches, starts, strict=True) if batch]

    def start(self, batch: Sequence[str], launch: Launch) -> Session:
        return self._worker(launch, cases=[(id_, self.cases[id_].built_in) for id_ in batch])

    def serve(self, launch: Launch) -> ChannelSession:
        """Start a worker that has no batch, and checks what it is asked to."""
        return self._worker(launch)

    def rerun_command(self, tests: Sequence[str]) -> RerunCommand | None:
        if any(self.cases[test].unsupported for test in tests if test in self.cases):
            return None
        words = [
            "kernelproof",
            "run",
            *tests,
            "--backend",
            str(self.choice.backend),
            "--device",
            str(self.choice.device),
        ]
        if self.arrays:
            words += ["--arrays", self.arrays]
        for name, value in self.options.items():
            if name != "time" and value != _DEFAULT_OPTIONS.get(name):
                for word in str(value).split() if name in ("declare", "require") else [str(value)]:
                    words += [f"--{name}", word]
        worker_flags = [word for file in self.chip_files for word in ("--chips", str(file))]
        if self.python != sys.executable:
            worker_flags += ["--python", self.python]
        return RerunCommand(words, worker_flags=worker_flags)

    def at_base(self, base: str) -> Self:
        return dataclasses.replace(self, choice=Choice(base, self.choice.device, self.arrays), standbys=None)

    def varied(self, backend: str | None, options: Mapping[str, str | int | None]) -> Self:
        given = {name: value for name, value in options.items() if value}
        if "declare" in given:
            given["declare"] = f"{self.options.get('declare', '')} {given['declare']}".strip()
        driver = dataclasses.replace(self, options={**self.options, **given}) if given else self
        return driver.at_base(backend) if backend else driver

    def _worker(self, launch: Launch, **job: object) -> CasesWorker:
        worker = (self.standbys and self.standbys.claim(launch)) or CasesWorker(self.choice, launch, self.python)
        # The workers of one run find each other's locks in the folder above their own.
        worker.give(
            {"choice": self.choice, "options": self.options, "folder": str(launch.folder.parent), **job}, launch
        )
        return worker


def _cost(test: str) -> int:
    length = _LENGTH.search(test)
    return min(_FIXED_COST + (int(length[1]) if length else 0), _MOST_COST)
