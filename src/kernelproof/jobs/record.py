"""Write a job's run folder. After each step it is whole, and says which steps are still to come."""

import platform
from collections.abc import Sequence

from msgspec.structs import replace

import kernelproof
from kernelproof.config.job import Step
from kernelproof.jobs.steps import StepResult
from kernelproof.results.journal import UNREACHED, Journal, Origin, Plan, Run, RunHeader, describing, started_now
from kernelproof.results.outcome import Outcome
from kernelproof.results.scrubbed import published
from kernelproof.results.steps import STEP, Conclusion, JobRecord, StepRecord, missing_tests
from kernelproof.scrub.fields import Secrets


def new_header(job: JobRecord, targets: Sequence[str], origin: Origin, shard: tuple[int, int]) -> RunHeader:
    return RunHeader(
        started=started_now(),
        target=" or ".join(targets) or None,
        versions={},
        seed=0,
        plan_digest="",
        suites=[],
        shard=shard,
        origin=origin,
        job=job,
    )


def finished_steps(run: Run, steps: Sequence[Step]) -> dict[str, tuple[StepRecord, StepResult]]:
    """Read back the steps that came to their end in a stopped run. They go by place, since names may be scrubbed."""
    assert run.header.job
    finished = {}
    for step, record in zip(steps, run.header.job.steps, strict=False):
        results = [line for line in run.results if line.suite in record.suites]
        planned = sum(len(run.plan.get(suite, ())) for suite in record.suites)
        # A kill between the writes of two of the folder's files leaves a step's lines behind its record.
        is_whole = len(results) == planned and not any((line.id, line.reason) == (STEP, UNREACHED) for line in results)
        if record.conclusion in (Conclusion.SUCCESS, Conclusion.FAILURE) and is_whole:
            result = StepResult(
                results,
                [incident for incident in run.incidents if incident.suite in record.suites],
                loaded=[entry for entry in run.header.loaded if entry.suite in record.suites],
                suites=[suite for suite in run.header.suites if suite.name in record.suites],
            )
            finished[step.name] = (record, result)
    return finished


class Record:
    """How each step of a job has ended so far."""

    def __init__(self, header: RunHeader, steps: Sequence[Step], journal: Journal, secrets: Secrets | None) -> None:
        assert header.job
        self._header, self._job, self._journal, self._secrets = header, header.job, journal, secrets
        self._results = {step.name: StepResult.without_tests(step, Outcome.NOT_RUN, UNREACHED) for step in steps}
        self.steps = {step.name: StepRecord(step.name, Conclusion.PENDING, suites=[step.name]) for step in steps}
        self.warnings = list(header.job.warnings)
        self.bases = list(header.job.bases)
        self.cancelled = False

    def add(self, step: Step, result: StepResult, duration_s: float | None) -> None:
        if result.cancelled:
            conclusion = Conclusion.CANCELLED
        else:
            conclusion = Conclusion.SUCCESS if result.passed else Conclusion.FAILURE
        reason = "" if result.passed else result.reason or "the job was cancelled"
        suites = [suite.name for suite in result.suites]
        self.restore(step, StepRecord(step.name, conclusion, reason, suites, duration_s, result.split), result)

    def add_skipped(self, step: Step, reason: str) -> None:
        record = StepRecord(step.name, Conclusion.SKIPPED, reason, [step.name])
        self.restore(step, record, StepResult.without_tests(step, Outcome.NOT_RUN, reason))

    def leave_to_another_shard(self, step: Step) -> None:
        self.restore(step, StepRecord(step.name, Conclusion.SKIPPED, "another shard runs it"), StepResult())

    def restore(self, step: Step, record: StepRecord, result: StepResult) -> None:
        self.steps[step.name], self._results[step.name] = record, result

    def idle_rules(self) -> list[str]:
        """Return the places of the rules that held for some step, and matched no test of any."""
        usage = [pair for result in self._results.values() for pair in result.rules.items()]
        return sorted({place for place, _ in usage} - {place for place, used in usage if used})

    def write(self) -> Run:
        """Write the run folder, and return what it holds."""
        step_results, records = self._results.values(), list(self.steps.values())
        lines = [line for result in step_results for line in result.results]
        if self._header.shard[1] == 1 and not self._job.is_partial and (missing := missing_tests(records, lines)):
            records.append(missing[0])
            lines.append(missing[1])
        plan: Plan = {suite: [] for record in records for suite in record.suites}
        for line in lines:
            plan.setdefault(line.suite, []).append(line.id)
        header = replace(
            self._header,
            versions=self._versions(),
            loaded=[entry for result in step_results for entry in result.loaded],
            job=replace(self._job, steps=records, cancelled=self.cancelled, bases=self.bases, warnings=self.warnings),
        )
        header = describing(header, plan, [suite for result in step_results for suite in result.suites])
        run = Run(header, plan, lines, [incident for result in step_results for incident in result.incidents])
        if self._secrets:
            run = published(run, self._secrets)
        self._journal.write(run)
        return run

    def _versions(self) -> dict[str, str]:
        """Collect the steps' versions. One that differs from an earlier step's is named with its step."""
        ours = {"kernelproof": kernelproof.__version__, "python": platform.python_version()}
        versions = ours | self._header.versions
        for step_name, result in self._results.items():
            for name, version in result.versions.items():
                if versions.setdefault(name, version) != version:
                    versions[f"{name} in {step_name}"] = version
        return versions
