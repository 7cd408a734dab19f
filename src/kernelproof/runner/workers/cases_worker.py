"""Open a backend and a device, and check a batch of cases on them: `python -m ... CHOICE ANSWER.json FD`."""

import functools
import gc
import importlib.metadata
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from kernelproof.errors import InputError, KernelproofError
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.plan.demands import Demands
from kernelproof.plan.solutions import Solution
from kernelproof.results.outcome import Outcome
from kernelproof.runner.workers.link import Link
from kernelproof.runner.workers.turns import Turns
from kernelproof.verify import places, wording
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.failure import FailureKind
from kernelproof.verify.launched_kernels import LaunchedKernels
from kernelproof.verify.options import GRAPH, Options, parse_requirements
from kernelproof.verify.scripts import write_script
from kernelproof.verify.symptoms import likeness, symptom
from kernelproof.verify.verdict import Verdict

TWIN = "FNUZ, run as its OCP twin"


def describe(bound: BoundBackend) -> dict[str, Any]:
    """Return what the driver must know of the backend and the device."""
    device = bound.device
    packages = {name: importlib.metadata.version(name) for name in ("numpy", "ml_dtypes", device.arrays)}
    return {
        "opened": [bound.backend.name, device.name, device.arrays],
        "target": device.target,
        "features": device.features,
        "versions": {**packages, **bound.backend.versions},
        "paths": bound.backend.paths,
        "remark": f"checking {bound}",
        "most_workers": device.most_workers(),
        "memory_bytes": device.total_bytes(),
        "free_bytes": device.free_bytes(2**63),
    }


def judge(
    link: Link,
    bound: BoundBackend,
    problem: Problem,
    options: Options,
    *,
    built_in: bool,
    launched: LaunchedKernels | None = None,
) -> tuple[Verdict, dict[str, Any]]:
    """Check one case. The result is its verdict, and the fields of the test's last message."""
    try:
        declared = problem.declaring(options.declare.split())
        verdict = bound.check(
            declared,
            options,
            if_claimed=built_in,
            announce=link.announce_cause,
            advance=link.advance,
            launched=launched,
        )
    except KernelproofError as error:
        # A reference may refuse the sizes that a search has drawn, as a kernel may.
        is_refusal = launched is not None and isinstance(error, InputError)
        verdict = Verdict(str(problem), Outcome.UNSUPPORTED if is_refusal else Outcome.NOT_RUN, str(error))
    message = _message(bound, problem, verdict, built_in=built_in)
    right = verdict.findings.right_variants
    if verdict.passed and options.solutions:
        counts = [f"variants checked: {len(right):,}"]
        if refused := verdict.findings.refused_variants:
            counts.append(f"variants that refused the problem: {refused:,}")
        message["reason"] = _joined(*counts, message["reason"])
    if options.solutions:
        wrong = {each.variant: wording.cause(each) or wording.own_reason(each) for each in verdict.findings.failures}
        if any(variants := wrong | dict.fromkeys(right, "")):
            message["variants"] = variants
    return verdict, message


def _judge_case(
    link: Link, bound: BoundBackend, problem: Problem, case_id: str, options: Options, *, built_in: bool
) -> tuple[Verdict, dict[str, Any]]:
    """Check a listed case, with what its id demands and on the library's kernel that its id names.

    A backend of another library picks its own kernel, and the reason says so.
    """
    solution, demands = Solution.of(case_id), Demands.of(case_id)
    if GRAPH in demands.require and not bound.device.is_gpu:
        verdict = Verdict(str(problem), Outcome.UNSUPPORTED, "the case requires graph, and only a GPU has graphs")
        return verdict, _message(bound, problem, verdict, built_in=built_in)
    options = _with_demands(options, demands)
    if solution and solution.belongs_to(bound.backend.name):
        if not bound.backend.variant_named:
            reason = f"this backend cannot select {solution}"
        elif options.variant in ("", solution.variant):
            return judge(link, bound, problem, replace(options, variant=solution.variant), built_in=built_in)
        else:
            reason = f"the case asks for {solution}, and --variant for {options.variant}; leave one of them out"
        verdict = Verdict(str(problem), Outcome.UNSUPPORTED, reason)
        return verdict, _message(bound, problem, verdict, built_in=built_in)
    verdict, message = judge(link, bound, problem, options, built_in=built_in)
    if solution and verdict.outcome in (Outcome.PASSED, Outcome.FAILED):
        remark = f"another kernel was checked, not {solution}"
        message["reason"] = _joined(message["reason"], remark)
    return verdict, message


