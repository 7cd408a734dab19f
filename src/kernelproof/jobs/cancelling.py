"""Cancel a job from another process. A CI system's signal does not reach one that runs under `docker exec`."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from kernelproof.errors import SetupError

_FILE = ".running"
_WAIT_S = 240  # GitHub gives the steps of a cancelled job five minutes in all.


def _identity(process: psutil.Process) -> str:
    """Process numbers are used again."""
    return f"{process.pid} {process.create_time():.0f}"


@contextlib.contextmanager
def cancellable(folder: Path) -> Iterator[None]:
    with contextlib.suppress(OSError):  # The journal will say that the folder cannot be written.
        (folder / _FILE).write_text(_identity(psutil.Process(os.getpid())))
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            (folder / _FILE).unlink()


def cancel(folder: Path) -> bool:
    """Wait until it has cleaned up and reported. False if no job was writing to this folder."""
    try:
        noted = (folder / _FILE).read_text()
        process = psutil.Process(int(noted.split()[0]))
        if _identity(process) != noted:
            return False
        process.terminate()
    except (OSError, ValueError, IndexError, psutil.NoSuchProcess):
        return False
    except psutil.AccessDenied:
        raise SetupError(f"the job in {folder} is another user's; cancel it as that user") from None
    deadline = time.monotonic() + _WAIT_S
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                raise SetupError(f"the job in {folder} has not ended after {_WAIT_S} s; give its cleanup a timeout")
            time.sleep(0.05)
    return True
