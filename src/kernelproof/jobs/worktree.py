"""A git worktree of our own, in which other commits are built while the user's checkout stays as it is."""

import contextlib
import fcntl
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import InputError, SetupError

_PREFIX = "kernelproof-worktree-"
# git sets these for its hooks. Inherited, they would turn every command on the user's checkout.
_GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_PREFIX")
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CMAKE_PREFIX_PATH")
_FOLDER_VARIABLES = ("PWD", "GITHUB_WORKSPACE", "CI_PROJECT_DIR", "BUILDKITE_BUILD_CHECKOUT_PATH", "WORKSPACE")


class GitError(SetupError):
    """A git command failed."""


def git(folder: Path, *arguments: str) -> str:
    """Run git without the user's hooks, and return what it printed. Ctrl-C lets the command finish."""
    environment = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}
    while True:
        try:
            done = subprocess.run(
                ["git", "-c", f"core.hooksPath={os.devnull}", *arguments],
                cwd=folder,
                env=environment | {"GIT_TERMINAL_PROMPT": "0"},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                start_new_session=True,
                check=False,
            )
        except OSError as error:
            raise GitError(f"git does not start: {error.strerror}") from error
        if done.returncode != -signal.SIGINT:  # Ctrl-C reaches it only before it has left our session, and started.
            break
    if done.returncode:
        message = os.fsdecode(done.stderr or done.stdout).strip().partition("\n")[0]
        raise GitError(f"git {arguments[0]} says {message[:200]!r}")
    return os.fsdecode(done.stdout).removesuffix("\n")


@dataclass(frozen=True, slots=True)
class Repository:
    root: Path

    @classmethod
    def around(cls, folder: Path) -> "Repository":
        try:
            return cls(Path(git(folder, "rev-parse", "--show-toplevel")))
        except GitError as error:
            raise InputError(f"the job file must be in a git repository to build other commits; {error}") from None

    def commit_of(self, revision: str) -> str:
        """Return the full hash of a revision. As in `git checkout`, `A...B` is the commit at which the two parted."""
        left, dots, right = revision.partition("...")
        try:
            if dots:
                return git(self.root, "merge-base", self.commit_of(left or "HEAD"), self.commit_of(right or "HEAD"))
            return git(self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except GitError:
            raise InputError(f"{revision[:80]!r} is not a commit of this repository; correct it, or fetch it") from None

    def subject_of(self, commit: str) -> str:
        return git(self.root, "show", "--no-patch", "--no-show-signature", "--format=%s", commit)

    @contextlib.contextmanager
    def worktree(self, commit: str) -> Iterator["Worktree"]:
        """Check a commit out into a temporary folder, and remove every trace of it afterwards."""
        self._remove_abandoned_worktrees()
        try:
            holder = Path(tempfile.mkdtemp(prefix=_PREFIX)).resolve()
        except OSError as error:
            raise SetupError(f"cannot make a worktree: {error.strerror}; point TMPDIR elsewhere") from error
        path = holder / self.root.name
        with _locked(holder):
            try:
                git(self.root, "worktree", "add", "--quiet", "--detach", str(path), commit)
                yield Worktree(path, self)
            finally:
                self._remove_worktree(path)

    def _remove_worktree(self, path: Path) -> None:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(GitError):  # It may never have been added.
            git(self.root, "worktree", "remove", "--force", "--force", str(path))
        shutil.rmtree(path.parent, ignore_errors=True)

    def _remove_abandoned_worktrees(self) -> None:
        """Remove those of our worktrees whose process was killed outright."""
        for name in re.findall("(?m)^worktree (.*)", git(self.root, "worktree", "list", "--porcelain")):
            path = Path(name)
            if not re.fullmatch(rf"{_PREFIX}\w{{8}}", path.parent.name) or path == self.root:
                continue
            # One whose folder we cannot see may be at work in another container.
            with contextlib.suppress(OSError), _locked(path.parent):
                self._remove_worktree(path)


@dataclass(frozen=True, slots=True)
class Worktree:
    path: Path
    repository: Repository

    def check_out(self, commit: str, *, keep_build: bool) -> None:
        git(self.path, "checkout", "--quiet", "--force", "--detach", commit, "--")
        if not keep_build:
            git(self.path, "clean", "-ffdxq")

    def twin_of(self, path: Path) -> Path | None:
        """Return the place here of a path in the user's checkout, or None for a path outside it."""
        for form in (Path(os.path.normpath(path)), Path(os.path.realpath(path))):
            if path.is_absolute() and form.is_relative_to(self.repository.root):
                return self.path / form.relative_to(self.repository.root)
        return None

    def redirected(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return the variables with those that lead into the user's checkout leading here instead.

        A search path keeps its old entry after the new one, since it may name tools that git does not track.
        """
        result = {name: value for name, value in environment.items() if name not in _GIT_LOCATIONS}
        for name in _FOLDER_VARIABLES:
            if twin := self.twin_of(Path(result.get(name, ""))):
                result[name] = str(twin)
        for name in _SEARCH_PATHS:
            entries = []
            for entry in result[name].split(os.pathsep) if result.get(name) else ():
                entries += [*self._twins([entry]), entry]
            if name == "PYTHONPATH":
                entries += [twin for twin in self._twins(_editable_folders()) if twin not in entries]
            if entries:
                result[name] = os.pathsep.join(entries)
        return result

    def _twins(self, folders: Sequence[str]) -> list[str]:
        """Return the twins of those folders that have one. kernelproof itself must stay the one that is running."""
        ours = Path(__file__).resolve().parents[2]
        twins = (self.twin_of(Path(folder)) for folder in folders if Path(folder).resolve() != ours)
        return [str(twin) for twin in twins if twin]


def _editable_folders() -> list[str]:
    """List the folders from which this interpreter imports projects that were installed with `pip install -e`."""
    # The first entry is the script's folder, or the current one.
    folders = [entry for entry in sys.path[0 if sys.flags.safe_path else 1 :] if not entry.startswith(sys.prefix)]
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools maps the packages of a project that has no src folder.
            folders += [str(Path(path).parent) for path in getattr(module, "MAPPING", {}).values()]
    return folders


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Hold a folder's lock. Raises BlockingIOError if another process has it."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
