"""What a backend is."""

from collections.abc import Callable
from dataclasses import dataclass

from kernelproof.ops.base import Problem

Kernel = Callable[..., object]


@dataclass(frozen=True, slots=True)
class Backend:
    name: str  # As given to --backend.
    arrays: str | None  # The kind of arrays that it needs; None if the user says.
    kernel_for: Callable[[Problem], Kernel]  # May raise Unsupported.
