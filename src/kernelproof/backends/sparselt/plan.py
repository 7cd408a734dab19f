"""One sparse matmul as the library has been told it: its descriptors, its algorithms, and a call."""

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from dataclasses import replace
from typing import NamedTuple

from kernelproof.backends.blaslt.api import Solution
from kernelproof.backends.blaslt.cublas import CUBLAS
from kernelproof.backends.blaslt.gemm import Matrix
from kernelproof.backends.sparselt.library import Handle, Structure
from kernelproof.backends.sparselt.spmm import Spmm
from kernelproof.errors import Unsupported

# The numbers of cusparseLt.h.
_COMPUTES = {"i32": 0, "f16": 1, "f32": 2}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_HALF_ARE_ZERO = _USUAL_ALGORITHM = 0
_BATCHES, _BATCH_STRIDE = 0, 1
_RELU, _RELU_LIMIT, _GELU, _ALPHA_VECTOR, _BETA_VECTOR, _BIAS = 0, 1, 3, 5, 6, 8
_CONFIG_COUNT = 1
_ALGORITHM = (0, 3, 4)  # The attributes for the config, the split of K and its mode.
_MODES = {1: "one-kernel", 2: "two-kernels", 3: "heuristic", 4: "data-parallel", 5: "split-k", 6: "stream-k"}

# Each architecture accepts some of these splits of K, and some of the modes. With -1, the library chooses the split.
_SPLITS = [
    (split, mode)
    for split, mode in itertools.product((1, -1, 2, 3, 4, 5, 8, 16), _MODES)
    if (split, _MODES[mode]) != (1, "two-kernels")  # The second kernel would have nothing to add.
]
_ALIGNMENT_BYTES = 256
_SOME_ADDRESS = 256  # Stands for a bias that is not known yet.
_MOST_KEPT = 128  # Problems whose descriptors are kept.


class _Algorithm(NamedTuple):
    config: int
    split: int
    mode: int


class Plan:
    """One problem on one handle. A call changes the descriptors, so each thread needs a handle of its own."""

    workspace_bytes = 0  # Each solution says what it needs.

    def __init__(self, handle: Handle, spmm: Spmm, most_workspace_bytes: int) -> None:
        self._handle, self._spmm, self.gemm = handle, spmm, spmm.gemm
        self._most_workspace_bytes = most_workspace_bytes
        # Problems that differ only in what each call is given have the same descriptors.
        shared = replace(self.gemm, alpha=1.0, beta=float(spmm.has_beta_vector), c=replace(self.gemm.c, name="c"))
        self._descriptors = _descriptors_of(handle, replace(spmm, gemm=shared))

    def first_choice(self) -> Solution:
        """The algorithm that the library uses unless it is told otherwise."""
        return self._solution(self._descriptors.usual)

    def solutions(self, most: int) -> Iterator[Solution]:
        """Give each config with the usual split of K, and then with each split that the library accepts."""
        usual, configs = self._descriptors.usual, range(self._descriptors.configs)
        for (split, mode), config in itertools.product(dict.fromkeys([(usual.split, usual.mode), *_SPLITS]), configs):
            with contextlib.suppress(Unsupported):
                yield self._solution(_Algorithm(config, split, mode))

    def run(self, solution: Solution, addresses: Mapping[str, int], workspace: int, stream: int) -> None:
        """Queue the compression of the sparse operand into the workspace, and then the product."""
        handle, gemm, sparse = self._handle, self.gemm, self._spmm.sparse.name
        sizes_bytes = self._descriptors.select(solution.algo, addresses.get("bias", _SOME_ADDRESS))
        compressed, buffer, rest = map(c_void_p, itertools.accumulate(sizes_bytes[:2], initial=workspace))
        plan, queue = self._descriptors.plan, c_void_p(stream)
        handle.call("SpMMACompress", plan, c_void_p(addresses[sparse]), compressed, buffer, queue)
        a, b, c, d = (
            compressed if matrix.name == sparse else c_void_p(addresses[matrix.name])
            for matrix in (gemm.a, gemm.b, gemm.c, gemm.d)
        )
        alpha, beta = (
            c_void_p(addresses[vector]) if vector in addresses else byref(c_float(scalar))
            for vector, scalar in (("alpha_vector", gemm.alpha), ("beta_vector", gemm.beta))
        )
        handle.call("Matmul", plan, alpha, a, b, beta, c, d, rest, byref(queue), 1)

    def _solution(self, algorithm: _Algorithm) -> Solution:
        sizes_bytes = self._descriptors.select(algorithm, _SOME_ADDRESS)
        if sizes_bytes[-1] > self._most_workspace_bytes:
            raise Unsupported(f"the library needs a workspace of {sizes_bytes[-1]:,} bytes; raise workspace=")
        config, split, mode = algorithm
        name = f"config={config},split={split},mode={_MODES.get(mode, mode)}"
        return Solution(name, algorithm, sum(sizes_bytes), rounds_parts=False)


