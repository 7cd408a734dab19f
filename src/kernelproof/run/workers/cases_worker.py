"""Open a backend and a device, and check a batch of cases on them: `python -m ... JOB.json`."""

import contextlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernelproof.backends import load_backend
from kernelproof.backends.base import Backend
from kernelproof.devices import open_device
from kernelproof.devices.base import Device
from kernelproof.errors import InputError, KernelproofError, SetupError, Unsupported
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.results.outcome import Outcome
from kernelproof.run.sharing import WORKERS
from kernelproof.run.workers.link import GPU_LOCK, Link
from kernelproof.targets.detect import has_gpu_driver
from kernelproof.verify.calling import MISMATCH, Caller, Options
from kernelproof.verify.check import check_problem
from kernelproof.verify.rig import bytes_needed


@dataclass(frozen=True, slots=True)
class Lane:
    backend: Backend
    device: Device
    remark: str = ""  # Why it is not on a GPU.

    @classmethod
    def choose(cls, backend: str | None, device: str | None, arrays: str | None) -> "Lane":
        """Whatever the user leaves open, take the GPU if there is one."""
        loaded = load_backend(backend) if backend else None
        if loaded and loaded.arrays and arrays not in (None, loaded.arrays):
            raise InputError(f"--arrays {arrays} does not go with the backend {backend}; leave it out")
        arrays = (loaded and loaded.arrays) or arrays
        remark = ""
        if device is None and arrays != "numpy":
            try:
                device, remark = (open_device("cuda").name, "") if has_gpu_driver() else (None, "no GPU found")
            except SetupError as error:
                remark = str(error).partition(";")[0]
        opened = open_device(device or "cpu", arrays)
        return cls(loaded or load_backend(opened.arrays), opened, remark)

    def describe(self) -> dict[str, Any]:
        device = self.device
        place = f"{device.name} ({device.target})" if device.is_gpu else "the CPU"
        return {
            "lane": {"backend": self.backend.name, "device": device.name, "arrays": device.arrays},
            "target": device.target,
            "features": device.features,
            "versions": {name: importlib.metadata.version(name) for name in ("numpy", "ml_dtypes", device.arrays)},
            "remark": f"checking {self.backend.name} on {place}" + (f" ({self.remark})" if self.remark else ""),
        }

    def check(self, problem: Problem, options: Options, *, built_in: bool) -> dict[str, Any]:
        """The fields of the test's last message."""
        unsupported = Outcome.SKIPPED if built_in else Outcome.UNSUPPORTED
        try:
            kernel = self.backend.kernel_for(problem)
            if built_in and (reason := Caller(kernel, problem).unclaimed()):
                raise Unsupported(reason)
            verdict = check_problem(kernel, problem, self.device, options, self.backend.name)
        except Unsupported as error:
            return {"outcome": unsupported, "reason": str(error)}
        except SetupError as error:
            return {"outcome": Outcome.NOT_RUN, "reason": str(error)}
        if verdict.outcome is Outcome.UNSUPPORTED:
            return {"outcome": unsupported, "reason": verdict.reason}
        if verdict.outcome in (Outcome.PASSED, Outcome.OOM):
            return {"outcome": verdict.outcome, "reason": (verdict.note or "") if verdict.passed else verdict.reason}
        return {
            "outcome": verdict.outcome,
            "reason": "; ".join(filter(None, (verdict.reason, verdict.cause))),
            "detail": str(verdict),
            "ran": not (verdict.cause or "").startswith(MISMATCH),
            # A new process takes seconds to start, and wrong values alone do the next case no harm.
            "clean": bool(verdict.wrong) and not verdict._trespassed and self.device.is_usable(),
        }


def run_batch(lane: Lane, job: dict[str, Any]) -> None:
    link, options, device = Link(job["fd"], len(job["cases"])), Options(**job["options"]), lane.device
    workers = int(os.environ.get(WORKERS, 1))
    share_bytes = device.free_bytes(2**63) // (2 * workers) if workers > 1 else None

    @contextlib.contextmanager
    def room(needed: int) -> Iterator[None]:
        """A case that needs more than its worker's share of memory runs alone."""
        if share_bytes is None:
            yield
            return
        with contextlib.ExitStack() as held:
            # Through a door first, or a stream of small cases would keep a large one out for ever.
            with link.turn(f"{job['folder']}/door.lock"):
                held.enter_context(link.turn(f"{job['folder']}/memory.lock", shared=needed <= share_bytes))
            yield
            device.release_memory(keep_bytes=share_bytes // 4)

    link.send("ready")
    for number, (name, built_in) in enumerate(job["cases"]):
        if number >= link.count():
            break
        problem = parse_problem(name)
        with room(bytes_needed(problem)), link.turn(os.environ.get(GPU_LOCK) if device.is_gpu else None):
            link.start(name)
            link.end(name, **lane.check(problem, options, built_in=built_in))
    link.send("done")


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    if "answer" not in job:
        run_batch(Lane.choose(**job["lane"]), job)
        return
    try:
        answer = Lane.choose(**job["lane"]).describe()
    except KernelproofError as error:
        answer = {"error": str(error), "bad_input": isinstance(error, InputError)}
    Path(job["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
