"""A backend on a device."""

from dataclasses import dataclass, replace

from kernelproof.backends import load_backend
from kernelproof.backends.base import Backend
from kernelproof.devices import open_device
from kernelproof.devices.base import Device
from kernelproof.errors import InputError, SetupError, Unsupported
from kernelproof.ops.base import Problem
from kernelproof.results.outcome import Outcome
from kernelproof.targets.detect import has_gpu_driver
from kernelproof.verify.calling import caller_for
from kernelproof.verify.check import check_problem
from kernelproof.verify.options import Options
from kernelproof.verify.verdict import Verdict


@dataclass(frozen=True, slots=True)
class Lane:
    backend: Backend
    device: Device
    remark: str = ""  # Why it is not on a GPU.

    @classmethod
    def choose(cls, backend: str | None, device: str | None, arrays: str | None) -> "Lane":
        """Whatever the user leaves open, take the GPU if there is one."""
        loaded = load_backend(backend) if backend else None
        if loaded and loaded.arrays and arrays not in (None, loaded.arrays):
            raise InputError(f"--arrays {arrays} does not go with the backend {backend}; leave it out")
        arrays = (loaded and loaded.arrays) or arrays
        remark = ""
        if device is None and arrays != "numpy":
            try:
                device, remark = (open_device("cuda").name, "") if has_gpu_driver() else (None, "no GPU found")
            except SetupError as error:
                remark = str(error).partition(";")[0]
        opened = open_device(device or "cpu", arrays)
        return cls(loaded or load_backend(opened.arrays), opened, remark)

    def __str__(self) -> str:
        place = f"{self.device.name} ({self.device.target})" if self.device.is_gpu else "the CPU"
        return f"{self.backend.name} on {place}" + (f" ({self.remark})" if self.remark else "")

    def fitting(self, problem: Problem) -> "Lane":
        """A defined problem's kernel gets tensors, even on a CPU."""
        if problem.is_defined and self.device.arrays != "torch":
            return replace(self, device=open_device(self.device.name, "torch"))
        return self

    def check(self, problem: Problem, options: Options, *, if_claimed: bool = False) -> Verdict:
        """With `if_claimed`, a kernel whose signature does not fit the problem is not called."""
        if (lane := self.fitting(problem)) is not self:
            return lane.check(problem, options, if_claimed=if_claimed)
        try:
            kernel = self.backend.kernel_for(problem, self.device.is_gpu)
            if if_claimed and (reason := caller_for(kernel, problem).unclaimed()):
                raise Unsupported(reason)
        except Unsupported as error:
            return Verdict(str(problem), Outcome.UNSUPPORTED, str(error))
        verdict = check_problem(kernel, problem, self.device, options, self.backend.name)
        # Only a kernel's author can do something about a note.
        return verdict if self.backend.arrays is None else replace(verdict, note=None)
