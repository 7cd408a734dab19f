"""`kernelproof shrink`: the simplest problem that fails as a given one does, and a script that shows it."""

import contextlib
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from kernelproof.errors import InputError, SetupError, note
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.plan import simpler
from kernelproof.plan.demands import Demands
from kernelproof.plan.solutions import Solution
from kernelproof.processes import Child, no_strays
from kernelproof.report.status_line import StatusLine
from kernelproof.results.findings import Shrunk
from kernelproof.results.outcome import TRIAGED, Outcome
from kernelproof.runner.batch import Limits
from kernelproof.runner.driver import TICK_S, Judged
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.listed import list_suite
from kernelproof.runner.prober import Prober, Question
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.standby import Choice
from kernelproof.runner.suites import require_kernel

_TILE, _CHEAP = 256, 1 << 16  # Each size is also tried as whole tiles, if that gives few elements.
_DECLARED = {*DECLARATIONS, "acc"}
_TYPES = ("f32", "f16", "bf16")


@dataclass(frozen=True, slots=True)
class ShrinkJob:
    """A failing problem, and how it is checked."""

    line: str
    choice: Choice
    options: Mapping[str, str | int | bool]
    script: str  # The file to write.
    limit_s: float  # For one check.
    budget_s: float  # For starting further ones.


def shrink(job: ShrinkJob) -> Shrunk:
    line, choice, options, out = job.line, job.choice, job.options, Path(job.script)
    given = parse_problem(line)
    require_kernel(line, [choice.backend])
    if (solution := Solution.of(line)) and solution.belongs_to(choice.backend or "") and not options.get("variant"):
        options = {**options, "variant": solution.variant}
    demands = Demands.of(line)
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--script {out}: give a file in a folder that exists")
    if out.exists():
        raise InputError(f"{out} exists already; remove it, or give another file with --script")
    with contextlib.ExitStack() as stack:
        with disk_errors():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-")))
        stack.enter_context(no_strays())
        driver, slot = CasesDriver("the backend", {}, choice, options, choice.arrays), Slot(os.environ, folder)
        note(list_suite(driver, slot, Limits(job.limit_s)).listing.remark)
        prober = stack.enter_context(contextlib.closing(Prober(driver, slot, Limits(job.limit_s))))
        status = stack.enter_context(contextlib.closing(StatusLine()))

        def check(problem: str, script: Path | None = None) -> Judged:
            return prober.check(Question(demands.added_to(problem), script=str(script or "")))

        def check_with_progress(problem: str) -> Judged:
            status.show(lambda: f"{len(search.seen):,} checks; the simplest that fails so far is {search.best}")
            return check(problem)

        first = check(str(given))
        if first.outcome not in TRIAGED:
            why = "give --repeat if it fails only at times" if first.outcome is Outcome.PASSED else first.reason
            raise SetupError(f"there is nothing to shrink, as the outcome of {given} is {first.outcome}; {why}")
        search = _Search(given, first, check_with_progress, time.monotonic() + job.budget_s)
        search.run()
        matters, irrelevant = search.factors(given)
        check(str(search.best), draft := folder / "script.py")
        prober.close()
        if not draft.exists():
            raise SetupError(f"no script could be written for {search.best}; raise --timeout")
        try:
            shutil.copyfile(draft, out)
        except OSError as error:
            raise SetupError(f"--script {out}: {error.strerror}; give another file") from error
        shows, output = _run_script(out, first.outcome, job.limit_s)
    return Shrunk(
        str(given),
        str(search.best),
        search.verdict.detail,
        matters,
        irrelevant,
        len(search.seen) + 1,
        search.in_time,
        str(out),
        shows,
        output,
    )


def _run_script(script: Path, outcome: Outcome, limit_s: float) -> tuple[bool, str]:
    with contextlib.closing(Child([sys.executable, "-P", str(script.absolute())], os.environ, None)) as child:
        deadline = time.monotonic() + limit_s + (10 if outcome is Outcome.TIMEOUT else 600)
        while (code := child.poll()) is None and time.monotonic() < deadline:
            child.read()
            time.sleep(TICK_S)
        child.read()
        output = child.take_output()
    # An exception in the script's own lines is no sign of the fault.
    raised_elsewhere = "Traceback" in output and not re.search(
        r"got = kernel\(|\.synchronize\(|got\.shape\), str", output
    )
    return (code is None) if outcome is Outcome.TIMEOUT else bool(code) and not raised_elsewhere, output


