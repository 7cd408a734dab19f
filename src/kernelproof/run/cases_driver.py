"""Kernel cases. The backend and the device are only ever touched in a worker."""

import dataclasses
import json
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError, SetupError
from kernelproof.plan.case import Case
from kernelproof.results.outcome import Outcome
from kernelproof.run.channel import ChannelSession
from kernelproof.run.child import Child
from kernelproof.run.driver import Driver, Judged, Listing, Place, Session, finish_listing, split

_HANDS = 64  # Runs of cases, of about equal cost, that each worker is dealt.
_SHARED = re.compile(r"(?<=[:,])(?:k|dtype)=\w+")
_LENGTH = re.compile(r"[:,]k=(\d+)")
_FIXED_COST = 1000  # What any check costs the host, in terms of K.
_MOST_COST = 64 * _FIXED_COST  # Or one very long case would leave all the others in one run.


@dataclass
class CasesDriver(Driver):
    name: str
    cases: Mapping[str, Case]
    lane: dict[str, str | None]  # backend, device and arrays. Listing fills in what the user left open.
    options: Mapping[str, str | int]
    arrays: str | None = None  # As the user asked. Another backend may need others than this one chose.
    label: str = ""  # The suite's name, if that is not the backend's.
    needs_gpu: bool = False  # Nobody asked for the CPU, so falling back on it is an error.

    def list_tests(self, place: Place, limit_s: float) -> Listing:
        path = place.folder / "lane.json"
        answer = json.loads(finish_listing(self._spawn(place, answer=str(path)), self.name, limit_s, path))
        if "error" in answer:
            raise (InputError if answer["bad_input"] else SetupError)(answer["error"])
        if self.needs_gpu and answer["lane"]["device"] == "cpu":
            raise SetupError(
                f"there is no GPU to use, and the step would be {answer['remark']}; "
                "run it on a GPU with torch, or give it `device: cpu` or a backend"
            )
        self.lane = answer["lane"]
        self.name = self.label or answer["lane"]["backend"]
        settled = [
            Judged(id_, Outcome.UNSUPPORTED, case.unsupported) for id_, case in self.cases.items() if case.unsupported
        ]
        sources = {id_: case.source for id_, case in self.cases.items()}
        settings = {"kind": "cases", **answer["lane"], "target": answer["target"], **self.options}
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

    def _kernel_files(self) -> list[Path]:
        """The user's file, for a backend such as `kernels.py:matmul`."""
        path = Path((self.lane["backend"] or "").rpartition(":")[0]).expanduser()
        return [path] if path.suffix == ".py" and path.is_file() else []

    def deal(self, tests: Sequence[str], count: int) -> list[list[str]]:
        """Cases of one length and type share small problems. Each run of them goes to the batch that has least."""
        if count == 1 or len(tests) < count * _HANDS:
            return split(tests, count)
        costs = {test: _cost(test) for test in sorted(tests, key=_SHARED.findall)}
        run_cost = sum(costs.values()) / (count * _HANDS)
        batches, loads, taker, full = [list[str]() for _ in range(count)], [0] * count, 0, run_cost
        for test, cost in costs.items():
            if loads[taker] >= full:
                taker = loads.index(min(loads))
                full = loads[taker] + run_cost
            batches[taker].append(test)
            loads[taker] += cost
        return list(filter(None, batches))

    def start(self, batch: Sequence[str], place: Place) -> Session:
        cases = [(id_, self.cases[id_].built_in) for id_ in batch]
        return ChannelSession(lambda fd: self._spawn(place, [fd], fd=fd, cases=cases))

    def serve(self, place: Place) -> ChannelSession:
        """A worker that checks what it is asked to."""
        return ChannelSession(lambda fd: self._spawn(place, [fd], fd=fd))

    def at_base(self, base: str) -> Driver:
        return dataclasses.replace(self, lane=self.lane | {"backend": base, "arrays": self.arrays})

    def varied(self, backend: str | None, options: Mapping[str, str | int | None]) -> Driver:
        given = {name: value for name, value in options.items() if value}
        if "declare" in given:
            given["declare"] = f"{self.options.get('declare', '')} {given['declare']}".strip()
        driver = dataclasses.replace(self, options={**self.options, **given}) if given else self
        return driver.at_base(backend) if backend else driver

    def _spawn(self, place: Place, pass_fds: Sequence[int] = (), **job: object) -> Child:
        path = place.folder / "job.json"
        shared = {"folder": str(place.folder.parent)}  # The workers of one run find each other's locks there.
        path.write_text(json.dumps({"lane": self.lane, "options": self.options, **shared, **job}))
        command = [
            sys.executable,
            "-u",
            "-P",
            "-X",
            "faulthandler",
            "-m",
            "kernelproof.run.workers.cases_worker",
            str(path),
        ]
        return Child(command, place.environment, None, pass_fds)


def _cost(test: str) -> int:
    length = _LENGTH.search(test)
    return min(_FIXED_COST + (int(length[1]) if length else 0), _MOST_COST)
