"""Take a job through its steps."""

import contextlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.event import Trigger, read_event
from kernelproof.config.job import MACHINE, Command, Job, Step, Tests, read_job
from kernelproof.config.text import read_text
from kernelproof.errors import ExitCode, InputError, KernelproofError, SetupError
from kernelproof.jobs import ending, planning
from kernelproof.jobs.cancelling import cancel, cancellable
from kernelproof.jobs.folder import REPORTS, clear_outputs, own_folder
from kernelproof.jobs.hygiene import hand_back
from kernelproof.jobs.order import Order
from kernelproof.jobs.output import Output
from kernelproof.jobs.preview import describe, preview
from kernelproof.jobs.record import Record
from kernelproof.jobs.selection import selection_of
from kernelproof.jobs.steps import Bench, Done, perform
from kernelproof.jobs.validation import doubts, validate
from kernelproof.jobs.variables import extended, not_inherited
from kernelproof.plan.setting import Setting
from kernelproof.processes import no_strays
from kernelproof.report import reporting
from kernelproof.results.journal import Journal, Suite, refuse_if_occupied
from kernelproof.results.outcome import Outcome
from kernelproof.results.sizes import PassingSizes
from kernelproof.results.steps import Conclusion
from kernelproof.runner.signals import on_signal
from kernelproof.runner.slots import disk_errors
from kernelproof.scrub.fields import Secrets
from kernelproof.scrub.patterns import PATTERNS, compile_pattern, patterns_in, patterns_of


def run_job(path: Path, *, out: Path | None, only: Sequence[str], dry_run: bool, as_json: bool) -> ExitCode:
    job = read_job(path)
    secrets = _secrets(job)
    try:
        setting = planning.setting_of(job, path.parent)
        validate(job, setting)
        plan = planning.schedule(job, only)
        if dry_run:
            text = "\n".join([*preview(job, plan), *(f"warning: {each}" for each in doubts(job, setting))])
            print(secrets.text(text) if secrets else text)
            return ExitCode.GOOD
        return _run(job, plan, out, secrets, setting, is_whole=not only, form="json" if as_json else "text")
    except KernelproofError as error:
        raise type(error)(secrets.text(str(error)) if secrets else str(error)) from None


def cancel_job(path: Path, out: Path | None) -> None:
    folder = out or own_folder(path)
    print(f"the job in {folder} is cancelled" if cancel(folder) else f"no job is running in {folder}")


def _secrets(job: Job) -> Secrets | None:
    patterns = patterns_of(os.environ)
    if job.scrub is not None:
        place = f"{job.path}:{job.scrub.line}: pattern number"
        patterns += [compile_pattern(text, f"{place} {number}") for number, text in enumerate(job.scrub.patterns, 1)]
        for name in job.scrub.files:
            patterns += patterns_in(read_text(job.path.parent / name), name)
    return Secrets(patterns, host=socket.gethostname()) if patterns or job.scrub is not None else None


def _run(
    job: Job,
    plan: planning.Schedule,
    out: Path | None,
    secrets: Secrets | None,
    setting: Setting,
    *,
    is_whole: bool,
    form: str,
) -> ExitCode:
    root, event, output = job.path.absolute().parent, read_event(os.environ), Output(secrets)

    def warn(text: str) -> None:
        output.say(f"warning: {text}")

    with contextlib.ExitStack() as stack:
        signalled = stack.enter_context(on_signal(at_once=False))
        if job.host.hand_back:
            stack.callback(_handing_back(Path(os.environ.get("GITHUB_WORKSPACE") or root), warn))
        journal, out = _open_journal(job, out)
        stack.enter_context(contextlib.closing(journal))
        stack.enter_context(cancellable(out))
        with disk_errors():
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="kp-", ignore_cleanup_errors=True)))
        record = Record(job, [*plan.steps, *plan.cleanup], event, journal, secrets, is_whole=is_whole)
        record.write()
        # A step could print these, or write around the scrubber.
        withheld = {job.report.webhook, *((PATTERNS, ending.STEP_SUMMARY) if secrets else ())}
        removed = not_inherited(job, os.environ)
        inherited = {name: value for name, value in os.environ.items() if name not in withheld and name not in removed}
        environment = extended(inherited, job.env, removed)
        history, sizes = root / job.report.history, PassingSizes(secrets)
        sizes.add_history(history)

        def order(step: Step) -> Order:
            return Order(
                job, step, root, scratch / "venv", event.trigger is Trigger.NIGHTLY, os.environ.get("VIRTUAL_ENV")
            )

        def bench(is_cancelled: Callable[[], bool]) -> Bench:
            return Bench(environment, root, scratch, order, is_cancelled, setting, removed)

        walk = _Walk(job, record, output, out, environment, sizes, secrets)
        walk.warn(list(doubts(job, setting)))
        with no_strays():
            for step in plan.steps:
                walk.take(step, bench(lambda: bool(signalled)))
            record.cancelled = bool(signalled)
            for step in plan.cleanup:
                walk.take(step, bench(lambda: signalled.count(signal.SIGINT) > 1))
        if is_whole and all(each.conclusion is not Conclusion.SKIPPED for each in record.steps.values()):
            walk.warn([f"{place}: this rule matches no test" for place in record.idle_rules()])
        run = record.write()
        report = ending.publish(
            run, job, out=out, history=history, event=event, environment=os.environ, secrets=secrets, warn=warn
        )
        # A desk has a history of its own, and leaves a shared one alone.
        own = event.trigger is Trigger.DESK and history.resolve().is_relative_to(root.resolve())
        if (own or event.trigger is Trigger.NIGHTLY) and is_whole and not record.cancelled:
            ending.keep(run, history, warn)
        output.say(f"--- the results are in {out}")
    output.report(reporting.render(report, form))
    return report.outcome.exit_code


