"""Unmodified pytest suites, in any interpreter."""

import dataclasses
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kernelproof.errors import InputError
from kernelproof.processes import Child
from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import shorten
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import Driver, Judged, Launch, Listing, Session, finish_listing
from kernelproof.runner.rerun import RerunCommand

_WORKER = Path(__file__).parent.parent / "workers" / "pytest_worker.py"
_REPEATED = re.compile(r" #\d+$")  # What the worker adds to an id that it has seen before.
_OF_ONE_PROCESS = re.compile(r"--(junit-?xml|cov(?![\w-])|html)")


@dataclass(frozen=True)
class PytestDriver(Driver):
    name: str
    arguments: tuple[str, ...]
    python: str = sys.executable
    cwd: Path | None = None
    # From the listing: the arguments but for those that name tests, and the path of each test file.
    _options: list[str] = field(default_factory=list, init=False, compare=False)
    _paths: dict[str, str] = field(default_factory=dict, init=False, compare=False)
    is_foreign = True

    def list_tests(self, launch: Launch, limit_s: float) -> Listing:
        path = launch.folder / "list.json"
        answer = json.loads(finish_listing(self._spawn(launch, answer=str(path)), self.name, limit_s, path))
        # A file that could not be collected, or skipped itself, stands for its tests.
        settled = {
            name or ".": Judged(name or ".", Outcome(outcome), reason, shorten(detail), ran=False)
            for name, outcome, reason, detail in answer["uncollected"]
        }
        tests = list(dict.fromkeys([*answer["tests"], *settled]))
        self._remember_for_reruns(answer, list(settled))
        build = f"{self.python} {self.cwd} {self.arguments}"
        return Listing(
            tests,
            list(settled.values()),
            settings={"kind": "pytest"},
            versions=answer["versions"],
            build=build,
            files=list(map(Path, answer["files"])),
            remark="\n".join(
                f"{self.name}: {found[0]} will cover only one process, but this suite may be run in several"
                for found in filter(None, map(_OF_ONE_PROCESS.match, self.arguments))
            ),
            marks=answer["marks"],
        )

    def start(self, batch: Sequence[str], launch: Launch) -> Session:
        return ChannelSession(lambda fd: self._spawn(launch, [fd], fd=fd, batch=batch))

    def _remember_for_reruns(self, answer: dict[str, Any], uncollected: list[str]) -> None:
        options = list(reversed(self.arguments))  # An option's value may equal a path that comes after it.
        for selector in answer["selectors"]:
            if selector in options:
                options.remove(selector)
        self._options[:] = [option for option in reversed(options) if option != "--pyargs"]
        paths = {name: Path(answer["root"], name) for name in uncollected if "::" not in name} | answer["paths"]
        here = (self.cwd or Path()).resolve()
        self._paths.update({name: os.path.relpath(path, here) for name, path in paths.items()})

    def rerun_command(self, tests: Sequence[str]) -> RerunCommand:
        selectors = []
        for test in tests:
            file, separator, rest = _REPEATED.sub("", test).partition("::")
            selectors.append(self._paths.get(file, file) + separator + rest)
        return RerunCommand([self._interpreter(), "-m", "pytest", *self._options, *selectors], self.cwd)

    def _interpreter(self) -> str:
        return str(Path(self.python).absolute()) if Path(self.python).exists() else self.python

    def at_base(self, base: str) -> Driver:
        if not Path(base).is_dir():
            raise InputError(f"--base {base}: for a pytest suite, give the folder to run the base's tests in")
        return dataclasses.replace(self, cwd=Path(base))

    def _spawn(self, launch: Launch, pass_fds: Sequence[int] = (), **job: object) -> Child:
        # Uncaptured, a test's output is still ours when its process dies.
        arguments = ["--capture=no", "-qq", *self.arguments, f"--basetemp={launch.folder / 'pytest'}"]
        path = launch.folder / "job.json"
        path.write_text(json.dumps({"arguments": arguments, **job}))
        environment = {key: value for key, value in launch.environment.items() if key != "PYTHONSAFEPATH"}
        return Child([self._interpreter(), "-u", str(_WORKER), str(path)], environment, self.cwd, pass_fds)
