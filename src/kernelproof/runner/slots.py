"""The places that workers run in."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from kernelproof.errors import SetupError
from kernelproof.runner.driver import Launch
from kernelproof.runner.workers.link import GPU_LOCK, open_lock


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SetupError(f"cannot set up a worker: {error}; make room, or point TMPDIR elsewhere") from error


class Slot:
    """One of the `-j` workers. Each process that it runs gets a new, empty folder."""

    def __init__(self, environment: Mapping[str, str], parent: Path) -> None:
        self._environment = environment
        self._parent = parent
        self._held: contextlib.ExitStack | None = None

    @property
    def has_gpu_lock(self) -> bool:
        """Whether its processes take turns on their GPU."""
        return GPU_LOCK in self._environment

    def take(self, *, lock_gpu: bool = False) -> Launch | None:
        """Prepare the slot for one process. The result is None if another process has the GPU's lock."""
        with contextlib.ExitStack() as held, disk_errors():
            environment = dict(self._environment)
            if lock_gpu and (path := environment.pop(GPU_LOCK, None)):
                fd = open_lock(path)
                held.callback(os.close, fd)
                try:
                    fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return None
            folder = Path(tempfile.mkdtemp(prefix="", dir=self._parent))
            held.callback(shutil.rmtree, folder, ignore_errors=True)
            (folder / "t").mkdir()
            self._held = held.pop_all()
        return Launch(environment | {"TMPDIR": str(folder / "t")}, folder)

    def release(self) -> None:
        if self._held:
            self._held.close()
            self._held = None
