"""What a backend is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from kernelproof.ops.base import Problem

Kernel = Callable[..., object]


@dataclass(frozen=True, slots=True)
class Backend:
    name: str  # As given to --backend.
    arrays: str | None  # The kind of arrays that it needs; None if the user says.
    kernel_for: Callable[[Problem, bool], Kernel]  # Takes whether it is for a GPU. May raise Unsupported.
    # Python text that defines its kernel without kernelproof. Also takes the output to return, and the variant.
    source: Callable[[Problem, bool, str, str], str] | None = None


@runtime_checkable
class Varied(Protocol):
    """A kernel that is one of several: autotune configs, a library's implementations, or its solutions."""

    def __call__(self, *arguments: Any, **keywords: Any) -> object: ...

    def variants(self) -> tuple[str, Mapping[str, Kernel]]:
        """After a call: the name of the one that ran, and the others by theirs."""
