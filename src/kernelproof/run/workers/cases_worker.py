"""Open a backend and a device, and check a batch of cases on them: `python -m ... JOB.json`."""

import contextlib
import gc
import importlib.metadata
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from kernelproof.errors import InputError, KernelproofError
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.plan.solutions import Solution
from kernelproof.results.outcome import Outcome
from kernelproof.run.sharing import WORKERS
from kernelproof.run.workers.link import GPU_LOCK, Link
from kernelproof.verify.calling import MISMATCH
from kernelproof.verify.lane import Lane
from kernelproof.verify.options import Options
from kernelproof.verify.rig import bytes_needed
from kernelproof.verify.scripts import write_script
from kernelproof.verify.symptoms import likeness, symptom
from kernelproof.verify.verdict import Verdict

TWIN = "FNUZ, run as its OCP twin"


def describe(lane: Lane) -> dict[str, Any]:
    device = lane.device
    return {
        "lane": {"backend": lane.backend.name, "device": device.name, "arrays": device.arrays},
        "target": device.target,
        "features": device.features,
        "versions": {name: importlib.metadata.version(name) for name in ("numpy", "ml_dtypes", device.arrays)},
        "remark": f"checking {lane}",
    }


def judge(lane: Lane, problem: Problem, options: Options, *, built_in: bool) -> tuple[Verdict, dict[str, Any]]:
    """With the fields of the test's last message."""
    try:
        verdict = lane.check(problem.declaring(options.declare.split()), options, if_claimed=built_in)
    except KernelproofError as error:
        verdict = Verdict(str(problem), Outcome.NOT_RUN, str(error))
    message = _message(lane, problem, verdict, built_in=built_in)
    if verdict.passed and options.solutions:
        message["reason"] = "; ".join(filter(None, (f"variants checked: {len(verdict._right):,}", message["reason"])))
    if options.solutions and any((*verdict._right, *verdict._wrong)):
        wrong = {each._variant: each.cause or each.reason for each in verdict._wrong}
        message["variants"] = wrong | dict.fromkeys(verdict._right, "")
    return verdict, message


def _judge_solution(
    lane: Lane, problem: Problem, solution: Solution | None, options: Options, *, built_in: bool
) -> tuple[Verdict, dict[str, Any]]:
    """Like `judge`, for a case that may ask for one kernel of a library. Every backend picks its own."""
    if solution and solution.belongs_to(lane.backend.name):
        verdict = Verdict(str(problem), Outcome.UNSUPPORTED, f"this backend cannot select {solution}")
        return verdict, _message(lane, problem, verdict, built_in=built_in)
    verdict, message = judge(lane, problem, options, built_in=built_in)
    if solution and verdict.outcome in (Outcome.PASSED, Outcome.FAILED):
        remark = f"another kernel was checked, not {solution}"
        message["reason"] = "; ".join(filter(None, (message["reason"], remark)))
    return verdict, message


def _message(lane: Lane, problem: Problem, verdict: Verdict, *, built_in: bool) -> dict[str, Any]:
    if verdict.passed:
        bounds = [f"the bound is {text}" for label, text in verdict._details if label == "bound"]
        reason = "; ".join(filter(None, (*bounds, verdict.note)))
        return {"outcome": verdict.outcome, "reason": reason, "kernel_us": verdict._kernel_us}
    if verdict.outcome is Outcome.UNSUPPORTED and built_in:
        return {"outcome": Outcome.SKIPPED, "reason": verdict.reason}
    if verdict.outcome in (Outcome.UNSUPPORTED, Outcome.OOM, Outcome.NOT_RUN):
        return {"outcome": verdict.outcome, "reason": verdict.reason}
    return {
        "outcome": verdict.outcome,
        "reason": "; ".join(filter(None, (verdict.reason, verdict.cause))),
        "detail": str(verdict),
        "symptom": symptom(problem, verdict),
        "picture": msgspec.to_builtins(verdict._picture),
        "ran": not (verdict.cause or "").startswith(MISMATCH),
        # A new process takes seconds to start, and wrong values alone do the next case no harm.
        "clean": bool(verdict.wrong) and not verdict._trespassed and lane.device.is_usable(),
    }


def _ocp_twin(problem: Problem) -> Problem:
    return parse_problem(name.replace("fnuz", "")) if "fnuz" in (name := str(problem)) else problem


def run_batch(lane: Lane, job: dict[str, Any]) -> None:
    link, options, device = Link(job["fd"], len(job["cases"])), Options(**job["options"]), lane.device
    workers, folder = int(os.environ.get(WORKERS, 1)), job["folder"]
    free_bytes = device.free_bytes(2**63) if workers > 1 else None

    @contextlib.contextmanager
    def room(needed: int) -> Iterator[None]:
        """Workers share half of the memory. Beside them one case may take a quarter; a larger one runs alone."""
        if free_bytes is None:
            yield
            return
        share_bytes, is_alone = free_bytes // (2 * workers), needed > free_bytes // 4
        with link.turn(f"{folder}/quarter.lock" if needed > share_bytes else None), contextlib.ExitStack() as held:
            # Through a door first, or a stream of small cases would keep a large one out for ever.
            with link.turn(f"{folder}/door.lock"):
                held.enter_context(link.turn(f"{folder}/memory.lock", shared=not is_alone))
            yield
            device.release_memory(keep_bytes=share_bytes // 4)

    link.send("ready")
    for number, (name, built_in) in enumerate(job["cases"]):
        if number >= link.count():
            break
        problem = parse_problem(name)
        with room(bytes_needed(problem)), link.turn(os.environ.get(GPU_LOCK) if device.is_gpu else None):
            link.start(name)
            twin = _ocp_twin(problem) if lane.backend.lacks_fnuz and "#" in name else problem
            verdict, message = _judge_solution(lane, twin, Solution.of(name), options, built_in=built_in)
            if twin != problem:
                message["reason"] = "; ".join(filter(None, (TWIN, message["reason"])))
            link.end(name, **message)
        if verdict.outcome is Outcome.FAILED and not device.is_usable():
            link.send("done")  # A fresh process takes the rest.
            os._exit(0)  # Destructors may abort on a lost GPU.
    link.send("done")


def serve(lane: Lane, job: dict[str, Any]) -> None:
    link, options = Link(job["fd"], 0), Options(**job["options"])
    for question in link.questions():
        problem, script = parse_problem(question["id"]), question["script"]
        if script:  # In case the check never ends.
            Path(script).write_text(write_script(lane, problem, options, None))
        link.start(question["id"])
        verdict, message = judge(lane, problem, options, built_in=False)
        if script and not verdict.passed:
            Path(script).write_text(write_script(lane, problem, options, verdict))
        # A kernel that raises, or writes into our guard bands, has done the process no harm either.
        message.update(symptom=likeness(verdict), clean=lane.device.is_usable())
        link.end(question["id"], **message)


def _open_lane(job: dict[str, Any]) -> Lane:
    """Importing torch makes a great many objects that live to the end. Not walking them saves a third of a start."""
    gc.disable()
    try:
        return Lane.choose(**job["lane"])
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    if "answer" not in job:
        (run_batch if "cases" in job else serve)(_open_lane(job), job)
        return
    try:
        answer = describe(_open_lane(job))
    except KernelproofError as error:
        answer = {"error": str(error), "bad_input": isinstance(error, InputError)}
    Path(job["answer"]).write_text(json.dumps(answer))


if __name__ == "__main__":
    main()
