"""The files of a repository, and those that a pull request changes. Names are bytes from the root, as git has them."""

import hashlib
import os
import re
import subprocess
from codecs import BOM_UTF8, BOM_UTF16_BE, BOM_UTF16_LE
from pathlib import Path

from kernelproof.errors import InputError, KernelproofError


class Unknown(KernelproofError):
    """The files cannot be found out. The message says why."""


def repository_root(file: Path) -> Path:
    """Return the root of the repository that holds a file, or the current folder if there is none."""
    folder = file.parent.resolve()
    return next((each for each in (folder, *folder.parents) if os.path.lexists(each / ".git")), Path.cwd())


def tracked_files(root: Path) -> list[bytes]:
    return _git(root, "ls-tree", "-r", "-z", "--name-only", "HEAD").split(b"\0")[:-1]


def checked_out_commit(folder: Path) -> str:
    """Return git's HEAD, or empty text outside a repository."""
    try:
        return _git(folder, "rev-parse", "--verify", "HEAD").decode().strip()
    except Unknown:
        return ""


def uncommitted_digest(folder: Path) -> str:
    """Return a digest of how the tracked files differ from HEAD. It is empty if they do not, or git cannot tell."""
    try:
        patch = _git(folder, "diff-index", "--patch", "--binary", "HEAD", "--")
    except Unknown:
        return ""
    return hashlib.sha256(patch).hexdigest() if patch else ""


def merged_files(root: Path, head: str) -> list[bytes]:
    """List the files that HEAD, the merge of the commit `head`, changes in the base. No blob is read."""
    parents = _git(root, "rev-parse", "HEAD^@").decode().split()
    # A branch may itself end in a merge, whose first parent is not the base.
    if parents[1:] != [head]:
        raise Unknown("HEAD is not the pull request's merge commit with its parents; check out with fetch-depth: 2")
    # With no search for renames, a renamed file is there under both names.
    flags = ("-r", "-z", "--name-only", "--no-renames", "--ignore-submodules=none")
    return _git(root, "diff-tree", *flags, parents[0], "HEAD", "--").split(b"\0")[:-1]


def listed_files(listing: bytes, place: str) -> list[bytes]:
    """Read the names of `--changed`: one on each line, or with NUL bytes between them."""
    if listing.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):  # Its NULs would split every name into letters.
        raise InputError(f"{place} is UTF-16; save it as UTF-8")
    names = (
        listing.split(b"\0") if b"\0" in listing else [*map(bytes.strip, listing.removeprefix(BOM_UTF8).splitlines())]
    )
    for name in names:
        if name.startswith(b"/") or (re.match(rb'"|[A-Z]\d*\t', name) and b"\0" not in listing):
            raise InputError(
                f"{place}: {os.fsdecode(name[:80])!r} is quoted or absolute, or has a status; "
                "give the output of git diff -z --name-only --no-renames"
            )
    if not any(names):  # Which is also what a failed command leaves in a pipe.
        raise Unknown("the list of --changed is empty")
    return [name.removeprefix(b"./") for name in names if name]


def _git(root: Path, *arguments: str) -> bytes:
    # A partial clone would fetch what it lacks.
    environment = os.environ | {"GIT_ALLOW_PROTOCOL": "", "GIT_NO_LAZY_FETCH": "1"}
    try:
        done = subprocess.run(["git", *arguments], cwd=root, env=environment, capture_output=True, check=False)
    except OSError as error:
        raise Unknown(f"git does not start: {error.strerror}") from error
    if done.returncode:
        said = os.fsdecode(done.stderr).partition("\n")[0]
        raise Unknown(f"git {arguments[0]} says {said[:200]!r}")
    return done.stdout
