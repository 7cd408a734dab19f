"""`kernelproof bisect`: find the commit at which a step of a job began to fail."""

import contextlib
import enum
import math
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.event import read_event
from kernelproof.config.job import Diff, Job, Step, has_tests
from kernelproof.config.job_file import read_job
from kernelproof.errors import ExitCode, InputError, SetupError, about
from kernelproof.jobs.other_commit import OtherCommit
from kernelproof.jobs.output import Log, Output, scrubbed_errors, secrets_of
from kernelproof.jobs.schedule import Schedule, schedule, setting_of, steps_named
from kernelproof.jobs.steps import StepOptions
from kernelproof.jobs.trials import Sighting, Trial, run_trials, tally_of
from kernelproof.jobs.validation import validate
from kernelproof.jobs.worktree import Repository, Worktree, git
from kernelproof.plan.setting import Setting
from kernelproof.processes import Interrupted, no_strays, on_signal
from kernelproof.report.escaping import json_line, on_one_line
from kernelproof.report.wording import excerpt
from kernelproof.results.outcome import Result
from kernelproof.results.phrases import counted
from kernelproof.results.steps import STEP
from kernelproof.runner.on_base import Tally

_MOST_RUNS = 10_000  # At one commit.
_MOST_NAMED, _MOST_LINES = 5, 12
RunStep = Callable[[Step, int], list[Trial]]  # It takes the most runs.


@dataclass(frozen=True, slots=True, kw_only=True)
class BisectOptions:
    good: str
    bad: str
    step: str
    keyword: str | None
    confidence: float
    tries: int  # Runs at the bad commit in which the failure must show.
    incremental: bool
    verbose: bool
    as_json: bool


class Mark(enum.StrEnum):
    """What a commit is, in the words of `git bisect`."""

    GOOD = "good"
    BAD = "bad"
    SKIP = "skip"


class DoesNotBuild(SetupError):
    def __init__(self, reason: str, last_words: str) -> None:
        super().__init__(reason)
        self.last_words = last_words


def bisect(path: Path, options: BisectOptions) -> ExitCode:
    job = read_job(path)
    secrets = secrets_of(job)
    output = Output(secrets)
    with scrubbed_errors(secrets):
        setting = setting_of(job, path.parent)
        validate(job, setting)
        plan = schedule(job, read_event(os.environ).trigger, only=[options.step])
        steps = steps_named(options.step, plan.steps)
        if isinstance(steps[0], Diff) and len(steps[0].diff) == 1:
            raise InputError(
                f"{options.step} compares with a base, and bisect builds no base; "
                "give the step two paths, as in diff: [GOOD_BUILD, NEW_BUILD]"
            )
        if options.keyword and not has_tests(steps[0]):
            raise InputError(
                f"{options.step} has no tests for -k to choose from; "
                "leave -k out, or list the step's XML files under `results`"
            )
        repository = Repository.around(job.folder)
        good, bad = _ends_of_the_range(repository, options)
        with on_signal(at_once=False) as signals, repository.worktree(bad) as worktree, no_strays():
            builder = _Builder(job, plan, setting, worktree, output, options, signals, is_scrubbed=bool(secrets))
            try:
                return _Search(builder, worktree, output, options).run(steps, good, bad)
            except Interrupted:
                output.say(
                    "interrupted; to continue, pass the last good and bad commits shown above as --good and --bad"
                )
                return ExitCode.FINDINGS


def _ends_of_the_range(repository: Repository, options: BisectOptions) -> tuple[str, str]:
    with about("--good"):
        good = repository.commit_of(options.good)
    with about("--bad"):
        bad = repository.commit_of(options.bad)
    if good == bad:
        raise InputError(f"--good and --bad are both commit {bad[:12]}; give an earlier one as --good")
    if git(repository.root, "rev-list", "-1", good, f"^{bad}", "--"):
        raise InputError(
            f"--good {options.good} is not an ancestor of {options.bad}; fetch the history between them, "
            f"or give the commit at which they parted, as --good {options.good}...{options.bad}"
        )
    return good, bad


