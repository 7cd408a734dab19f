"""A backend on a device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from kernelproof.backends import load_backend
from kernelproof.backends.base import Backend
from kernelproof.devices import open_device
from kernelproof.devices.base import Device
from kernelproof.errors import InputError, SetupError, Unsupported
from kernelproof.ops.base import Problem
from kernelproof.ops.calling import Caller
from kernelproof.ops.variant import Variant
from kernelproof.results.outcome import Outcome
from kernelproof.targets.detect import has_gpu_driver
from kernelproof.verify import wording
from kernelproof.verify.check import check_variants
from kernelproof.verify.launched_kernels import LaunchedKernels
from kernelproof.verify.options import Options
from kernelproof.verify.requirements.checking import Requirements
from kernelproof.verify.verdict import Verdict, with_note


@dataclass(frozen=True, slots=True)
class BoundBackend:
    """A library, or a user's kernel, and the device that it is checked on."""

    backend: Backend
    device: Device
    remark: str = ""  # Why it is not on a GPU.

    @classmethod
    def choose(cls, backend: str | None, device: str | None, arrays: str | None) -> "BoundBackend":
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
        remark = "; ".join(filter(None, (self.remark, self.backend.remark)))
        return f"{self.backend.name} on {place}" + (f" ({remark})" if remark else "")

    def fitting(self, problem: Problem) -> "BoundBackend":
        """The same with the arrays that a problem needs: a defined one's kernel gets tensors, even on a CPU."""
        if problem.op.has_torch_reference and self.device.arrays != "torch":
            return replace(self, device=open_device(self.device.name, "torch"))
        return self

    def arguments_not_taken(self, problem: Problem) -> list[str]:
        """The parameters that a problem needs and that a user's kernel lacks. A library lacks none."""
        if self.backend.arrays is not None or problem.op.has_torch_reference:
            return []
        caller: Caller = problem.op.caller(self.backend.variant_for(problem, self.device.is_gpu).kernel, problem)
        return caller.lacking(problem.parameters_of_a_claim)

    def check(
        self,
        problem: Problem,
        options: Options,
        *,
        if_claimed: bool = False,
        announce: Callable[[str], None] | None = None,
        advance: Callable[[str], None] | None = None,
        launched: LaunchedKernels | None = None,
    ) -> Verdict:
        """Check one problem. With `if_claimed`, a kernel whose signature does not fit the problem is not called.

        A process that may die gives `announce`, as `Requirements` describes. `advance` is given the name of
        each variant that the check goes on to.
        """
        device, problem = self.fitting(problem).device, problem.declaring(self.backend.declares)

        def variant_for(each: Problem) -> Variant:
            with device.made_current():
                if options.variant and self.backend.variant_named:
                    return self.backend.variant_named(each, device.is_gpu, options.variant)
                return self.backend.variant_for(each, device.is_gpu)

        try:
            first = variant_for(problem)
            if if_claimed and (reason := problem.op.caller(first.kernel, problem).unclaimed()):
                raise Unsupported(reason)
        except Unsupported as error:
            return Verdict(str(problem), Outcome.UNSUPPORTED, str(error))
        if launched:
            first = launched.watching(first)
        requirements = Requirements(options, variant_for, announce)
        verdict = check_variants(
            first, problem, device, options, self.backend.name, requirements=requirements, advance=advance
        )
        if self.backend.arrays is None:
            return verdict
        findings = verdict.findings
        if findings.failure and self.backend.failure_note:
            wrong = dict.fromkeys(failure.variant for failure in (findings.failure, *findings.failures))
            return with_note(verdict, self.backend.failure_note(problem, list(wrong)))
        # Only a kernel's author can do something about outputs without guards.
        return with_note(verdict, wording.pass_note((), findings.left_out, findings.slow_path) if verdict else None)
