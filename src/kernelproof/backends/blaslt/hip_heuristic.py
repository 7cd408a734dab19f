"""Ask hipBLASLt which kernels it would launch on a chip, with no GPU.

The library reads the chip once, so each chip needs a process of its own.
"""

import ctypes
import mmap
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec

from kernelproof.backends.blaslt.api import LibraryError, Plan, Solution
from kernelproof.backends.blaslt.hip import USUAL_WORKSPACE_BYTES
from kernelproof.backends.blaslt.hip_files import load_library
from kernelproof.backends.blaslt.hip_library import HipLibrary
from kernelproof.errors import KernelproofError, Unsupported
from kernelproof.ops import parse_problem
from kernelproof.standin.runtime import Launch, load_stand_in, runtime_needed_by
from kernelproof.targets.chip import Chip

KernelsIn = Callable[[Path], Collection[str]]  # The names of the kernels in a code object.


class Question(msgspec.Struct, frozen=True):
    library: str  # Its file.
    chip: Chip
    features: str
    compute_units: int
    problems: list[tuple[str, str]]  # Each with the name of the solution that it asks for, if any.


class Answer(msgspec.Struct, frozen=True, array_like=True, gc=False):
    index: int | None = None  # Of the solution that would run.
    reason: str = ""  # Why there is none.
    was_asked: bool = True  # False for a problem that the backend cannot put to the library.


class Answers(msgspec.Struct, frozen=True):
    version: str
    answers: list[Answer]  # In the order of the problems.
    kernels: dict[int, str]  # By the solution's index.


class _NoLaunches:
    """An executor that finds kernels as a GPU's runtime does, and drops every launch."""

    def __init__(self, kernels_in: KernelsIn) -> None:
        self._kernels_in = kernels_in

    def has_kernel(self, file: Path, kernel: str) -> bool:
        return kernel in self._kernels_in(file)

    def execute(self, launch: Launch) -> None:
        pass


def answer(question: Question, kernels_in: KernelsIn) -> Answers:
    stand_in = load_stand_in(runtime_needed_by(Path(question.library)))
    chip = question.chip
    stand_in.pose_as(chip.name + question.features, compute_units=question.compute_units, wave_size=chip.wave or 64)
    stand_in.executor = _NoLaunches(kernels_in)
    library = HipLibrary(*load_library(Path(question.library)), chip)
    with mmap.mmap(-1, USUAL_WORKSPACE_BYTES) as memory:  # It stands for every operand, and is never touched.
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        answers = [_answer(library, line, name, address) for line, name in question.problems]
    indexes = {each.index for each in answers if each.index is not None}
    return Answers(library.version, answers, {index: library.kernel_name(index) for index in indexes})


def _answer(library: HipLibrary, line: str, solution_name: str, address: int) -> Answer:
    """Take a problem as far as the backend would, up to the launch."""
    try:
        gemm = library.gemm_of(parse_problem(line))
    except Unsupported as error:
        return Answer(reason=str(error), was_asked=False)
    try:
        plan = library.plan(gemm, USUAL_WORKSPACE_BYTES)
        solution = library.solution_named(solution_name, plan) if solution_name else _first_choice(library, plan)
        # The heuristic also answers for arguments that the call itself refuses, and for code that is not there.
        plan.run(solution, dict.fromkeys(("a", "b", "c", "out", *gemm.extras), address), address, stream=0)
    except KernelproofError as error:
        return Answer(reason=str(error).removeprefix("no kernel: "))
    except LibraryError as error:
        return Answer(reason=f"its solution does not launch ({error}); `kernelproof audit` says if code is missing")
    return Answer(solution.algo.index)


def _first_choice(library: HipLibrary, plan: Plan) -> Solution:
    """The heuristic's choice. It is not asked about types with no solution, which take it a thousand times as long."""
    # Kernels with block scales may be generated on demand, and the heuristic may take one in f32 for TF32.
    is_listed = not plan.gemm.has_block_scales and plan.gemm.compute != "tf32"
    if is_listed and not library.indexes_for_types(plan.gemm):
        raise Unsupported("there is none for these types and transposes")
    return plan.first_choice()