@dataclass(frozen=True, slots=True)
class _Builder:
    """Checks commits out and builds them."""

    job: Job
    plan: Schedule
    setting: Setting
    worktree: Worktree
    output: Output
    options: BisectOptions
    signals: list[int]
    is_scrubbed: bool

    @contextlib.contextmanager
    def at(self, commit: str) -> Iterator[RunStep]:
        """Check a commit out. Gives a function that builds what a step needs, and runs it until it first fails."""
        self.worktree.check_out(commit, keep_build=self.options.incremental)
        built = OtherCommit(
            self.job,
            self.plan,
            self.setting,
            self.worktree,
            open_log=self._log,
            is_cancelled=lambda: bool(self.signals),
            is_scrubbed=self.is_scrubbed,
        )

        def run(step: Step, most_runs: int) -> list[Trial]:
            self._stop_if_asked()
            if failed := built.prepare(step):
                self._stop_if_asked()
                needed, result = failed
                last_words = "\n".join(line.detail for line in result.results if line.id == STEP)
                raise DoesNotBuild(f"{needed.name}: {result.reason}", last_words)
            options = StepOptions(keyword=self.options.keyword, runs=most_runs, stop_at_failure=True)
            with self._log(step) as log:
                trials = run_trials(built.workspace, step, log, options)
            self._stop_if_asked()
            return trials

        try:
            yield run
        finally:
            built.clean_up(lambda: self.signals.count(signal.SIGINT) > 1)

    def _log(self, step: Step) -> contextlib.AbstractContextManager[Log]:
        return self.output.log(None, is_shown=self.options.verbose)

    def _stop_if_asked(self) -> None:
        if self.signals:
            raise Interrupted


