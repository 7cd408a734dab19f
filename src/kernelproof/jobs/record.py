"""The job's run folder. After each step it is whole, and says which steps are still to come."""

import collections
import datetime
import platform
from collections.abc import Sequence

import kernelproof
from kernelproof.config.event import Event
from kernelproof.config.job import Job, Step
from kernelproof.jobs.steps import Done
from kernelproof.results.journal import UNREACHED, Journal, Plan, Run, RunHeader, describing
from kernelproof.results.outcome import Outcome, Result, idle_suites
from kernelproof.results.scrubbed import published
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord
from kernelproof.scrub.fields import Secrets

_TESTS = "(tests)"
_NO_TESTS = "no step has tests, which is not a pass; name a command's XML under results, or add a step that has tests"


class Record:
    def __init__(
        self,
        job: Job,
        steps: Sequence[Step],
        event: Event,
        journal: Journal,
        secrets: Secrets | None,
        *,
        is_whole: bool,
    ) -> None:
        self._is_whole = is_whole
        self._job, self._event, self._journal, self._secrets = job, event, journal, secrets
        self._started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self._done = {step.name: Done.as_a_whole(step, Outcome.NOT_RUN, UNREACHED) for step in steps}
        self.steps = {step.name: StepRecord(step.name, Conclusion.PENDING, suites=[step.name]) for step in steps}
        self.warnings: list[str] = []
        self.cancelled = False

    def add(self, step: Step, done: Done, duration_s: float | None) -> StepRecord:
        """A step with no duration did not start."""
        if duration_s is None:
            conclusion = Conclusion.SKIPPED
        else:
            conclusion = (
                Conclusion.CANCELLED if done.cancelled else Conclusion.SUCCESS if done.passed else Conclusion.FAILURE
            )
        suites = list(dict.fromkeys(result.suite for result in done.results))
        self._done[step.name] = done
        self.steps[step.name] = StepRecord(step.name, conclusion, _reason(done), suites, duration_s)
        return self.steps[step.name]

    def idle_rules(self) -> list[str]:
        """The places of those that held for some step, and matched no test of any."""
        usage = [pair for done in self._done.values() for pair in done.answer.rules.items()]
        return sorted({place for place, _ in usage} - {place for place, used in usage if used})

    def write(self) -> Run:
        steps, event = self._done.values(), self._event
        results = [result for done in steps for result in done.results]
        records = list(self.steps.values())
        all_succeeded = all(record.conclusion is Conclusion.SUCCESS for record in records)
        if self._is_whole and all_succeeded and all(result.id == STEP for result in results):
            records.append(StepRecord(_TESTS, Conclusion.FAILURE, _NO_TESTS, [_TESTS]))
            results.append(Result(_TESTS, STEP, Outcome.NOT_RUN, _NO_TESTS))
        plan: Plan = {}
        for result in results:
            plan.setdefault(result.suite, []).append(result.id)
        versions = {name: version for done in steps for name, version in done.versions.items()}
        header = RunHeader(
            started=self._started,
            target=" or ".join(self._job.target) or None,
            versions={**versions, "kernelproof": kernelproof.__version__, "python": platform.python_version()},
            seed=0,
            plan_digest="",
            suites=[],
            loaded=[each for done in steps for each in done.loaded],
            job=JobRecord(
                name=self._job.name,
                steps=records,
                left_out=[step.name for step in self._job.steps if step.name not in self.steps],
                cancelled=self.cancelled,
                scrubbed=bool(self._secrets),
                commit=event.commit,
                branch=event.branch,
                run_url=event.run_url,
                warnings=self.warnings,
            ),
        )
        header = describing(header, plan, [suite for done in steps for suite in done.suites])
        run = Run(header, plan, results, [incident for done in steps for incident in done.incidents])
        run = published(run, self._secrets) if self._secrets else run
        self._journal.write(run)
        return run


def _reason(done: Done) -> str:
    if done.passed:
        return ""
    bad = collections.Counter(each.outcome for each in done.results if each.id != STEP and not each.is_good(()))
    reasons = [
        ", ".join(f"{count:,} {outcome}" for outcome, count in bad.items()),
        *(incident.reason for incident in done.incidents[:2]),
        *(each.reason for each in done.results if each.id == STEP and not done.incidents),
        *(f"{suite} checked nothing" for suite in idle_suites(done.results)),
    ]
    return "; ".join(filter(None, reasons)) or "the job was cancelled"
