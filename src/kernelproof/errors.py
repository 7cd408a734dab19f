"""The one family of errors. Only the command line turns them into exit codes."""

import difflib
from collections.abc import Iterable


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
