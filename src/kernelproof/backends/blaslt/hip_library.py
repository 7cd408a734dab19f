"""One handle of hipBLASLt, with the calls that only its C++ interface has. It needs no torch."""

import ctypes
import functools
import mmap
import re
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any

from kernelproof.backends.blaslt.api import MOST_FROM_THE_HEURISTIC, Library, LibraryError, Plan, Solution
from kernelproof.backends.blaslt.gemm import Gemm
from kernelproof.backends.blaslt.hip import HIPBLASLT, Algo, Result, index_in, solution_name, version_text
from kernelproof.errors import SetupError, Unsupported
from kernelproof.ops.base import Problem
from kernelproof.standin.runtime import loaded_stand_in
from kernelproof.targets.chip import Chip

# Functions of hipblaslt_ext, by their names in libstdc++'s ABI.
_ALGOS_FROM_INDEX = (
    "_ZN13hipblaslt_ext17getAlgosFromIndexEPvRSt6vectorIiSaIiEERS1_I33_hipblasLtMatmulHeuristicResult_tSaIS5_EE"
)
_IS_ALGO_SUPPORTED = (
    "_ZN13hipblaslt_ext21matmulIsAlgoSupportedEPvP27hipblasLtMatmulDescOpaque_tPKv"
    "P29hipblasLtMatrixLayoutOpaque_tS6_S4_S6_S6_R22_hipblasLtMatmulAlgo_tRm"
)
_ALL_ALGOS = (
    "_ZN13hipblaslt_ext11getAllAlgosEPvNS_8GemmTypeE18hipblasOperation_tS2_11hipDataTypeS3_S3_S3_"
    "20hipblasComputeType_tRSt6vectorI33_hipblasLtMatmulHeuristicResult_tSaIS6_EE"
)
_KERNEL_NAME = "_ZN13hipblaslt_ext21getKernelNameFromAlgoB5cxx11EPvR22_hipblasLtMatmulAlgo_t"
_OPERATOR_DELETE = "_ZdlPv"
_PLAIN_GEMM = 1  # HIPBLASLT_GEMM, as opposed to a grouped one.

# Epilogues that only some versions have. The others take the number, and leave the step out.
_NEWER_EPILOGUES = {
    "SWISH_EXT": {"swish"},
    "CLAMP_EXT": {"clamp"},
    "CLAMP_AUX_EXT": {"clamp", "aux"},
    "RELU_AUX": {"relu", "aux"},
    "DRELU": {"drelu"},
}


class _Vector(ctypes.Structure):
    """A std::vector."""

    _fields_ = (("begin", c_void_p), ("end", c_void_p), ("capacity", c_void_p))


class _String(ctypes.Structure):
    """A std::string. A short text lies in `local`, and a longer one on the heap."""

    _fields_ = (("text", c_void_p), ("length", c_size_t), ("local", ctypes.c_char * 16))


