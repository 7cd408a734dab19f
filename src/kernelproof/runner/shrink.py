"""`kernelproof shrink`: the simplest problem that fails as a given one does, and a script that shows it."""

import contextlib
import math
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeGuard

from kernelproof.errors import InputError, SetupError, note
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Problem
from kernelproof.plan import simpler
from kernelproof.plan.demands import Demands
from kernelproof.plan.rules.conditions import Subject
from kernelproof.plan.rules.rule import Rule, Treatment, Verb
from kernelproof.plan.solutions import Solution
from kernelproof.processes import Child, describe_exit, no_strays
from kernelproof.report.status_line import StatusLine
from kernelproof.results.findings import Shrunk
from kernelproof.results.outcome import TRIAGED, Outcome
from kernelproof.runner.batch import Limits
from kernelproof.runner.driver import Judged, wait_for
from kernelproof.runner.drivers.cases import CasesDriver
from kernelproof.runner.listed import list_suite
from kernelproof.runner.prober import Prober, Question
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.standby import Choice
from kernelproof.runner.suites import require_kernel

_TILE = 256  # Each size is also tried rounded up to whole tiles,
_FEW_ELEMENTS = 1 << 16  # if the problem then has no more elements than this, or than twice its own.
_MOST_STEPS = 64  # In the search for the nearest size that is valid.
_DECLARING_KEYS = {*DECLARATIONS, "acc"}
_OTHER_TYPES = ("f32", "f16", "bf16")
_FAILS_TOO, _PASSES = "fails too", "passes"
_PASSES_ALONE = (
    "if it fails only sometimes, give --repeat; if it fails only after other problems, the kernel keeps state between "
    "calls, and `run` on that list of problems names the culprit"
)
_KERNEL_CALLS = re.compile(r"got = kernel\(|\.synchronize\(|got\.shape\), str")  # As the script has them.


@dataclass(frozen=True, slots=True)
class ShrinkJob:
    """A failing problem, and how it is checked."""

    line: str  # The problem, as the user gave it.
    choice: Choice
    options: Mapping[str, str | int | bool]
    script: str  # The file to write.
    limit_s: float  # The time limit of one check.
    budget_s: float  # No further check starts after it.
    kept: tuple[str, ...] = ()  # The keys that keep their values.
    rules: tuple[Rule, ...] = ()  # Those in force. A failure must not shrink into one that they know.
    python: str = sys.executable  # The interpreter of the checks and of the script, whose libraries they use.


def shrink(job: ShrinkJob) -> Shrunk:
    """Simplify a problem for as long as it keeps its symptom, and write a script for the result."""
    line, choice, options, out = job.line, job.choice, job.options, Path(job.script)
    given = parse_problem(line)
    require_kernel(line, [choice.backend])
    if (solution := Solution.of(line)) and solution.belongs_to(choice.backend or "") and not options.get("variant"):
        options = {**options, "variant": solution.variant}
    demands, fixed = Demands.of(line), _values_of(job.kept, given)
    if out.is_dir() or not out.parent.is_dir():
        raise InputError(f"--script {out}: give a file in a folder that exists")
    if out.exists():
        raise InputError(f"{out} exists already; remove it, or give another file with --script")
    with contextlib.ExitStack() as stack:
        with disk_errors():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-")))
        stack.enter_context(no_strays())
        driver = CasesDriver("the backend", {}, choice, options, choice.arrays, python=job.python)
        slot = Slot(os.environ, folder)
        note(list_suite(driver, slot, Limits(job.limit_s)).listing.remark)
        prober = stack.enter_context(contextlib.closing(Prober(driver, slot, Limits(job.limit_s))))
        status = stack.enter_context(contextlib.closing(StatusLine()))

        def check(problem: str, script: Path | None = None) -> Judged:
            return prober.check(Question(demands.added_to(problem), script=str(script or "")))

        def check_with_progress(problem: str) -> Judged:
            status.show(lambda: f"{len(search.seen):,} checks; the simplest that fails so far is {search.best}")
            return _check_under(job.rules, Question(demands.added_to(problem)), prober)

        first = check(str(given))
        if first.outcome not in TRIAGED:
            why = _PASSES_ALONE if first.outcome is Outcome.PASSED else first.reason
            raise SetupError(f"there is nothing to shrink, as the outcome of {given} is {first.outcome}; {why}")
        search = _Search(given, first, fixed, check_with_progress, time.monotonic() + job.budget_s)
        search.run()
        matters, irrelevant, needs = search.factors(given)
        check(str(search.best), draft := folder / "script.py")
        prober.close()
        if not draft.exists():
            raise SetupError(f"no script could be written for {search.best}; raise --timeout")
        try:
            shutil.copyfile(draft, out)
        except OSError as error:
            raise SetupError(f"--script {out}: {error.strerror}; give another file") from error
        needs_kernelproof = b"\nfrom kernelproof" in draft.read_bytes()
        shows_it, output = _run_script(out, job.python, first.outcome, job.limit_s)
    return Shrunk(
        given=str(given),
        problem=str(search.best),
        diagnosis=search.verdict.detail,
        matters=matters,
        irrelevant=irrelevant,
        needs=needs,
        checks=len(search.seen) + 1,
        finished=search.in_time,
        script=str(out),
        script_shows_it=shows_it,
        script_needs_kernelproof=needs_kernelproof,
        script_output=output,
    )