@dataclass(slots=True)
class _Walk:
    job: Job
    record: Record
    output: Output
    out: Path
    environment: dict[str, str]  # It grows with what the steps export.
    sizes: PassingSizes
    secrets: Secrets | None
    chip_checked_in: dict[str, str] | None = None  # The environment that the `machine` step left.

    def take(self, step: Step, bench: Bench) -> None:
        unmet = [name for name in step.needs if self.record.steps[name].conclusion is not Conclusion.SUCCESS]
        if bench.is_cancelled() or unmet:
            reason = "the job was cancelled" if bench.is_cancelled() else f"it needs {unmet[0]}, which did not pass"
            ended = self.record.add(step, Done.as_a_whole(step, Outcome.NOT_RUN, reason), None)
        else:
            self.output.say(f"--- {step.name}: {describe(step, self.job)}")
            began = time.monotonic()
            with self.output.log(self.out / "logs" / f"{self.output.name(step.name)}.log") as log:
                done = perform(step, bench, log, self.chip_checked_in if MACHINE in step.needs else None)
            self._hold_to_its_size(step, done, bench)
            self.environment.update(done.exports)
            if isinstance(step, planning.MachineStep):
                self.chip_checked_in = dict(self.environment)
            self.warn(
                [*done.answer.warnings, *[f"the log of {step.name} is cut short: {log.trouble}"] * bool(log.trouble)]
            )
            ended = self.record.add(step, done, round(time.monotonic() - began, 1))
        self.output.say(f"--- {step.name}: {ended.conclusion}" + (f": {ended.reason}" if ended.reason else ""))
        with contextlib.suppress(SetupError):  # The last write says so, after the clean-up.
            self.record.write()

    def _hold_to_its_size(self, step: Step, done: Done, bench: Bench) -> None:
        """Describe the step's suites for later runs, and fail those that checked too few tests."""
        selection = selection_of(step, self.job, extended(self.environment, step.env, bench.removed), self.secrets)
        min_tests = step.min_tests if isinstance(step, Command | Tests) else None
        settings = {suite.name: suite.backend_settings for suite in done.suites}
        done.suites = [
            Suite(name, 0, "", {**settings.get(name, {})}, selection, min_tests)
            for name in dict.fromkeys(result.suite for result in done.results)
        ]
        done.incidents += self.sizes.shortfalls(done.suites, done.results, done.incidents)

    def warn(self, texts: Sequence[str]) -> None:
        for text in texts:
            self.output.say(f"warning: {text}")
            self.record.warnings.append(text)


def _open_journal(job: Job, out: Path | None) -> tuple[Journal, Path]:
    """Our own folder is used again and again. One that the user names is not."""
    refuse_if_occupied(out)
    for name in (*REPORTS.values(), *(f"logs/{step.name}.log" for step in job.steps)):
        if out and os.path.lexists(out / name):
            raise InputError(f"the job would write over {out / name}; give another folder, or remove that")
    folder = out or own_folder(job.path)
    journal = Journal(folder)
    if not out:
        clear_outputs(folder)
    return journal, folder


def _handing_back(workspace: Path, warn: Callable[[str], None]) -> Callable[[], None]:
    """Its owner is noted before any step can change that."""
    try:
        status = workspace.stat()
    except OSError as error:
        raise SetupError(f"{workspace}: {error.strerror}; correct GITHUB_WORKSPACE") from error

    def finish() -> None:
        try:
            hand_back(workspace, (status.st_uid, status.st_gid))
        except OSError as error:
            warn(f"cannot hand {workspace} back to its owner: {error.strerror}")

    return finish
