"""See which libraries a suite's processes load, and which folders of kernels they read.

glibc's loader logs each library as it starts it, in every descendant and however briefly it lives. A look at their
memory maps now and then covers those that have dropped their environment or closed the log.
"""

import contextlib
import ctypes
import os
import re
import struct
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_STARTED = re.compile(rb"calling init: (.+)\n")
_MAPPED = re.compile(rb" r.xp [^/\n]*(/.*?)(?: \(deleted\))?$", re.MULTILINE)
_PERIOD_S = 0.1
_IN_OPEN, _IN_ISDIR = 0x20, 0x4000_0000
_EVENT = struct.Struct("iIII")


class Watch:
    def __init__(self, logs: Path, watched: Iterable[Path]) -> None:
        """Start to watch files, and folders of files. The loader writes into `logs`, which is an empty folder."""
        self.libraries: set[Path] = set()  # As the loader was given them, which may be from any folder.
        self.opened: set[Path] = set()  # Among those watched: each that was opened, or may have been.
        self.files_read: set[Path] = set()  # In the watched folders: each that was seen to be opened.
        self.missed_some = False
        self.environment = {"LD_DEBUG": "files", "LD_DEBUG_OUTPUT": str(logs / "ld")}
        self._logs, self._due = logs, 0.0
        self._positions: dict[str, int] = {}
        self._others = set(psutil.Process().children(recursive=True))
        self._libc = ctypes.CDLL(None)
        self._inotify = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watched: dict[int, Path] = {}
        for path in watched:
            if (number := self._libc.inotify_add_watch(self._inotify, os.fsencode(path), _IN_OPEN)) < 0:
                self.opened.add(path)  # The host is out of watches, so it may have been.
                self.missed_some = True
            self._watched[number] = path

    def poll(self, *, now: bool = False) -> None:
        if not now and time.monotonic() < self._due:
            return
        began = time.monotonic()
        names = self._logged()
        for process in set(psutil.Process().children(recursive=True)) - self._others:
            with contextlib.suppress(OSError):
                names.update(_MAPPED.findall(Path(f"/proc/{process.pid}/maps").read_bytes()))
        self.libraries.update(Path(os.fsdecode(name)) for name in names)
        self._read_events()  # Last, since a library is opened before it is logged.
        self._due = time.monotonic() + max(_PERIOD_S, 10 * (time.monotonic() - began))

    def close(self) -> None:
        if self._inotify >= 0:
            os.close(self._inotify)

    def _logged(self) -> set[bytes]:
        names = set()
        for entry in os.scandir(self._logs):
            if entry.stat().st_size > (position := self._positions.get(entry.name, 0)):
                with Path(entry).open("rb") as file:
                    file.seek(position)
                    text = file.read()
                self._positions[entry.name] = position + text.rfind(b"\n") + 1
                names.update(_STARTED.findall(text))
        return names

    def _read_events(self) -> None:
        with contextlib.suppress(OSError):  # There are no more.
            while events := os.read(self._inotify, 1 << 16):
                at = 0
                while at < len(events):
                    number, mask, _, length = _EVENT.unpack_from(events, at)
                    name = events[at + _EVENT.size : at + _EVENT.size + length].rstrip(b"\0")
                    at += _EVENT.size + length
                    if number < 0:  # Events were lost.
                        self.opened.update(self._watched.values())
                        self.missed_some = True
                    elif mask & _IN_OPEN and not mask & _IN_ISDIR:
                        self.opened.add(self._watched[number])
                        if name:
                            self.files_read.add(self._watched[number] / os.fsdecode(name))
                        else:  # A library, of which one opening is enough.
                            self._libc.inotify_rm_watch(self._inotify, number)
