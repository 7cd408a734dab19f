"""Perform one step, and turn the way that it ends into lines of the journal."""

import os
import pickle
import re
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from kernelproof.config.job import Audit, Command, Step
from kernelproof.errors import ExitCode, InputError, KernelproofError
from kernelproof.jobs import inner
from kernelproof.jobs.chip import check_chip_again
from kernelproof.jobs.order import ANSWER, RUN, Answer, Order
from kernelproof.jobs.output import Log
from kernelproof.jobs.result_files import ResultFiles
from kernelproof.jobs.result_rules import apply_rules
from kernelproof.jobs.variables import EXPORTS, expanded, extended, read_exports
from kernelproof.plan.setting import Setting
from kernelproof.results.journal import Loaded, Suite, holds_run, read_run
from kernelproof.results.outcome import Incident, Outcome, Result, exit_code
from kernelproof.results.steps import STEP
from kernelproof.runner.command import Ending, run_command

_CODES_OF_FAILED_TESTS = (1, 2, 8)  # Of most test runners, of make, and of CTest.
_STOPPED_EARLY = re.compile(r"! .*stopping after \S+ failures")


@dataclass(slots=True)
class Done:
    results: list[Result] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    exports: dict[str, str] = field(default_factory=dict)
    cancelled: bool = False
    answer: Answer = field(default_factory=Answer)
    versions: dict[str, str] = field(default_factory=dict)
    loaded: list[Loaded] = field(default_factory=list)
    suites: list[Suite] = field(default_factory=list)

    @classmethod
    def as_a_whole(cls, step: Step, outcome: Outcome, reason: str = "", detail: str = "") -> "Done":
        return cls([Result(step.name, STEP, outcome, reason, detail)])

    @property
    def passed(self) -> bool:
        return not self.cancelled and exit_code(self.results, self.incidents, ()) is ExitCode.GOOD


@dataclass(frozen=True, slots=True)
class Bench:
    """What a step is performed with."""

    environment: Mapping[str, str]
    root: Path
    scratch: Path
    order: Callable[[Step], Order]
    is_cancelled: Callable[[], bool]
    setting: Setting
    removed: Mapping[str, str]  # The caller's variables that are not passed on.


def perform(step: Step, bench: Bench, log: Log, chip_checked_in: Mapping[str, str] | None) -> Done:
    """Perform a step. An error in doing so becomes its failed result.

    `chip_checked_in` is the environment of the job's check of the chip, if the step relies on that check.
    """
    try:
        environment = extended(bench.environment, step.env, bench.removed)
        warnings = []
        if chip_checked_in is not None:
            warnings = check_chip_again(environment, chip_checked_in, bench.order(step).job.target, bench.setting.chips)
        with tempfile.TemporaryDirectory(dir=bench.scratch, ignore_cleanup_errors=True) as name:
            done = _perform(step, bench, environment, log, Path(name))
        done.answer.warnings += warnings
        return done
    except (KernelproofError, OSError) as error:
        return Done.as_a_whole(step, Outcome.FAILED, str(error))


def _perform(step: Step, bench: Bench, environment: dict[str, str], log: Log, folder: Path) -> Done:
    environment[EXPORTS] = str(folder / "exports")
    step = expanded(step, {**bench.removed, **environment})
    if not (cwd := bench.root / step.cwd).is_dir():
        raise InputError(f"there is no folder {step.cwd}; make it in an earlier step, or correct cwd")
    environment["PWD"] = os.path.normpath(cwd)

    def run(command: list[str], *limits_s: float | None) -> Ending:
        limit_s = min(filter(None, limits_s), default=None)
        ending = run_command(
            command, environment, cwd, limit_s=limit_s, write=log.write, is_cancelled=bench.is_cancelled
        )
        log.close()
        return ending

    if isinstance(step, Command):
        files = ResultFiles(step.results, cwd)
        ending = run(["bash", "-eo", "pipefail", "-c", step.run], step.timeout, step.total_timeout)
        done = _with_tests(step, ending, files, log) if step.results else _whole(step, ending, log)
        if done.results[0].id != STEP:
            done.results, done.answer = apply_rules(step.name, done.results, bench.setting, environment)
            if done.passed and not ending.is_good and (reason := _beyond_failed_tests(ending, log)):
                done.incidents.append(Incident(step.name, reason, log.last_words))
    else:
        (order := folder / "order").write_bytes(pickle.dumps(bench.order(step)))
        ending = run([sys.executable, "-u", "-P", "-m", inner.__name__, str(order)], step.total_timeout)
        done = _ours(step, ending, folder, log)
    done.cancelled = ending.cancelled
    try:
        done.exports = read_exports(folder / "exports")
    except InputError as error:
        done.results = [each for each in done.results if each.id != STEP]
        done.results.append(Result(step.name, STEP, Outcome.FAILED, str(error)))
    return done


def _whole(step: Step, ending: Ending, log: Log, reason: str = "") -> Done:
    if ending.is_good:
        return Done.as_a_whole(step, Outcome.PASSED)
    outcome = Outcome.NOT_RUN if ending.cancelled else Outcome.TIMEOUT if ending.expired_s else Outcome.FAILED
    return Done.as_a_whole(step, outcome, reason or str(ending), log.last_words * (log.last_words != reason))


def _with_tests(step: Command, ending: Ending, files: ResultFiles, log: Log) -> Done:
    results, incidents = files.read(step.name)
    explained = ending.code > 0 and not all(result.is_good(()) for result in results)
    if not (ending.is_good or explained):
        why = ", and no test explains that" * (not ending.expired_s and not ending.cancelled and not incidents)
        incidents.append(Incident(step.name, f"{ending}{why}", log.last_words))
    return Done(results or [Result(step.name, STEP, Outcome.NOT_RUN, "it gave no tests")], incidents)


def _beyond_failed_tests(ending: Ending, log: Log) -> str | None:
    """What else shows in the bad end of a command whose failed tests are all excused by rules."""
    if ending.code not in _CODES_OF_FAILED_TESTS:
        return f"{ending}, which the failures that rules excuse do not explain"
    if _STOPPED_EARLY.search(log.last_words):
        return "pytest stopped at a failure that a rule excuses; leave -x and --maxfail out"
    return None


def _ours(step: Step, ending: Ending, folder: Path, log: Log) -> Done:
    answered = (path := folder / ANSWER).exists()
    answer = msgspec.json.decode(path.read_bytes(), type=Answer) if answered else Answer()
    if holds_run(folder / RUN):
        run = read_run(folder / RUN)
        allowed = run.header.allowed  # The job's journal has steps that allow other outcomes.
        results = [
            msgspec.structs.replace(each, expected=each.outcome) if each.outcome in allowed else each
            for each in (*run.results, *run.unreached())
        ]
        done = Done(
            results, run.incidents, versions=run.header.versions, loaded=run.header.loaded, suites=run.header.suites
        )
        if answer.error or ending.expired_s or not answered or (ending.code and done.passed):
            done.incidents.append(Incident(results[0].suite, answer.error or str(ending), log.last_words))
    elif isinstance(step, Audit) and answered and not answer.error:
        outcome, summary = Outcome.FAILED if ending.code else Outcome.PASSED, log.last_words.rpartition("\n")[2]
        done = Done([Result(step.name, "audit", outcome, *((summary, log.last_words) if ending.code else ()))])
    else:
        done = _whole(step, ending, log, "" if ending.code < 0 else answer.error.partition("\n")[0])
    done.answer = answer
    return done
