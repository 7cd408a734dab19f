"""`kernelproof run`: plan the cases, choose where they run, check them and record what came of it."""

import datetime
import importlib.metadata
import platform
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path

import kernelproof
from kernelproof.backends import load_backend
from kernelproof.devices import open_device
from kernelproof.errors import InputError, SetupError
from kernelproof.plan.case import Case
from kernelproof.plan.inputs import make_plan
from kernelproof.report.console import LiveReport
from kernelproof.results.journal import Journal, RunHeader, Suite, digest
from kernelproof.results.outcome import UNCHECKED, ExitCode, Outcome, Result, exit_code
from kernelproof.run.cases import Lane
from kernelproof.targets.detect import why_no_gpu
from kernelproof.verify.calling import Options


def note(text: str) -> None:
    print(text, file=sys.stderr)


def select_cases(inputs: Sequence[str], keyword: str | None) -> list[Case]:
    if not inputs:
        raise InputError("there is nothing to check; give a problem, a file or a suite, as in: kernelproof run smoke")
    plan = make_plan(inputs, keyword)
    if not plan.cases:
        raise SetupError(f"no case's id contains {keyword!r}; `kernelproof list` without -k shows the ids")
    if plan.repeats:
        note(
            f"{plan.repeats:,} of the {plan.repeats + len(plan.cases):,} cases repeat an earlier one, and are left out"
        )
    return plan.cases


def choose_lanes(backends: Sequence[str], device: str | None, arrays: str | None, options: Options) -> list[Lane]:
    """Whatever the user leaves open, take the GPU if there is one."""
    if arrays:
        open_device(
            "cpu", "numpy" if arrays == "torch" else arrays
        )  # Refuses a mistyped kind that a backend would hide.
    if not backends:
        on_cpu = device == "cpu" if device else arrays == "numpy" or why_no_gpu() is not None
        backends = ["numpy" if on_cpu and arrays != "torch" else "torch"]
    lanes = []
    for backend in map(load_backend, dict.fromkeys(backends)):
        kind = backend.arrays or arrays
        remark = why_no_gpu() if device is None and arrays != "numpy" else None
        lane = Lane(backend, open_device(device or ("cpu" if kind == "numpy" or remark else "cuda"), kind), options)
        place = f"{lane.device.name} ({lane.device.target})" if lane.device.is_gpu else "the CPU"
        note(f"checking {backend.name} on {place}" + (f" ({remark})" if remark else ""))
        lanes.append(lane)
    return lanes


def run_cases(cases: Sequence[Case], lanes: Sequence[Lane], out: Path | None, allowed: Collection[Outcome]) -> ExitCode:
    started = time.perf_counter()
    journal = Journal(out, _header(cases, lanes)) if out else None
    interrupted, idle = False, {lane.backend.name for lane in lanes}
    with LiveReport(len(cases) * len(lanes), name_suites=len(lanes) > 1) as report:
        for lane in lanes:
            for case in cases:
                try:
                    result = None if interrupted else lane.run(case)
                except KeyboardInterrupt:
                    interrupted, result = True, None
                if result is None:
                    result = Result(
                        lane.backend.name, case.id, Outcome.NOT_RUN, "the run was interrupted", source=case.source
                    )
                    report.counts[Outcome.NOT_RUN] += 1
                if result.outcome not in UNCHECKED:
                    idle.discard(result.suite)
                if journal:
                    journal.append(result)
                if not interrupted:
                    report.add(result)
    code = exit_code(report.counts, allowed) or (ExitCode.NOTHING_RUN if idle else ExitCode.GOOD)
    report.finish(time.perf_counter() - started, good=code is ExitCode.GOOD)
    if code is ExitCode.NOTHING_RUN:
        note(f"no case was checked through {', '.join(sorted(idle))}, which is not a pass")
    return code


def _header(cases: Sequence[Case], lanes: Sequence[Lane]) -> RunHeader:
    cases_digest = digest(case.id for case in cases)
    suites = [
        Suite(
            lane.backend.name,
            len(cases),
            cases_digest,
            {
                "device": lane.device.name,
                "arrays": lane.device.arrays,
                "target": lane.device.target,
                **asdict(lane.options),
            },
        )
        for lane in lanes
    ]
    libraries = dict.fromkeys(["numpy", "ml_dtypes", *(lane.device.arrays for lane in lanes)])
    return RunHeader(
        started=datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        target=max((lane.device for lane in lanes), key=lambda device: device.is_gpu).target,
        versions={"kernelproof": kernelproof.__version__, "python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in libraries},
        seed=lanes[0].options.seed,
        plan_digest=digest(f"{suite.name} {suite.plan_digest}" for suite in suites),
        suites=suites,
    )