def _check_under(rules: Sequence[Rule], question: Question, prober: Prober) -> Judged:
    """Check a simpler problem, unless a rule skips it. A failure that a rule expects is `xfailed`."""
    subject = Subject(question.id)
    treatment = Treatment(tuple(rule for rule in rules if rule.which.holds(subject)))
    if treatment.verb is Verb.SKIP:
        return Judged(question.id, Outcome.SKIPPED)
    verdict = prober.check(question)
    if verdict.outcome not in TRIAGED:
        return verdict
    is_known = treatment.verb is not None
    if not is_known and any(rule.symptoms for rule in treatment.rules):
        symptom = verdict.reason
        if verdict.outcome is Outcome.FAILED:  # Only the check of a drawn problem gives the symptom that rules name.
            symptom = prober.check(question._replace(is_drawn=True)).symptom
        is_known = treatment.knowing(symptom) is not None
    return Judged(question.id, Outcome.XFAILED) if is_known else verdict


def _values_of(keys: Sequence[str], problem: Problem) -> dict[str, str]:
    values = problem.fields(defaults=True)
    for key in keys:
        if key not in values:
            raise InputError(
                f"--keep {key}: {problem.name} has no such key; give one such as {', '.join(problem.fields())}"
            )
    return {key: values[key] for key in keys}


def _run_script(script: Path, python: str, outcome: Outcome, limit_s: float) -> tuple[bool, str]:
    """Run the script, and return whether it shows the failure, and what it printed."""
    should_hang = outcome is Outcome.TIMEOUT
    startup_s = 10 if should_hang else 600
    with contextlib.closing(Child([python, "-P", str(script.absolute())], os.environ, None)) as child:
        code = wait_for(child, startup_s + limit_s)
        child.read()
        output = child.take_output()
    if code is None or code < 0:  # It could not say so itself.
        ending = (
            f"had not ended after {startup_s + limit_s:g} s" if code is None else f"ended with {describe_exit(code)}"
        )
        output = "\n".join([*output.splitlines(), f"the script {ending}"])
    if should_hang:
        return code is None, output
    # An exception in the script's own lines is no sign of the fault.
    raised_elsewhere = "Traceback" in output and not _KERNEL_CALLS.search(output)
    return bool(code) and not raised_elsewhere, output


