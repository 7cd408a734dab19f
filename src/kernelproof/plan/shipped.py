"""Which cases have a kernel in a built library: as its own heuristic says, or else by their problem types."""

import collections
import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kernelproof.backends.blaslt.hip_files import library_below
from kernelproof.binaries.files import File, in_parallel, is_index, read_file, walk
from kernelproof.binaries.libraries import HIPBLASLT, find_libraries
from kernelproof.binaries.problem_types import ProblemType
from kernelproof.errors import InputError, SetupError, note
from kernelproof.ops import make_problem
from kernelproof.ops.matmul import MATMUL
from kernelproof.plan.case import Case
from kernelproof.plan.heuristic import Choices, ask_heuristic
from kernelproof.results.phrases import counted
from kernelproof.targets.chip import Target
from kernelproof.targets.chips import Chips

_KEYS = list(MATMUL.schema.keys)
_TYPE_KEYS = set(_KEYS[_KEYS.index("dtype") : _KEYS.index("subnormals")]) - {"batch"}
_ONLY_TYPES = "only problem types were compared"


@dataclass(frozen=True, slots=True)
class Kernel:
    index: int  # Of its solution.
    name: str


class Finding(NamedTuple):
    """What a library has for one case on one chip."""

    has_kernel: bool
    lack: str = "the library has no kernel for its problem type"
    kernel: Kernel | None = None  # Only the heuristic names it.


class Shipped:
    def __init__(self, path: Path, chips: Chips) -> None:
        files = list(in_parallel(lambda each: read_file(each, {}) if is_index(each) else File(each), walk(path)))
        for file in (file for file in files if file.damage):
            raise InputError(f"{file.path}: {file.damage}; `kernelproof audit` lists any other faults")
        self._types = collections.defaultdict[str, set[ProblemType]](set)
        self._path, self._hipblaslt_chips = path, set[str]()
        for library in find_libraries(files, chips):
            if library.owner == HIPBLASLT:
                self._hipblaslt_chips.update(library.served)
            for target in library.served:
                self._types[target] |= library.problem_types(target)
        if not any(self._types.values()):
            raise InputError(f"{path} holds no Tensile index with solutions; give a library's folder, or its prefix")
        self.targets: Sequence[Target] = [chips.detected(name) for name in self._types]
        self._known: dict[tuple[str, tuple[str, ...]], bool] = {}
        self._choices: dict[str, Choices] = {}

    def ask_heuristic(self, cases: Sequence[Case], targets: Sequence[Target], compute_units: int | None) -> None:
        """Let hipBLASLt itself answer for the chips that it serves, and say where only problem types can."""
        stated = [case for case in cases if _is_stated(case)]
        if unstated := len(cases) - len(stated):
            note(
                f"the library was not searched for the kernels of {counted(unstated, 'case')}, "
                "which kernelproof cannot express as a matmul problem"
            )
        distinct = {str(target): target for target in targets}.values()
        served = [target for target in distinct if target.chip.name in self._hipblaslt_chips]
        if not (served and stated):
            return
        if (file := library_below(self._path)) is None:
            note(f"{self._path} holds no libhipblaslt.so, so {_ONLY_TYPES}; give the prefix to ask its heuristic")
            return

        def ask(target: Target) -> Choices | SetupError:
            try:
                return ask_heuristic(file, target, stated, compute_units)
            except SetupError as error:
                return error

        for target, choices in zip(served, in_parallel(ask, served), strict=True):
            if isinstance(choices, SetupError):
                note(f"{target}: {_ONLY_TYPES}, since hipBLASLt's heuristic cannot be asked: {choices}")
                continue
            self._choices[str(target)] = choices
            unasked = collections.Counter(each.reason for each in choices.by_case.values() if not each.was_asked)
            note(
                f"{target}: the heuristic of hipBLASLt {choices.version} answered for "
                f"{counted(len(choices.by_case) - unasked.total(), 'case')}, "
                f"assuming {choices.compute_units} compute units"
            )
            for reason, count in unasked.items():
                note(f"{target}: for {counted(count, 'case')} {_ONLY_TYPES}, since {reason}")

    def find(self, case: Case, target: Target) -> Finding | None:
        """None for a case that is no plain matmul of ours."""
        if case.unsupported or (pairs := _type_pairs(case.id)) is None:
            return None
        choices = self._choices.get(str(target))
        if choices is None or not (answer := choices.by_case[case.id]).was_asked:
            return Finding(self._has_problem_type(pairs, target))
        if answer.index is None:
            return Finding(False, f"the library has no kernel: {answer.reason}")
        return Finding(True, kernel=Kernel(answer.index, choices.kernels[answer.index]))

    def _has_problem_type(self, pairs: tuple[str, ...], target: Target) -> bool:
        if (key := (target.chip.name, pairs)) not in self._known:
            fields = {"m": 1, "n": 1, "k": 4, **dict(pair.partition("=")[::2] for pair in pairs)}
            keys, fnuz = make_problem("matmul", fields).fields(defaults=True), target.chip.fp8 == "fnuz"
            self._known[key] = any(each.serves(keys, fnuz=fnuz) for each in self._types.get(target.chip.name, ()))
        return self._known[key]


def _is_stated(case: Case) -> bool:
    return not case.unsupported and _type_pairs(case.id) is not None


@functools.cache
def _type_pairs(name: str) -> tuple[str, ...] | None:
    op, _, rest = name.partition("#")[0].partition(":")
    if op != "matmul" or "groups=" in rest or "sparse=" in rest or "dtype_b=i" in rest or "dtype_b=u" in rest:
        return None
    return tuple(sys.intern(pair) for pair in rest.split(",") if pair.partition("=")[0] in _TYPE_KEYS)
