"""Check one case after another, where each depends on the verdicts so far, in a worker that may crash or hang."""

import time
from pathlib import Path

from kernelproof.errors import SetupError
from kernelproof.processes import describe_exit
from kernelproof.results.outcome import Outcome
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import TICK_S, Judged, Launch, Started
from kernelproof.runner.drivers.cases import CasesDriver

_STARTUP_S = 600


class Prober:
    def __init__(self, driver: CasesDriver, launch: Launch, limit_s: float) -> None:
        self._driver, self._launch, self._limit_s = driver, launch, limit_s
        self._session: ChannelSession | None = None

    def check(self, problem: str, script: Path | None = None) -> Judged:
        """The symptom is one that other sizes and types keep. With `script`, a failing call is written there."""
        session = self._session = self._session or self._driver.serve(self._launch)
        session.ask({"id": problem, "script": script and str(script)})
        verdict = self._wait(session, problem)
        if not verdict.clean and verdict.outcome in (Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT, Outcome.NOT_RUN):
            self.close()
        return verdict

    def close(self) -> None:
        if self._session:
            self._session.close()
            self._session = None

    def _wait(self, session: ChannelSession, problem: str) -> Judged:
        deadline, started = time.monotonic() + _STARTUP_S, False
        while True:
            code = session.child.poll()
            for event in session.events(last=code is not None):
                if isinstance(event, Judged):
                    return event
                if isinstance(event, Started):
                    deadline, started = time.monotonic() + self._limit_s, True
            if code is not None or time.monotonic() > deadline:
                break
            time.sleep(TICK_S)
        reason = f"no end in {self._limit_s:g} s" if code is None else f"its process ended with {describe_exit(code)}"
        if not started:
            raise SetupError(f"the worker did not start. It printed:\n{session.last_words(None)}")
        outcome = Outcome.TIMEOUT if code is None else Outcome.CRASHED
        return Judged(problem, outcome, reason, f"{outcome.upper()} {problem}\n  {reason}", symptom=reason)
