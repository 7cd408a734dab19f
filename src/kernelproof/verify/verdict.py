"""What a check found."""

from dataclasses import dataclass, field, replace

from kernelproof.ops.sample import Call, LeftOut
from kernelproof.results.outcome import Outcome
from kernelproof.verify import wording
from kernelproof.verify.failure import Failure, FailureKind

_LABEL_WIDTH = 8


@dataclass(frozen=True, slots=True)
class Findings:
    """All that the calls of a check showed."""

    calls: tuple[Call, ...] = ()  # Those that were made.
    left_out: tuple[LeftOut, ...] = ()
    failures: tuple[Failure, ...] = ()  # One for each variant that failed.
    right_variants: tuple[str, ...] = ()  # Those that went through every call. A lone kernel has an empty name.
    refused_variants: int = 0  # How many said that they do not support the problem.
    unguarded: tuple[str, ...] = ()  # The outputs that the kernel allocated itself.
    requirements: tuple[str, ...] = ()  # Those that were checked.
    bound: str = ""  # How tight it is, if it is an estimate.
    slow_path: str = ""  # Why some of the work was not done in the fastest way.
    declared_for_the_chip: str = ""  # What its documented arithmetic has added to the problem.
    declaration: str = ""  # With this, every variant that failed is right. Empty for a wrong result.
    kernel_us: float | None = None  # Of the fastest variant, if they were timed.

    @property
    def failure(self) -> Failure | None:
        """The one that the verdict is about: the first with a cause, or else the first."""
        return max(self.failures, key=lambda failure: bool(failure.causes), default=None)


@dataclass(frozen=True, slots=True, repr=False)
class Verdict:
    """The result of a check. It is true only if the kernel passed; `print` it for the diagnosis."""

    problem: str
    outcome: Outcome
    reason: str  # One line.
    cause: str | None = None  # Where the data shows one.
    wrong: int = 0  # Wrong output values in the call that the diagnosis is about.
    reproducer: str | None = None
    note: str | None = None  # What a pass did not cover, or what else may explain a failure.
    findings: Findings = field(default=Findings(), metadata={"internal": True})

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Verdict {self.outcome} {self.problem}: {self.reason}>"

    def __str__(self) -> str:
        findings = self.findings
        parts: list[tuple[str, str | None]] = [("cause", self.cause)]
        if findings.failure:
            parts += wording.details(findings.failure)
        parts.append(("variant", wording.variant_lines(findings.failures, findings.right_variants)))
        if self.passed or self.wrong:
            parts.append(("bound", findings.bound))
        lines = [f"{self.outcome.upper()} {self.problem}", f"  {self.reason}"]
        for label, text in (*parts, ("note", self.note), ("rerun", self.reproducer)):
            for number, line in enumerate(text.splitlines() if text else ()):
                lines.append(f"  {'' if number else label:{_LABEL_WIDTH - 1}} {line}")
        return "\n".join(lines)


def with_note(verdict: Verdict, note: str | None) -> Verdict:
    """The same with another note, which still says what was declared for the chip."""
    separator = "\n" if note and "\n" in note else "; "  # The last of several lines may be a command.
    return replace(verdict, note=separator.join(filter(None, (note, verdict.findings.declared_for_the_chip))) or None)


def failed_verdict(problem: str, findings: Findings) -> Verdict:
    failure = findings.failure
    assert failure is not None
    return Verdict(
        problem,
        Outcome.CRASHED if failure.kind is FailureKind.EXITED else Outcome.FAILED,
        wording.failure_reason(failure, len(findings.failures)),
        wording.cause(failure),
        failure.mismatches.count if failure.mismatches else 0,
        findings=findings,
    )