class _Descriptors:
    """The library's structures for one problem.

    For some problems the selection of an algorithm takes 0.3 s to make, so all algorithms share one. It remembers
    the address of each plan that is made from it, even a destroyed one, so they share one plan too.

    Attributes:
        usual: The algorithm that a new selection has.
        configs: How many the library offers.
        plan: That of the algorithm that was selected last.
    """

    def __init__(self, handle: Handle, spmm: Spmm) -> None:
        self._handle, self._spmm, self._gemm = handle, spmm, spmm.gemm
        self._operation = self._describe()
        self._selection = handle.create(
            "MatmulAlgSelectionInit", "MatmulAlgSelectionDestroy", self._operation, _USUAL_ALGORITHM
        )
        self.usual = _Algorithm(*(handle.get("MatmulAlg", self._selection, each) for each in _ALGORITHM))
        self.configs = handle.get("MatmulAlg", self._selection, _CONFIG_COUNT)
        self.plan = handle.create("MatmulPlanInit", "MatmulPlanDestroy", self._operation, self._selection)
        self._selected: tuple[_Algorithm, int] | None = (self.usual, _SOME_ADDRESS)

    def select(self, algorithm: _Algorithm, bias: int) -> list[int]:
        """Set the plan to an algorithm and an address of the bias, or raise Unsupported.

        The result is the bytes that a call needs for the compressed matrix, the compressor's buffer and the workspace.
        """
        handle = self._handle
        if self._selected != (algorithm, bias):
            self._selected = None
            if "bias" in self._gemm.epilogue:
                handle.set("MatmulDesc", self._operation, _BIAS, c_void_p(bias))
            for attribute, value in zip(_ALGORITHM, algorithm, strict=True):
                if handle.get("MatmulAlg", self._selection, attribute) != value:
                    handle.set("MatmulAlg", self._selection, attribute, c_int(value))
            handle.call("MatmulPlanInit", self.plan, self._operation, self._selection)
            self._selected = (algorithm, bias)
        compressed, buffer, workspace = sizes = c_size_t(), c_size_t(), c_size_t()
        handle.call("SpMMACompressedSize", self.plan, byref(compressed), byref(buffer))
        handle.call("MatmulGetWorkspace", self.plan, byref(workspace))
        return [size.value + -size.value % _ALIGNMENT_BYTES for size in sizes]

    def _describe(self) -> Structure:
        """With a sparse B, the library changes the matrices' descriptors, so they serve only this operation."""
        gemm = self._gemm
        matrices = [self._matrix(each) for each in (gemm.a, gemm.b, gemm.c, gemm.d)]
        transposes = (int(gemm.a.transposed), int(gemm.b.transposed))
        operation = self._handle.create("MatmulDescriptorInit", None, *transposes, *matrices, _COMPUTES[gemm.compute])
        settings: dict[int, object] = {}
        if gemm.epilogue & {"relu", "clamp"}:
            settings[_RELU] = c_int(1)
            # The library's own default is the largest f32, to which it would lower an Inf.
            settings[_RELU_LIMIT] = c_float(gemm.clamp[1] if "clamp" in gemm.epilogue else math.inf)
        if "gelu" in gemm.epilogue:
            settings[_GELU] = c_int(1)
        if "alpha_vector" in gemm.extras:
            settings[_ALPHA_VECTOR] = c_int(1)
        if self._spmm.has_beta_vector:
            settings[_BETA_VECTOR] = c_int(1)
        if "bias" in gemm.epilogue:
            settings[_BIAS] = c_void_p(_SOME_ADDRESS)
        for attribute, value in settings.items():
            self._handle.set("MatmulDesc", operation, attribute, value)
        return operation

    def _matrix(self, matrix: Matrix) -> Structure:
        handle, batch = self._handle, self._gemm.batch
        arguments = [
            *map(c_int64, (matrix.rows, matrix.cols, matrix.ld)),
            c_uint32(matrix.alignment_bytes),
            CUBLAS.types[matrix.format.name],  # All of CUDA's libraries share these numbers.
            _ROW_MAJOR if self._spmm.by_rows else _COLUMN_MAJOR,
        ]
        if matrix == self._spmm.sparse:
            descriptor = handle.create("StructuredDescriptorInit", "MatDescriptorDestroy", *arguments, _HALF_ARE_ZERO)
        else:
            descriptor = handle.create("DenseDescriptorInit", "MatDescriptorDestroy", *arguments)
        if batch != 1:
            handle.set("MatDesc", descriptor, _BATCHES, c_int(batch))
            handle.set("MatDesc", descriptor, _BATCH_STRIDE, c_int64(matrix.batch_stride))
        return descriptor


_descriptors_of = functools.lru_cache(_MOST_KEPT)(_Descriptors)
