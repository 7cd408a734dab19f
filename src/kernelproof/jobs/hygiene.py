"""Tidy the folders of a shared runner. This often runs as root, in folders that a pull request has written to."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

UNREAD_DAYS = 14


def prune(folder: Path, now_s: float) -> int:
    """Remove the files that nothing has read or written for two weeks. Returns how many."""
    removed = 0
    for parent, name, status in _entries(folder):
        if not stat.S_ISDIR(status.st_mode) and max(status.st_atime, status.st_mtime) < now_s - UNREAD_DAYS * 86400:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=parent)
                removed += 1
    return removed


def hand_back(folder: Path, owner: tuple[int, int]) -> None:
    for parent, name, status in _entries(folder):
        # A file with a second name may lie outside too. Whoever owns its folder can still remove it.
        if (status.st_uid, status.st_gid) != owner and (stat.S_ISDIR(status.st_mode) or status.st_nlink == 1):
            with contextlib.suppress(FileNotFoundError):
                os.chown(name, *owner, dir_fd=parent, follow_symlinks=False)


def _entries(folder: Path) -> Iterator[tuple[int, str, os.stat_result]]:
    """Walk one file system below a folder. It goes by descriptors, so a folder swapped for a link leads nowhere."""
    device = folder.stat().st_dev
    for _, folders, files, parent in os.fwalk(folder.resolve()):
        for name in [*folders, *files]:
            with contextlib.suppress(FileNotFoundError):
                status = os.stat(name, dir_fd=parent, follow_symlinks=False)
                if stat.S_ISDIR(status.st_mode) and status.st_dev != device:
                    folders.remove(name)
                else:
                    yield parent, name, status
