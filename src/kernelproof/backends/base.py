"""What a backend is."""

from collections.abc import Callable
from dataclasses import dataclass

from kernelproof.ops.base import Problem
from kernelproof.ops.variant import Variant

TUNING = "tuning"  # The variant in which Triton's autotuner makes trial launches.


@dataclass(frozen=True, slots=True)
class Backend:
    """One library's kernels, or a user's."""

    name: str  # As given to --backend.
    arrays: str | None  # The kind of arrays that it needs; None if the user says.
    # (problem, on_gpu) gives the first variant, which knows of the others. It may raise Unsupported.
    variant_for: Callable[[Problem, bool], Variant]
    # (problem, on_gpu, output, variant) gives Python text that defines its kernel without kernelproof.
    source: Callable[[Problem, bool, str, str], str] | None = None
    lacks_fnuz: bool = False  # Another project's FNUZ tests run as their OCP twins.