@dataclass
class _Search:
    best: Problem
    verdict: Judged
    check: Callable[[str], Judged]
    deadline: float
    seen: dict[str, Judged] = field(default_factory=dict)
    in_time: bool = True

    def run(self) -> None:
        before = None
        while before != self.best:
            before = self.best
            for key in self.best.fields():
                self._take(simpler.changed(self.best, {key: None}) if self._is_optional(key) else None)
            while any(map(self._take, simpler.leaps(self.best))):
                pass
            for key in sorted(simpler.size_keys(self.best), key=lambda key: -max(simpler.sizes_of(self.best, key))):
                for axis in range(len(simpler.sizes_of(self.best, key))):
                    self._reduce(key, axis)

    def factors(self, given: Problem) -> tuple[dict[str, str], list[str]]:
        fields, matters = self.best.fields(), {}
        irrelevant = [f"{key}={value}" for key, value in given.fields().items() if key not in fields]
        for key, value in fields.items():
            effects: dict[str, list[str]] = {}
            for other in self._neighbours(key):
                if (verdict := self._verdict(other)) and other:
                    effects.setdefault(self._effect(verdict), []).append(other.fields(defaults=True).get(key, "none"))
            if set(effects) - {"fails too"}:
                matters[f"{key}={value}"] = "; ".join(
                    f"{effect} with {', '.join(values)}" for effect, values in effects.items()
                )
            elif effects:
                irrelevant.append(key)
        return matters, irrelevant

    def _neighbours(self, key: str) -> Iterator[Problem | None]:
        best = self.best
        if key == "dtype":
            yield from (simpler.changed(best, {key: each}) for each in _TYPES)
        elif key in simpler.size_keys(best):
            for axis, size in enumerate(simpler.sizes_of(best, key)):
                below = (simpler.resized(best, key, axis, each) for each in range(size - 1, max(size - 65, 0), -1))
                if nearest := next(filter(None, below), None):
                    yield nearest
                elif self._is_optional(key):
                    yield simpler.changed(best, {key: None})
                whole = simpler.resized(best, key, axis, -(-size // _TILE) * _TILE)
                yield whole if whole and _elements(whole) <= max(_elements(best) * 2, _CHEAP) else None
        elif key not in _DECLARED:
            yield simpler.changed(best, {key: None})

    def _effect(self, verdict: Judged) -> str:
        if verdict.outcome in TRIAGED:
            return "fails too" if verdict.symptom == self.verdict.symptom else "fails in another way"
        return "passes" if verdict.outcome is Outcome.PASSED else f"is {verdict.outcome}"

    def _is_optional(self, key: str) -> bool:
        """Leaving out a size could make it larger, and without a declaration a kernel may fail for that alone."""
        simple = None if key in _DECLARED else simpler.changed(self.best, {key: None})
        return simple is not None and _elements(simple) <= _elements(self.best)

    def _reduce(self, key: str, axis: int) -> None:
        """The first of the likely sizes that fails, and then a bisection down to the last that did not."""
        start, low = self.best, 0
        if axis >= len(sizes := simpler.sizes_of(start, key)):
            return
        high = sizes[axis]
        for size in simpler.smaller_sizes(high):
            if self._take(simpler.resized(start, key, axis, size)):
                high = size
                break
            low = size
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._take(simpler.resized(start, key, axis, middle)) else (middle, high)

    def _take(self, problem: Problem | None) -> bool:
        verdict = self._verdict(problem)
        if not (problem and verdict and self._effect(verdict) == "fails too"):
            return False
        self.best, self.verdict = problem, verdict
        return True

    def _verdict(self, problem: Problem | None) -> Judged | None:
        if problem and str(problem) not in self.seen:
            self.in_time = time.monotonic() < self.deadline
            if self.in_time:
                self.seen[str(problem)] = self.check(str(problem))
        return self.seen.get(str(problem))


def _elements(problem: Problem) -> int:
    return sum(each.size for each in (*problem.inputs, *problem.outputs) if each.name in problem.positional)