def _with_demands(options: Options, demands: Demands) -> Options:
    """Return the run's options, made at least as thorough as a case demands."""
    counts = (options.solutions, demands.solutions)
    return replace(
        options,
        solutions="all" if "all" in counts else max(counts, key=lambda count: int(count or 0)),
        repeat=max(options.repeat, demands.repeat),
        require=parse_requirements([options.require, *demands.require]),
    )


def _message(bound: BoundBackend, problem: Problem, verdict: Verdict, *, built_in: bool) -> dict[str, Any]:
    """Turn a verdict into the fields of a `Judged`."""
    findings, failure = verdict.findings, verdict.findings.failure
    if verdict.passed:
        reason = _joined(f"the bound is {findings.bound}" if findings.bound else "", verdict.note)
        return {"outcome": verdict.outcome, "reason": reason, "kernel_us": findings.kernel_us}
    if verdict.outcome is Outcome.UNSUPPORTED and built_in:
        return {"outcome": Outcome.SKIPPED, "reason": verdict.reason}
    if failure is None:
        return {"outcome": verdict.outcome, "reason": verdict.reason}
    # A new process takes seconds to start. Wrong values do the next case no harm, and nor does a library's error.
    is_harmless = failure.wrong_output is not None or bound.backend.arrays is not None
    return {
        "outcome": verdict.outcome,
        "reason": _joined(verdict.reason, verdict.cause),
        "detail": str(verdict),
        "symptom": symptom(problem, verdict),
        "declaration": findings.declaration,
        "picture": msgspec.to_builtins(places.picture(failure.mismatches)) if failure.mismatches else None,
        "ran": failure.kind is not FailureKind.BAD_SIGNATURE,
        "clean": is_harmless and not failure.illegal_writes and bound.device.is_usable(),
    }


def _joined(*parts: str | None) -> str:
    return "; ".join(filter(None, parts))


def run_batch(bound: BoundBackend, fd: int, job: dict[str, Any]) -> None:
    """Check the job's cases in order, until the supervisor shortens the batch or the device is lost."""
    link = Link(fd, len(job["cases"]))
    options, device = Options(**job["options"]), bound.device
    turns = Turns(link, device, job["folder"])
    link.send("ready")
    for number, (name, built_in) in enumerate(job["cases"]):
        if number >= link.count():
            break
        # A case from a file, whose id has a `#`, runs in the OCP format if the backend lacks its FNUZ one.
        is_twin = bound.backend.lacks_fnuz and "#" in name and "fnuz" in name.partition("#")[0]
        problem = parse_problem(name.replace("fnuz", "") if is_twin else name)
        with turns.for_case(problem):
            link.start(name)
            verdict, message = _judge_case(link, bound, problem, name, options, built_in=built_in)
            if is_twin:
                message["reason"] = _joined(TWIN, message["reason"])
            link.end(name, **message)
        if verdict.outcome is Outcome.FAILED and not device.is_usable():
            link.send("done")  # A fresh process takes the rest.
            os._exit(0)  # Destructors may abort on a lost GPU.
    link.send("done")