class HipLibrary(Library):
    """The library on one chip. Make one only where there is a device, or hipblasLtCreate ends the process."""

    def __init__(self, file: ctypes.CDLL, path: Path, chip: Chip) -> None:
        super().__init__(HIPBLASLT, file)
        self.path, self.chip = path, chip
        self._stand_in = loaded_stand_in()
        self._indexes: dict[tuple[int, ...], frozenset[int]] = {}  # By transposes and types.
        try:
            self.call("Create", byref(self.handle))
        except (SetupError, Unsupported) as error:
            raise SetupError(f"{path} does not start ({error}); check the driver and the GPU's free memory") from None
        self.version = self._version()
        if self.version.startswith("0."):
            raise SetupError(
                f"{path} is hipBLASLt {self.version}, whose interface differs; use 1.0 (ROCm 7.0) or later"
            )

    def call(self, name: str, *arguments: object) -> None:
        try:
            super().call(name, *arguments)
        except LibraryError as error:
            if name == "Matmul":
                raise
            raise SetupError(f"{error}; HIPBLASLT_LOG_LEVEL=1 may say why") from None  # No kernel is to blame yet.
        finally:
            if self._stand_in:  # The library's status would hide why the stand-in could not launch.
                self._stand_in.raise_launch_error()

    def gemm_of(self, problem: Problem) -> Gemm:
        """Put a problem in the library's terms. Raise Unsupported if kernelproof cannot, whatever kernels there are."""
        gemm = HIPBLASLT.gemm_of(problem)
        if gemm.has_block_scales and self.chip.name.startswith("gfx125"):
            raise Unsupported(
                "on this chip the library takes block scales in a swizzle that kernelproof does not support"
            )
        return gemm

    def plan(self, gemm: Gemm, workspace_bytes: int) -> Plan:
        """The descriptors of a GEMM. Raise Unsupported for one that this build, or this chip, would get wrong."""
        # On a chip without MX, the library takes a pointer to block scales for one to a single f32.
        if (gemm.has_block_scales or {gemm.a.format.kind, gemm.b.format.kind} & {"f4", "f6"}) and self.chip.mx == ():
            raise Unsupported(f"no kernel: {self.chip.name} has no block scales, FP4 or FP6")
        for name, steps in _NEWER_EPILOGUES.items():
            if steps <= gemm.epilogue and name not in _epilogues_named_in(self.path):
                raise Unsupported(f"hipBLASLt {self.version} has no HIPBLASLT_EPILOGUE_{name}")
        return Plan(self, gemm, workspace_bytes)

    def solution_named(self, name: str, plan: Plan) -> Solution:
        """The solution that a name such as index=1234 stands for. Raise Unsupported unless it takes the problem."""
        if (index := index_in(name)) is None:
            raise Unsupported(f"kernelproof selects a solution only by its index, as in index=1234, not {name[:80]!r}")
        if solution := self._solution_at(index, plan):
            if solution.workspace_bytes > plan.workspace_bytes:
                needed = solution.workspace_bytes
                raise Unsupported(f"solution {index} needs more workspace; give hipblaslt:workspace={needed}")
            return solution
        if plan.gemm.compute == "tf32":  # Only the heuristic falls back on a solution in f32.
            for solution in plan.heuristic(MOST_FROM_THE_HEURISTIC, any_reduction=True):
                if solution.name == name:
                    return solution
        raise Unsupported(
            f"hipBLASLt {self.version} has no solution {index} for this problem on {self.chip.name}; "
            "a solution index is valid only for the build that it came from"
        )

    def as_computed(self, plan: Plan, index: int) -> Gemm:
        """The GEMM that one of a plan's solutions is made for: one in f32, if it stands in for one in TF32."""
        is_fallback = plan.gemm.compute == "tf32" and self._solution_at(index, plan) is None
        return replace(plan.gemm, compute="f32") if is_fallback else plan.gemm

    def indexes_for_types(self, gemm: Gemm) -> frozenset[int]:
        """This chip's solutions for a GEMM's types and transposes, whatever its sizes and its epilogue."""
        transposes = [HIPBLASLT.constants["transposed" if each.transposed else "plain"] for each in (gemm.a, gemm.b)]
        types = [self.type_of(each.format) for each in (gemm.a, gemm.b, gemm.c, gemm.d)]
        key = (*transposes, *types, HIPBLASLT.computes[gemm.compute])
        if key not in self._indexes:
            results = _Vector()
            self._extension(_ALL_ALGOS)(self.handle, _PLAIN_GEMM, *key, byref(results))
            self._indexes[key] = frozenset(algo.index for algo in self._take_algos(results))
        return self._indexes[key]

    def kernel_name(self, index: int) -> str:
        """The symbol of a solution's main kernel."""
        name = _String()
        self._extension(_KERNEL_NAME)(byref(name), self.handle, byref(Algo(index)))
        text = ctypes.string_at(name.text, name.length).decode()
        if name.text != ctypes.addressof(name) + _String.local.offset:
            self._extension(_OPERATOR_DELETE)(c_void_p(name.text))
        return text

    def _solution_at(self, index: int, plan: Plan) -> Solution | None:
        """The solution with this index, as hipblaslt-bench finds it, if it takes the problem."""
        # The library loads the file of any index, and crashes if that is of a chip whose files are not installed.
        # Kernels with block scales may be generated on demand, and are then in no list.
        may_be_generated = plan.gemm.has_block_scales and -(2**31) <= index < 2**31
        if not may_be_generated and index not in self.indexes_for_types(plan.gemm):
            return None
        wanted, results = c_int(index), _Vector()
        end = ctypes.addressof(wanted) + ctypes.sizeof(wanted)
        indexes = _Vector(ctypes.addressof(wanted), end, end)
        status = self._extension(_ALGOS_FROM_INDEX)(self.handle, byref(indexes), byref(results))
        algos = self._take_algos(results)
        if status or not algos:
            return None
        (alpha, beta), (a, b, c, d), algo, needed = map(byref, plan.scalars), plan.layouts, algos[0], c_size_t()
        is_refused = self._extension(_IS_ALGO_SUPPORTED)
        if is_refused(self.handle, plan.operation, alpha, a, b, beta, c, d, byref(algo), byref(needed)):
            return None
        algo.most_workspace_bytes = plan.workspace_bytes
        return Solution(solution_name(index), algo, needed.value, rounds_parts=False)

    def _take_algos(self, results: _Vector) -> list[Algo]:
        """Copy the algorithms out of a vector of heuristic results, and free it."""
        addresses = range(results.begin or 0, results.end or 0, ctypes.sizeof(Result))
        algos = [Algo.from_buffer_copy(Result.from_address(address).algo) for address in addresses]
        self._extension(_OPERATOR_DELETE)(c_void_p(results.begin))
        return algos

    def _extension(self, symbol: str) -> Any:
        if not hasattr(self.file, symbol):
            raise SetupError(f"{self.path} lacks the symbol {symbol}; use a build of hipBLASLt for libstdc++")
        return getattr(self.file, symbol)

    def _version(self) -> str:
        number, revision = c_int(), ctypes.create_string_buffer(256)
        self.call("GetVersion", self.handle, byref(number))
        self.call("GetGitRevision", self.handle, revision)
        return version_text(number.value, revision.value.decode())


@functools.cache
def _epilogues_named_in(path: Path) -> frozenset[str]:
    """No call lists a build's epilogues, but its file holds the name of each, for its log."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return frozenset(name.decode() for name in re.findall(rb"EPILOGUE_([A-Z_]+)\0", content))