@dataclass
class _Search:
    """The search for a simpler problem with the same symptom."""

    best: Problem  # The simplest so far that fails as the given one does.
    verdict: Judged  # That of `best`.
    fixed: Mapping[str, str]  # The values that no step may change.
    check: Callable[[str], Judged]
    deadline: float
    seen: dict[str, Judged] = field(default_factory=dict)  # By problem.
    in_time: bool = True

    def run(self) -> None:
        """Drop keys and reduce sizes, until a whole pass changes nothing."""
        before = None
        while before != self.best:
            before = self.best
            for key in self.best.fields():
                if self._is_optional(key):
                    self._take_if_it_fails(simpler.changed(self.best, {key: None}))
            while any(map(self._take_if_it_fails, simpler.leaps(self.best))):
                pass
            for key in sorted(simpler.size_keys(self.best), key=lambda key: -max(simpler.sizes_of(self.best, key))):
                for axis in range(len(simpler.sizes_of(self.best, key))):
                    self._reduce(key, axis)

    def factors(self, given: Problem) -> tuple[dict[str, str], list[str], list[str]]:
        """Return what a change does to each key that matters, the other keys, and those whose change gives a pass."""
        fields, matters, needs = self.best.fields(), {}, []
        irrelevant = [f"{key}={value}" for key, value in given.fields().items() if key not in fields]
        for key, value in fields.items():
            allowed = filter(self._is_allowed, () if key in self.fixed else self._neighbours(key))
            others = [other for other in dict.fromkeys(allowed) if not other.matches({key: [value]})]
            values_by_effect: dict[str, list[str]] = {}
            for other in others:
                if verdict := self._verdict(other):
                    other_value = other.fields(defaults=True).get(key, "none")
                    values_by_effect.setdefault(self._effect(verdict), []).append(other_value)
            if _PASSES in values_by_effect:
                needs.append(key)
            if set(values_by_effect) - {_FAILS_TOO}:
                matters[f"{key}={value}"] = "; ".join(
                    f"{effect} with {', '.join(values)}" for effect, values in values_by_effect.items()
                )
            elif others and self.in_time:  # Otherwise the neighbour that passes may be one that was not checked.
                irrelevant.append(key)
        return matters, irrelevant, needs

    def _neighbours(self, key: str) -> Iterator[Problem | None]:
        """Yield the problems that differ a little from the best in one key, or None for one that is not valid."""
        best = self.best
        if key == "dtype":
            yield from (simpler.with_value(best, key, dtype) for dtype in _OTHER_TYPES)
        elif key in simpler.size_keys(best):
            yield from self._resized_neighbours(key)
        elif key not in _DECLARING_KEYS:
            yield simpler.changed(best, {key: None})

    def _resized_neighbours(self, key: str) -> Iterator[Problem | None]:
        best, sizes = self.best, simpler.sizes_of(self.best, key)
        for axis, size in enumerate(sizes):
            if nearest := self._first_valid(best, key, axis, range(size - 1, 0, -1) if size else range(1, _TILE)):
                yield nearest[1]
            in_tiles = simpler.resized(best, key, axis, math.ceil(size / _TILE) * _TILE)
            if in_tiles and _elements(in_tiles) <= max(2 * _elements(best), _FEW_ELEMENTS):
                yield in_tiles
        for shorter in filter(None, simpler.with_one_size_less(best)):
            if len(simpler.sizes_of(shorter, key)) < len(sizes):
                yield shorter
        if self._is_optional(key):
            yield simpler.changed(best, {key: None})

    def _effect(self, verdict: Judged) -> str:
        if verdict.outcome not in TRIAGED:
            return _PASSES if verdict.outcome is Outcome.PASSED else f"is {verdict.outcome}"
        if self._is_the_same_failure(verdict):
            return _FAILS_TOO
        if self.verdict.declaration and not verdict.declaration:  # So this may be no cheaper arithmetic at all.
            return "is wrong beyond any declaration"
        return "fails in another way"

    def _is_the_same_failure(self, verdict: Judged) -> bool:
        return verdict.outcome in TRIAGED and verdict.symptom == self.verdict.symptom

    def _is_optional(self, key: str) -> bool:
        """Whether the search may leave a key out.

        A size's default may be larger than its value, and without a declaration a kernel may fail for that alone.
        """
        if key in _DECLARING_KEYS:
            return False
        without = simpler.changed(self.best, {key: None})
        return without is not None and _elements(without) <= _elements(self.best)

    def _reduce(self, key: str, axis: int) -> None:
        """Take the first of the likely sizes that fails, and then bisect between it and the last that did not.

        A size that the other keys rule out, such as an odd k of a sparse matmul, says nothing of those around it.
        """
        start = self.best
        sizes = simpler.sizes_of(start, key)
        if axis >= len(sizes) or key in self.fixed:
            return
        good, bad = 0, sizes[axis]
        for size in simpler.smaller_sizes(bad):
            if self._is_allowed(smaller := simpler.resized(start, key, axis, size)):
                if self._take_if_it_fails(smaller):
                    bad = size
                    break
                good = size
        while bad - good > 1:
            middle = (good + bad) // 2
            found = self._first_valid(start, key, axis, range(middle, bad))
            if found is None or self._take_if_it_fails(found[1]):
                bad = middle
            else:
                good = found[0]

    def _first_valid(self, problem: Problem, key: str, axis: int, sizes: range) -> tuple[int, Problem] | None:
        for size in sizes[:_MOST_STEPS]:
            if self._is_allowed(other := simpler.resized(problem, key, axis, size)):
                return size, other
        return None

    def _is_allowed(self, problem: Problem | None) -> TypeGuard[Problem]:
        return problem is not None and problem.matches({key: [value] for key, value in self.fixed.items()})

    def _take_if_it_fails(self, problem: Problem | None) -> bool:
        """Make a problem the best one if it has the same symptom, and return whether it has."""
        if not self._is_allowed(problem):
            return False
        verdict = self._verdict(problem)
        if verdict is None or not self._is_the_same_failure(verdict):
            return False
        self.best, self.verdict = problem, verdict
        return True

    def _verdict(self, problem: Problem) -> Judged | None:
        """Check a problem, unless that is done already. The result is None if the budget is spent."""
        if str(problem) not in self.seen:
            self.in_time = time.monotonic() < self.deadline
            if self.in_time:
                self.seen[str(problem)] = self.check(str(problem))
        return self.seen.get(str(problem))


def _elements(problem: Problem) -> int:
    """Count the elements of the operands that a kernel takes by position."""
    return sum(spec.size for spec in (*problem.inputs, *problem.outputs) if spec.name in problem.positional)
