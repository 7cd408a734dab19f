"""What a backend is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from kernelproof.ops.base import Problem

Kernel = Callable[..., object]
TUNING = "tuning"  # The variant in which Triton's autotuner makes trial launches.


@dataclass(frozen=True, slots=True)
class Backend:
    name: str  # As given to --backend.
    arrays: str | None  # The kind of arrays that it needs; None if the user says.
    kernel_for: Callable[[Problem, bool], Kernel]  # Takes whether it is for a GPU. May raise Unsupported.
    # Python text that defines its kernel without kernelproof. Also takes the output to return, and the variant.
    source: Callable[[Problem, bool, str, str], str] | None = None
    lacks_fnuz: bool = False  # Another project's FNUZ tests run as their OCP twins.


@runtime_checkable
class Varied(Protocol):
    """A kernel that is one of several: autotune configs, a library's implementations, or its solutions."""

    def __call__(self, *arguments: Any, **keywords: Any) -> object: ...

    def variants(self, most: int | None) -> tuple[str, Mapping[str, Kernel]]:
        """After a call: the name of the one that ran, and the others by theirs.

        No more than `most` are needed, and None asks for the usual ones. Each, this one too, may have:
            declares: The names of cheaper arithmetic that it is allowed.
            is_ordered: It works only on the current stream.
            around: A context manager for the whole of a call, with its way back through autograd.
            suspects: It is the first one, used in another way. It counts only if it fails alone, with this cause.
        """
