"""The one family of errors, and remarks on stderr. Only the command line turns an error into an exit code."""

import contextlib
import difflib
import enum
import importlib
import sys
from collections.abc import Iterable, Iterator
from types import ModuleType


class ExitCode(enum.IntEnum):
    GOOD = 0
    FINDINGS = 1
    BAD_INPUT = 2
    NOTHING_RUN = 3  # Also a failed set-up.


class KernelproofError(Exception):
    """Base of every error that kernelproof raises on purpose."""


class InputError(KernelproofError, ValueError):
    """A problem, file or option is wrong. The message gives the place, the value and the way out."""


class SetupError(KernelproofError):
    """The machine lacks something that the work needs, such as a GPU or a package."""


class Unsupported(KernelproofError):
    """Raised by a kernel that has no implementation for the problem that it was given."""


def unknown(what: str, value: str, known: Iterable[str], *, aliases: Iterable[str] = ()) -> InputError:
    """The error for a mistyped name, with the nearest valid spelling."""
    names = list(map(str, known))
    nearest = difflib.get_close_matches(value.lower()[:80], [*names, *aliases], n=1, cutoff=0.55)
    hint = f"did you mean {nearest[0]!r}? Known" if nearest else "expected one of"
    return InputError(f"unknown {what} {value[:80]!r}; {hint}: {', '.join(names)}")


@contextlib.contextmanager
def about(place: str) -> Iterator[None]:
    """Put the place before the message of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def import_needing(module: str, user: str) -> ModuleType:
    """One of ours that imports torch or Triton, which `user` needs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = "triton" if error.name == "triton" else "torch"
        raise SetupError(f"{user} needs {package} ({error}); install it with: pip install {package}") from error


def note(text: str) -> None:
    """Print a remark for people on stderr, where it cannot mix with the data on stdout."""
    print(text, file=sys.stderr)
