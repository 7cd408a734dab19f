"""What a check found, and how that reads."""

from dataclasses import dataclass

from kernelproof.ops.base import Pass
from kernelproof.results.outcome import Outcome, Picture

_LABEL_WIDTH = 8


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
    _details: tuple[tuple[str, str], ...] = ()  # Labelled parts of the diagnosis.
    _call: tuple[Pass, str] | None = None  # The pass and the theme that gave wrong values.
    _number: int = 0  # Of the call that failed.
    _output: str = ""  # The one that the diagnosis is about.
    _variant: str = ""
    _right: tuple[str, ...] = ()  # The variants that went through every call.
    _wrong: tuple["Verdict", ...] = ()  # Of each named variant that failed.
    _kernel_us: float | None = None
    _picture: Picture | None = None

    @property
    def passed(self) -> bool:
        return self.outcome is Outcome.PASSED

    @property
    def _trespassed(self) -> bool:
        """Whether the kernel wrote outside its outputs."""
        return any(label == "guards" for label, _ in self._details)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        return f"<Verdict {self.outcome} {self.problem}: {self.reason}>"

    def __str__(self) -> str:
        lines = [f"{self.outcome.upper()} {self.problem}", f"  {self.reason}"]
        for label, text in (("cause", self.cause), *self._details, ("note", self.note), ("rerun", self.reproducer)):
            for number, line in enumerate(text.splitlines() if text else ()):
                lines.append(f"  {'' if number else label:{_LABEL_WIDTH - 1}} {line}")
        return "\n".join(lines)
