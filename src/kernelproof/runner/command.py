"""Run one command to its end, and pass on what it prints as that comes."""

import contextlib
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.processes import Child, describe_exit
from kernelproof.runner.driver import TICK_S

_GRACE_S = 3.0  # GitHub gives a cancelled job ten, and the clean-up and the report need theirs.


@dataclass(frozen=True, slots=True)
class Ending:
    """How a command has ended."""

    code: int
    expired_s: float | None = None  # The limit that it ran into.
    cancelled: bool = False

    @property
    def is_good(self) -> bool:
        return not (self.code or self.expired_s or self.cancelled)

    def __str__(self) -> str:
        if self.cancelled:
            return "the job was cancelled"
        return "no end within its time limit" if self.expired_s else describe_exit(self.code)


def run_command(
    command: Sequence[str],
    environment: Mapping[str, str],
    cwd: Path,
    *,
    limit_s: float | None,
    write: Callable[[bytes], None],
    is_cancelled: Callable[[], bool],
) -> Ending:
    """Run a command and say how it ended. What it leaves running in its process group ends with it."""
    with contextlib.closing(Child(command, environment, cwd)) as child:

        def relay() -> bool:
            child.read()
            write(piece := bytes(child.output))
            child.output.clear()
            return bool(piece)

        def follow(seconds: float, stop: Callable[[], bool]) -> int | None:
            deadline = time.monotonic() + seconds
            while (code := child.poll()) is None and time.monotonic() < deadline and not stop():
                if not relay():
                    time.sleep(TICK_S)
            return code

        if (code := follow(limit_s or math.inf, is_cancelled)) is None:
            ending = Ending(-signal.SIGTERM, *((None, True) if is_cancelled() else (limit_s, False)))
            child.terminate()
            follow(_GRACE_S, lambda: False)
        else:
            ending = Ending(code)
        child.kill()
        relay()
        return ending
