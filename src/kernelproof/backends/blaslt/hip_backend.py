"""The backend `hipblaslt`: the library on torch's tensors, on an AMD GPU or on the stand-in for the HIP runtime."""

import hashlib
import os
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from kernelproof.backends.base import Backend
from kernelproof.backends.blaslt import kernel
from kernelproof.backends.blaslt.api import Plan
from kernelproof.backends.blaslt.gemm import Gemm
from kernelproof.backends.blaslt.hip import USUAL_WORKSPACE_BYTES, index_in, solution_name
from kernelproof.backends.blaslt.hip_bench import bench_command
from kernelproof.backends.blaslt.hip_files import KERNELS_VARIABLE, load_library, mapped_files
from kernelproof.backends.blaslt.hip_library import HipLibrary
from kernelproof.backends.blaslt.settings import Settings
from kernelproof.errors import SetupError
from kernelproof.ops.base import Problem
from kernelproof.ops.variant import Variant
from kernelproof.standin.runtime import loaded_stand_in
from kernelproof.targets.chips import Chips

_MOST_KERNELS_NAMED = 20  # In one failure. A name has hundreds of characters.


def load(name: str) -> Backend:
    settings = Settings(USUAL_WORKSPACE_BYTES).changed_by(name.partition(":")[2], takes_library=True)
    opened = _Opened(settings)
    with opened.path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    paths = {"library_path": str(opened.path)}
    versions = {"hipblaslt": opened.handle().version, "libhipblaslt.so": f"sha256:{digest[:16]}"}
    remark = f"hipBLASLt {versions['hipblaslt']} from {opened.path}"
    if kernels := os.environ.get(KERNELS_VARIABLE):
        paths["kernels_path"] = os.path.realpath(kernels)
        remark += f", with the kernels in {kernels} as {KERNELS_VARIABLE} says"
    if opened.stand_in:
        versions["hip-stand-in"] = opened.stand_in.target
        remark += f", on a stand-in for {opened.stand_in.target}"
    return Backend(
        name,
        "torch",
        opened.first_choice,
        declares=("infinities",),  # Like HIP's own conversion to FP8, its kernels saturate only finite values.
        variant_named=opened.solution_named,
        failure_note=opened.failure_note,
        versions=versions,
        paths=paths,
        remark=remark,
    )


class _Opened:
    """The loaded library, and its handles."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.stand_in = settings, loaded_stand_in()
        if not self.stand_in and not (torch.version.hip and torch.cuda.is_available()):
            raise SetupError(
                f"hipBLASLt needs an AMD GPU, and torch {torch.__version__} sees none; "
                "install a ROCm build of torch on a machine that has one, or use another backend"
            )
        self._file, self.path = load_library(settings.library)
        # With one runtime in the process, the library's is the one that the operands' memory belongs to.
        if len(runtimes := mapped_files("libamdhip64")) > 1:
            raise SetupError(
                f"{self.path} and this process use different HIP runtimes ({' and '.join(map(str, runtimes))}); "
                "use a torch and a hipBLASLt that were built for the same ROCm"
            )
        self._handles: dict[tuple[int, int], HipLibrary] = {}

    def handle(self, thread: int = 0) -> HipLibrary:
        """This GPU's handle for one thread. None is shared, since a handle holds memory that its kernels write."""
        key = (0 if self.stand_in else torch.cuda.current_device(), thread)
        if key not in self._handles:
            self._handles[key] = HipLibrary(self._file, self.path, Chips().detected(self._target()).chip)
        return self._handles[key]

    def first_choice(self, problem: Problem, on_gpu: bool) -> Variant:
        return kernel.first_choice(self._plans(problem, on_gpu), _never_null)

    def solution_named(self, problem: Problem, on_gpu: bool, name: str) -> Variant:
        plans = self._plans(problem, on_gpu)
        return kernel.only(plans, self.handle().solution_named(name, plans[0]), _never_null)

    def failure_note(self, problem: Problem, variants: Sequence[str]) -> str:
        """Name the kernels of wrong solutions, and give the command that repeats the first with AMD's own client."""
        indexes = [index for index in map(index_in, variants) if index is not None]
        if not indexes:
            return ""
        library = self.handle()
        lines = [
            f"{solution_name(index)} is the kernel {library.kernel_name(index)}"
            for index in indexes[:_MOST_KERNELS_NAMED]
        ]
        plan = library.plan(library.gemm_of(problem), self._settings.workspace_bytes)
        lines.append(bench_command(library.as_computed(plan, indexes[0]), indexes[0], plan.workspace_bytes))
        if any(spec.offset for spec in (*problem.inputs, *problem.outputs)):
            lines.append("that command leaves out the operands' offsets, for which it has no option")
        return "\n".join(lines)

    def _plans(self, problem: Problem, on_gpu: bool) -> list[Plan]:
        if self.stand_in and on_gpu:
            raise SetupError("the stand-in for the HIP runtime reads only the host's memory; give --device cpu")
        if not self.stand_in and not on_gpu:
            raise SetupError("hipBLASLt runs only on a GPU; leave --device cpu out")
        gemm = self.handle().gemm_of(problem)
        return [
            self.handle(thread).plan(gemm, self._settings.workspace_bytes) for thread in range(self._settings.threads)
        ]

    def _target(self) -> str:
        if self.stand_in:
            return self.stand_in.target
        return str(torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName)


def _never_null(gemm: Gemm, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Stand-ins for empty tensors, whose null pointers the library refuses even if K is 0."""
    return {name: tensor.new_empty(1) for name, tensor in tensors.items() if not tensor.numel()}
