"""Which cases have a kernel in a built library, by their problem types."""

import collections
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelproof.binaries.files import File, in_parallel, is_index, read_file, walk
from kernelproof.binaries.libraries import find_libraries
from kernelproof.binaries.problem_types import ProblemType
from kernelproof.errors import InputError
from kernelproof.ops import make_problem
from kernelproof.ops.matmul import MATMUL
from kernelproof.plan.case import Case
from kernelproof.targets.chip import Target
from kernelproof.targets.chips import Chips

_KEYS = list(MATMUL.schema.keys)
_TYPE_KEYS = set(_KEYS[_KEYS.index("dtype") : _KEYS.index("subnormals")]) - {"batch"}


class Shipped:
    def __init__(self, path: Path, chips: Chips) -> None:
        files = list(in_parallel(lambda each: read_file(each, {}) if is_index(each) else File(each), walk(path)))
        for file in (file for file in files if file.damage):
            raise InputError(f"{file.path}: {file.damage}; `kernelproof audit` says what else is amiss")
        self._types = collections.defaultdict[str, set[ProblemType]](set)
        for library in find_libraries(files, chips):
            for target in library.served:
                self._types[target] |= library.problem_types(target)
        if not any(self._types.values()):
            raise InputError(f"{path} holds no Tensile index with solutions; give a library's folder, or its prefix")
        self.targets: Sequence[Target] = [chips.detected(name) for name in self._types]
        self._known: dict[tuple[str, tuple[str, ...]], bool] = {}

    def has_kernel(self, case: Case, target: Target) -> bool | None:
        """None for a case that is no plain matmul of ours."""
        if case.unsupported or (pairs := _type_pairs(case.id)) is None:
            return None
        if (key := (target.chip.name, pairs)) not in self._known:
            fields = {"m": 1, "n": 1, "k": 4, **dict(pair.partition("=")[::2] for pair in pairs)}
            keys, fnuz = make_problem("matmul", fields).fields(defaults=True), target.chip.fp8 == "fnuz"
            self._known[key] = any(each.serves(keys, fnuz=fnuz) for each in self._types.get(target.chip.name, ()))
        return self._known[key]


@functools.cache
def _type_pairs(name: str) -> tuple[str, ...] | None:
    op, _, rest = name.partition("#")[0].partition(":")
    pairs = (pair for pair in rest.split(",") if pair.partition("=")[0] in _TYPE_KEYS)
    return tuple(map(sys.intern, pairs)) if op == "matmul" and "groups=" not in rest else None
