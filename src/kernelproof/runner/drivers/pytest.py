"""Unmodified pytest suites, in any interpreter."""

import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError
from kernelproof.processes import Child
from kernelproof.results.outcome import Outcome
from kernelproof.results.phrases import shorten
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import Driver, Judged, Listing, Place, Session, finish_listing

_WORKER = Path(__file__).parent.parent / "workers" / "pytest_worker.py"
_OF_ONE_PROCESS = re.compile(r"--(junit-?xml|cov(?![\w-])|html)")


@dataclass(frozen=True)
class PytestDriver(Driver):
    name: str
    arguments: tuple[str, ...]
    python: str = sys.executable
    cwd: Path | None = None
    is_foreign = True

    def list_tests(self, place: Place, limit_s: float) -> Listing:
        path = place.folder / "list.json"
        answer = json.loads(finish_listing(self._spawn(place, answer=str(path)), self.name, limit_s, path))
        # A file that could not be collected, or skipped itself, stands for its tests.
        settled = {
            name or ".": Judged(name or ".", Outcome(outcome), reason, shorten(detail), ran=False)
            for name, outcome, reason, detail in answer["uncollected"]
        }
        tests = list(dict.fromkeys([*answer["tests"], *settled]))
        build = f"{self.python} {self.cwd} {self.arguments}"
        return Listing(
            tests,
            list(settled.values()),
            settings={"kind": "pytest"},
            versions=answer["versions"],
            build=build,
            files=list(map(Path, answer["files"])),
            remark="\n".join(
                f"{self.name}: {found[0]} sees only one of the processes that may run this suite"
                for found in filter(None, map(_OF_ONE_PROCESS.match, self.arguments))
            ),
            marks=answer["marks"],
        )

    def start(self, batch: Sequence[str], place: Place) -> Session:
        return ChannelSession(lambda fd: self._spawn(place, [fd], fd=fd, batch=batch))

    def at_base(self, base: str) -> Driver:
        if not Path(base).is_dir():
            raise InputError(f"--base {base}: for a pytest suite, give the folder to run the base's tests in")
        return dataclasses.replace(self, cwd=Path(base))

    def _spawn(self, place: Place, pass_fds: Sequence[int] = (), **job: object) -> Child:
        # Uncaptured, a test's output is still ours when its process dies.
        arguments = ["--capture=no", "-qq", *self.arguments, f"--basetemp={place.folder / 'pytest'}"]
        path = place.folder / "job.json"
        path.write_text(json.dumps({"arguments": arguments, **job}))
        python = str(Path(self.python).absolute()) if Path(self.python).exists() else self.python
        environment = {key: value for key, value in place.environment.items() if key != "PYTHONSAFEPATH"}
        return Child([python, "-u", str(_WORKER), str(path)], environment, self.cwd, pass_fds)
