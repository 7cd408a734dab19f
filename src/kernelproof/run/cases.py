"""Check planned cases through one backend."""

import time
from dataclasses import dataclass

from kernelproof.backends.base import Backend
from kernelproof.devices.base import Device
from kernelproof.errors import SetupError, Unsupported
from kernelproof.plan.case import Case
from kernelproof.results.outcome import Outcome, Result
from kernelproof.verify.calling import Caller, Options
from kernelproof.verify.check import check_problem


@dataclass(frozen=True, slots=True)
class Lane:
    """A backend, and where and how it is checked."""

    backend: Backend
    device: Device
    options: Options

    def run(self, case: Case) -> Result:
        started = time.perf_counter()
        outcome, reason, detail = self._check(case)
        if outcome is Outcome.UNSUPPORTED and case.built_in:
            outcome = Outcome.SKIPPED
        duration_s = round(time.perf_counter() - started, 6)
        return Result(self.backend.name, case.id, outcome, reason, detail, duration_s, case.source)

    def _check(self, case: Case) -> tuple[Outcome, str, str]:
        if case.problem is None:
            return Outcome.UNSUPPORTED, case.unsupported, ""
        try:
            kernel = self.backend.kernel_for(case.problem)
            if case.built_in and (keywords := Caller(kernel, case.problem).not_taken):
                raise Unsupported(f"the kernel takes no {', '.join(keywords)}")
            verdict = check_problem(kernel, case.problem, self.device, self.options, self.backend.name)
        except Unsupported as error:
            return Outcome.UNSUPPORTED, str(error), ""
        except SetupError as error:
            return Outcome.NOT_RUN, str(error), ""
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # Such as pytest.skip(), which `check` lets through to pytest.
            return Outcome.FAILED, f"{type(error).__name__}: {error}", ""
        if verdict.outcome is Outcome.FAILED:
            return verdict.outcome, "; ".join(filter(None, (verdict.reason, verdict.cause))), str(verdict)
        return verdict.outcome, (verdict.note or "") if verdict.passed else verdict.reason, ""