class _Search:
    """Learns how the step fails at the bad commit, checks that the good one is good, and then halves the range."""

    def __init__(self, builder: _Builder, worktree: Worktree, output: Output, options: BisectOptions) -> None:
        self._builder, self._worktree, self._output, self._options = builder, worktree, output, options
        self._failures: list[Result] = []  # A commit is bad if it shows any of these.
        self._trials_at_bad: list[Trial] = []
        self._marks: dict[str, Mark] = {}  # For each commit that has been tried.
        self._doubt_per_commit = 1.0
        self._absent_is_good = False

    def run(self, steps: Sequence[Step], good: str, bad: str) -> ExitCode:
        count = int(self._git("rev-list", "--count", f"{good}..{bad}", "--"))
        halvings = math.ceil(math.log2(count))
        self._output.say(f"--- bisecting {counted(count, 'commit')}")
        if self._options.confidence:
            self._doubt_per_commit = (1 - self._options.confidence) / (halvings + 1)
        with _at_an_end("bad", bad):
            step = self._learn_the_failure(steps, bad)
        with _at_an_end("good", good):
            self._check_the_good_end(step, good)
        names = [failure.id if failure.id != STEP else step.name for failure in self._failures]
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        self._output.say(f"--- looking for the first commit that fails {', '.join(names[:_MOST_NAMED])}{more}")

        self._marks = {good: Mark.GOOD, bad: Mark.BAD}
        suspects = self._halve(step, good, bad)
        # git takes every ancestor of a good commit for good. But a branch that forked earlier may have an older fault.
        if any(self._mark(step, parent) is Mark.BAD for parent in self._parents_of(suspects)):
            self._output.say("--- that failure is older than a good commit, so starting again without merged branches")
            suspects = self._halve(step, good, bad, "--first-parent")
        return self._conclude(suspects, sum(mark is Mark.GOOD for mark in self._marks.values()))

    def _halve(self, step: Step, good: str, bad: str, *flags: str) -> list[str]:
        """Return the commits that may be the first bad one, with the newest first."""
        self._git("bisect", "start", "--no-checkout", *flags, bad, good, "--")
        marks = {good: Mark.GOOD, bad: Mark.BAD}
        suspects = self._suspects(bad, marks, flags)
        while any(commit not in marks for commit in suspects):
            commit = self._git("rev-parse", "BISECT_HEAD")
            if commit in marks:  # git leaves it where it was when it has nothing to suggest.
                commit = next(suspect for suspect in suspects if suspect not in marks)
            marks[commit] = self._mark(step, commit)
            if marks[commit] is Mark.BAD:
                bad = commit
            suspects = self._suspects(bad, marks, flags)
            if any(suspect not in marks for suspect in suspects):
                self._git("bisect", marks[commit], commit)
        return suspects

    def _mark(self, step: Step, commit: str) -> Mark:
        if commit not in self._marks:
            self._marks[commit] = self._judge(step, commit)
        return self._marks[commit]

    def _parents_of(self, commits: Sequence[str]) -> list[str]:
        """List the parents of some commits that are not themselves among those."""
        parents = self._git("rev-parse", *(f"{commit}^@" for commit in commits)).split()
        return [parent for parent in parents if parent not in commits]

    @property
    def _rate(self) -> Tally:
        return tally_of(self._trials_at_bad, self._failures)

    @property
    def _passes_needed(self) -> int:
        return self._rate.passes_needed(self._doubt_per_commit, most=_MOST_RUNS)

    def _learn_the_failure(self, steps: Sequence[Step], bad: str) -> Step:
        """Count how often the step fails at the bad commit, and return it."""
        # More failures here narrow the rate down, and so save runs at every good commit.
        wanted = 1 + math.ceil(-math.log2(1 - self._options.confidence))
        most_runs = wanted * self._options.tries
        with self._builder.at(bad) as run:
            step, trials = self._first_to_fail(steps, run, bad)
            while sum(bool(trial.failures) for trial in trials) < wanted and len(trials) < most_runs:
                trials += run(step, most_runs - len(trials))
        self._trials_at_bad = trials
        self._failures = list({(line.suite, line.id): line for trial in trials for line in trial.failures}.values())
        self._say(bad, Mark.BAD, f"{step.name} fails in {self._rate}")
        return step

    def _first_to_fail(self, steps: Sequence[Step], run: RunStep, bad: str) -> tuple[Step, list[Trial]]:
        """Run a step until it fails. The combinations of a matrix each get one run first, and then all their tries."""
        trials: dict[str, list[Trial]] = {step.name: [] for step in steps}
        for most_runs in (1, self._options.tries):
            for step in steps:
                own = trials[step.name]
                while len(own) < most_runs:
                    own += run(step, most_runs - len(own))
                    if own[-1].failures:
                        return step, own
                    if not own[-1].has_verdicts:
                        raise SetupError(f"{step.name} cannot be tested at commit {bad[:12]}: {own[-1].reason}")
        raise SetupError(
            f"{self._options.step} passes in {self._options.tries} of {self._options.tries} runs at commit {bad[:12]}; "
            "commit the change that breaks it, give another --bad, or raise --tries for a rare failure"
        )

    def _check_the_good_end(self, step: Step, good: str) -> None:
        """Leave out the failures that the good commit has too, and raise if none is left."""
        trials: list[Trial] = []
        with self._builder.at(good) as run:
            while len(trials) < self._passes_needed:
                trials += run(step, self._passes_needed - len(trials))
                old = [failure for failure in self._failures if tally_of(trials, [failure]).failures]
                if len(old) == len(self._failures):
                    raise SetupError(
                        f"{step.name} fails in {tally_of(trials, old)} at commit {good[:12]} too "
                        f"({trials[-1].reason}); give an earlier --good, "
                        "and check that the job has no absolute path into your checkout"
                    )
                for failure in old:
                    self._output.say(f"--- left out, since it fails at the good commit too: {failure.id}")
                    self._failures.remove(failure)
                sightings = {trials[-1].sighting(failure) for failure in self._failures}
                if Sighting.NO_VERDICT in sightings:
                    raise SetupError(
                        f"{step.name} cannot be tested at commit {good[:12]}: {trials[-1].reason}; give another --good"
                    )
                if sightings == {Sighting.ABSENT}:
                    self._absent_is_good = True
                    self._say(good, Mark.GOOD, "it has no such test, or skips it")
                    return
        self._say(good, Mark.GOOD, f"passes in {len(trials)} of {len(trials)} runs")

    def _judge(self, step: Step, commit: str) -> Mark:
        trials: list[Trial] = []
        try:
            with self._builder.at(commit) as run:
                while len(trials) < self._passes_needed:
                    trials += run(step, self._passes_needed - len(trials))
                    if (tally := tally_of(trials, self._failures)).failures:
                        return self._say(commit, Mark.BAD, f"fails in {tally}")
                    sightings = {trials[-1].sighting(failure) for failure in self._failures}
                    if Sighting.NO_VERDICT in sightings:
                        return self._say(commit, Mark.SKIP, f"it cannot be tested: {trials[-1].reason}")
                    if sightings == {Sighting.ABSENT}:
                        # A test that the good commit has is only gone for a while, and the fault may be there.
                        mark = Mark.GOOD if self._absent_is_good else Mark.SKIP
                        return self._say(commit, mark, "it has no such test, or skips it")
        except DoesNotBuild as error:
            return self._say(commit, Mark.SKIP, f"it does not build: {error}")
        return self._say(commit, Mark.GOOD, f"passes in {len(trials)} of {len(trials)} runs")

    def _suspects(self, bad: str, marks: dict[str, Mark], flags: Sequence[str]) -> list[str]:
        goods = [f"^{commit}" for commit, mark in marks.items() if mark is Mark.GOOD]
        return self._git("rev-list", "--topo-order", *flags, bad, *goods, "--").split()

    def _conclude(self, suspects: Sequence[str], good_commits: int) -> ExitCode:
        confidence = None
        if self._options.confidence:
            # Each commit that was called good may have been bad and lucky.
            doubt = min(1, good_commits * self._rate.chance_of_passing(self._passes_needed))
            confidence = math.floor(1000 * (1 - doubt)) / 1000
        fields = {
            "commit": suspects[0] if len(suspects) == 1 else None,
            "suspects": suspects,
            "confidence": confidence,
            "failures": self._rate.failures,
            "runs": self._rate.runs,
        }
        self._output.report(json_line(fields) if self._options.as_json else self._in_words(suspects, confidence))
        return ExitCode.GOOD if len(suspects) == 1 else ExitCode.FINDINGS

    def _in_words(self, suspects: Sequence[str], confidence: float | None) -> str:
        lines = [f"At the bad commit it fails in {self._rate}."]
        if confidence is not None:
            lines.append(
                f"If every bad commit fails as often, this answer has a confidence of at least {confidence:.1%}."
            )
        if self._absent_is_good:
            lines.append("The good commit does not run this test, so the first bad one may be the one that added it.")
        if len(suspects) == 1:
            lines.append(f"{suspects[0]} is the first bad commit: {self._subject(suspects[0])}")
        else:
            lines += [f"  {commit} {self._subject(commit)}" for commit in suspects]
            lines.append(f"The first bad commit is one of these {len(suspects)}. Only the newest could be tested.")
        return "\n".join(lines)

    def _say(self, commit: str, mark: Mark, why: str) -> Mark:
        self._output.say(f"--- commit {commit[:12]}: {mark}: {why}")
        return mark

    def _subject(self, commit: str) -> str:
        return on_one_line(self._output.scrubbed(self._worktree.repository.subject_of(commit)), 200)

    def _git(self, *arguments: str) -> str:
        return git(self._worktree.path, *arguments)


@contextlib.contextmanager
def _at_an_end(end: str, commit: str) -> Iterator[None]:
    try:
        yield
    except DoesNotBuild as error:
        printed = f". It printed:\n{excerpt(error.last_words, _MOST_LINES)}" if error.last_words else ""
        raise SetupError(f"commit {commit[:12]} does not build ({error}); give another --{end}{printed}") from None
