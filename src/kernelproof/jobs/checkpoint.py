"""What a stopped job needs, beside its run folder, to be resumed.

Exported variables may be secrets, and the results of the running step are not scrubbed yet. So both lie in a temporary
folder that only the job's user can read, and the run folder only names it.
"""

import contextlib
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

import msgspec

from kernelproof.errors import InputError
from kernelproof.runner.slots import disk_errors

CHECKPOINT_FILE = ".resume.json"  # It is there until the job has written its reports.
_PREFIX = "kp-job-"


class _Saved(msgspec.Struct):
    """What the run folder holds."""

    private_folder: str  # Its name within the temporary folder.
    uncommitted: str  # A digest of the uncommitted changes after the last command, which may have edited sources.
    exporters: list[int] = []  # The places in the schedule of the steps that exported variables.
    unjudged: list[int] = []  # Those of the steps whose failures have yet to be run on the base.
    has_built_base: bool = False  # That build may have replaced files of the job's own.


class Checkpoint:
    """Saves what each step leaves for later ones, and gives it back to a resumed job."""

    def __init__(self, run_folder: Path, uncommitted: str, *, resume: bool) -> None:
        self._file = run_folder / CHECKPOINT_FILE
        saved = self._read()
        if resume and saved and saved.uncommitted != uncommitted:
            raise InputError(
                f"the sources have been edited since the job in {run_folder} was stopped; "
                "run it again into another folder, without --resume"
            )
        folder = saved and _our_folder(saved.private_folder)
        if folder and not resume:
            shutil.rmtree(folder, ignore_errors=True)
        # Without the private folder, this is probably another machine or container.
        self.are_builds_intact = bool(resume and folder and saved and not saved.has_built_base)
        with disk_errors():
            self._folder = folder if folder and resume else Path(tempfile.mkdtemp(prefix=_PREFIX))
            self.scratch = self._folder / "scratch"  # Nothing in it outlives this process.
            shutil.rmtree(self.scratch, ignore_errors=True)
            self.scratch.mkdir(exist_ok=True)
        self._saved = _Saved(self._folder.name, uncommitted)
        if saved and resume:
            self._saved = msgspec.structs.replace(saved, private_folder=self._folder.name)
        self._write()

    def run_folder_of(self, place: int) -> Path:
        """Return the folder that a step with tests writes its results to as they come."""
        return self._folder / f"step-{place}"

    def exports_of(self, place: int) -> dict[str, str] | None:
        """Return what a finished step has exported, or None if that is lost."""
        if place not in self._saved.exporters:
            return {}
        try:
            return msgspec.json.decode((self._folder / f"exports-{place}").read_bytes(), type=dict[str, str])
        except (OSError, msgspec.DecodeError):
            return None

    def save(self, place: int, exports: Mapping[str, str], uncommitted: str | None) -> None:
        """Save what a step has exported. Call this before the run folder says that the step has ended."""
        self._saved.exporters = [other for other in self._saved.exporters if other != place]
        if exports:
            self._saved.exporters.append(place)
            with contextlib.suppress(OSError):
                (self._folder / f"exports-{place}").write_bytes(msgspec.json.encode(exports))
        if uncommitted is not None:
            self._saved.uncommitted = uncommitted
        self._write()

    def is_unjudged(self, place: int) -> bool:
        return place in self._saved.unjudged

    def set_unjudged(self, place: int, is_unjudged: bool) -> None:
        self._saved.unjudged = [other for other in self._saved.unjudged if other != place]
        if is_unjudged:
            self._saved.unjudged.append(place)
        self._write()

    def note_base_build(self) -> None:
        self._saved.has_built_base = True
        self._write()

    def close(self, *, is_finished: bool, keeps_private_folder: bool) -> None:
        shutil.rmtree(self.scratch if keeps_private_folder and not is_finished else self._folder, ignore_errors=True)
        if is_finished:
            with contextlib.suppress(OSError):
                self._file.unlink()

    def _read(self) -> _Saved | None:
        try:
            return msgspec.json.decode(self._file.read_bytes(), type=_Saved)
        except (OSError, msgspec.DecodeError):
            return None

    def _write(self) -> None:
        with contextlib.suppress(OSError):  # The journal will say that the folder cannot be written.
            draft = self._file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(self._saved))
            draft.replace(self._file)


def _our_folder(name: str) -> Path | None:
    """Return the private folder of this name, if it is still there and nobody else could have written to it."""
    if not re.fullmatch(rf"{_PREFIX}\w+", name):
        return None
    folder = Path(tempfile.gettempdir(), name)
    try:
        status = folder.lstat()
    except OSError:
        return None
    is_private = stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077
    return folder if is_private else None