def serve(bound: BoundBackend, fd: int, job: dict[str, Any]) -> None:
    """Answer each `Question` of a `Prober`."""
    link, given = Link(fd, 0), Options(**job["options"])
    turns = Turns(link, bound.device, job["folder"])
    launched = functools.cache(lambda: LaunchedKernels(bound.device))  # Only a search needs it.
    link.send("ready")
    for question in link.questions():
        name, declared = question["id"], f"{given.declare} {question['declare']}".strip()
        options = replace(given, declare=declared, repeat=max(given.repeat, question["repeat"]))
        options, problem = _with_demands(options, Demands.of(name)), parse_problem(name)
        if question["script"]:  # A first version is written now, in case the check never ends.
            Path(question["script"]).write_text(write_script(bound, problem, options, None))
        with turns.for_case(problem, has_room=bool(question["reserved_bytes"])):
            link.start(name)
            if question["is_drawn"]:
                verdict, message = _judge_drawn(link, bound, problem, options, launched())
            else:
                verdict, message = _judge_simpler(link, bound, problem, options, question["script"])
            # A kernel that raises, or writes into our guard bands, has done the process no harm.
            message["clean"] = verdict.passed or verdict.outcome is Outcome.UNSUPPORTED or bound.device.is_usable()
        link.end(name, **message)  # By now the check's memory is free for the next one.
        if not message["clean"]:
            os._exit(0)  # Destructors may abort on a lost GPU.


def _judge_drawn(
    link: Link, bound: BoundBackend, problem: Problem, options: Options, launched: LaunchedKernels
) -> tuple[Verdict, dict[str, Any]]:
    """Check a problem that a search has drawn, and note which kernels it launched."""
    verdict, message = judge(link, bound, problem, options, built_in=True, launched=launched)
    if (failure := verdict.findings.failure) and failure.kind is FailureKind.INCONCLUSIVE:
        message = {"outcome": Outcome.SKIPPED, "reason": verdict.reason}  # It says nothing of the kernel.
    if verdict.outcome is Outcome.UNSUPPORTED:
        message["not_taken"] = bound.arguments_not_taken(problem)
    return verdict, {**message, "kernels": launched.take()}


def _judge_simpler(
    link: Link, bound: BoundBackend, problem: Problem, options: Options, script: str
) -> tuple[Verdict, dict[str, Any]]:
    """Check a problem for `shrink`, whose symptom must not depend on the sizes."""
    verdict, message = judge(link, bound, problem, options, built_in=False)
    if script and not verdict.passed:
        Path(script).write_text(write_script(bound, problem, options, verdict))
    return verdict, {**message, "symptom": likeness(verdict)}


def _open_backend(choice: list[str | None]) -> BoundBackend:
    """Open the backend with the garbage collector off.

    Importing torch makes a great many objects that live to the end, and not walking them saves a third of a start.
    """
    gc.disable()
    try:
        return BoundBackend.choose(*choice)
    finally:
        gc.freeze()
        gc.enable()


def _receive_job(fd: int) -> dict[str, Any] | None:
    """Wait for the first line of the channel, and leave all that follows it there. None if the run is over."""
    with open(fd, "rb", buffering=0, closefd=False) as channel:
        line = channel.readline()
    return json.loads(Path(json.loads(line)["job"]).read_text()) if line else None


def _answer(path: Path, answer: dict[str, Any]) -> None:
    """Write the answer whole or not at all, since the driver polls for it."""
    unfinished = path.with_suffix(".part")
    unfinished.write_text(json.dumps(answer))
    unfinished.replace(path)


def main() -> None:
    choice, answer_path, fd = json.loads(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3])
    try:
        bound = _open_backend(choice)
        description = describe(bound)
    except KernelproofError as error:
        _answer(answer_path, {"error": str(error), "bad_input": isinstance(error, InputError)})
        sys.exit(str(error))
    _answer(answer_path, description)
    if (job := _receive_job(fd)) is None:
        return
    if description["opened"] != job["choice"]:  # This worker found no GPU, say, where the first one did.
        bound = _open_backend(job["choice"])
    if "cases" in job:
        run_batch(bound, fd, job)
    else:
        serve(bound, fd, job)


if __name__ == "__main__":
    main()
