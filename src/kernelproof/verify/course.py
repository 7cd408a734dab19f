"""One variant's way through the calls of a check."""

import contextlib
import dataclasses
from collections.abc import Iterator

from kernelproof.errors import Unsupported
from kernelproof.ops.base import Pass, Trial
from kernelproof.results.outcome import Outcome
from kernelproof.verify.calling import BadCall, Caller
from kernelproof.verify.failures import first_failure, with_rate
from kernelproof.verify.rig import Rig
from kernelproof.verify.verdict import Verdict


@dataclasses.dataclass
class Course:
    caller: Caller
    repeated: Pass
    declares: tuple[str, ...] = ()  # The cheaper arithmetic that this variant has, beyond the problem's.
    suspects: str = ""  # As `Varied.variants` has it.
    failure: Verdict | None = None
    refusal: str = ""  # Not the exception, whose frames would keep the operands alive.
    raised: bool = False
    is_finished: bool = False  # No lost device kept it from a call.
    screened: list[tuple[Pass, bool]] = dataclasses.field(default_factory=list)  # Hurried calls, and which failed.
    repeats: list[bool] = dataclasses.field(default_factory=list)
    good_calls: int = 0

    @contextlib.contextmanager
    def calling(self, rig: Rig) -> Iterator[None]:
        try:
            yield
        except Unsupported as error:
            self.refusal = str(error) or "the kernel does not support this problem"
        except BadCall as error:
            self.raised_in(rig, error)

    def raised_in(self, rig: Rig, error: BadCall) -> None:
        outcome = Outcome.CRASHED if isinstance(error.__cause__, SystemExit) else Outcome.FAILED
        self.failure = Verdict(str(rig.problem), outcome, str(error), error.hint, _details=(("trace", error.trace),))
        self.raised = True

    def take(self, rig: Rig, trial: Trial, previous: Trial | None) -> None:
        rig.caller = self.caller
        with self.calling(rig):
            if self.failure is None:
                failed = (failure := first_failure(rig, trial, previous)) is not None
                self.failure, self.good_calls = failure, self.good_calls + (not failed)
            else:
                bits = rig.call(trial)
                failed = not rig.is_cleared(bits) and bool(rig.wrong_outputs(bits, trial) or rig.trespasses(trial))
            self.repeats += [failed] * (trial.kind is self.repeated)

    def goes_on(self, trial: Trial) -> bool:
        """After a failure, only to learn its rate."""
        return not (self.refusal or self.raised) and (self.failure is None or trial.kind is self.repeated)

    @property
    def has_failed(self) -> bool:
        return self.failure is not None or any(failed for _, failed in self.screened)

    def verdict(self) -> Verdict | None:
        if self.failure is None:
            return self._unrepeated() if self.has_failed else None
        failure = dataclasses.replace(self.failure, cause=self.suspects or self.failure.cause, _number=self.good_calls)
        rated = any(self.repeats) and len(self.repeats) > 1 and not self.raised
        return with_rate(failure, self.repeats) if rated else failure

    def _unrepeated(self) -> Verdict:
        """What failed once has failed, though nothing more is known of it."""
        number, kind = next((number, kind) for number, (kind, failed) in enumerate(self.screened) if failed)
        reason = f"an output or a guard was wrong in the {kind} pass"
        cause = "intermittent, as a race is: a second check on the same data found nothing; raise --repeat"
        failure = Verdict("", Outcome.FAILED, reason, cause, _number=number)
        repeats = [failed for kind, failed in self.screened if kind is self.repeated]
        return with_rate(failure, repeats) if any(repeats) and len(repeats) > 1 else failure
