"""The ways in for a kernel and a problem."""

import dataclasses
import functools
import os
import sys

from kernelproof.backends import with_variants
from kernelproof.backends.base import Kernel
from kernelproof.devices import has_sweeps, open_device, sweeper_for
from kernelproof.devices.base import Device
from kernelproof.errors import InputError, SetupError, Unsupported
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.numerics.formats import BF16, F32
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Pass, Problem, Sampling
from kernelproof.results.outcome import Outcome
from kernelproof.targets.chips import Chips
from kernelproof.verify.calling import caller_for
from kernelproof.verify.diagnosis import SEEMS_UNWRITTEN
from kernelproof.verify.options import Options
from kernelproof.verify.passes import run_passes
from kernelproof.verify.reproducer import reproducer
from kernelproof.verify.rig import Rig, bytes_needed
from kernelproof.verify.verdict import Verdict

_FEWEST_SCREENED_BYTES = 16 << 20  # Less is not worth loading Triton for.
_DOUBT = "; a wrong formula may too, as that bound is far wider, so first let the reference round where the kernel does"
_INTERPRETED = (
    "Triton's interpreter gives garbage for arithmetic on bf16; widen as you load, or check f16 and f32 there"
)


def check(
    kernel: Kernel,
    problem: str | Problem,
    *,
    device: str = "cpu",
    arrays: str | None = None,
    repeat: int = 1,
    seed: int = 0,
    compare: str = "device",
    reference: str = "expanded",
    variant: str = "",
) -> Verdict:
    """Check every output element of `kernel` on a problem such as `"matmul:m=3,n=2048,k=1024,dtype=bf16"`.

    Args:
        kernel: Gets `a` and `b` by position; `c`, `alpha` and `beta` by keyword when the problem has them; and
            `out` if its signature names it. Otherwise it returns the result. It may raise `Unsupported`.
        problem: One line, or what `define` returns. The kernel then gets that one's inputs, as tensors by position.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. ROCm is `"cuda"` too.
        arrays: `"numpy"` or `"torch"`. The default is NumPy on the CPU and torch on a GPU.
        repeat: How often to run the first pass, each time on new data, to find races.
        seed: The same seed gives the same data.
        compare: `"host"` copies everything back and compares on the CPU.
        reference: `"full"` turns expansion off, so that every row is distinct.
        variant: The one autotune config to check, as a failure names it. The default is all of them.

    Raises:
        InputError: The problem or an argument is wrong.
        SetupError: The device, or torch, is not there.
    """
    options = Options(repeat, seed, compare, reference, variant)
    parsed = problem if isinstance(problem, Problem) else parse_problem(problem)
    if parsed.is_defined and arrays == "numpy":
        raise InputError("a defined problem's kernel gets torch tensors; leave arrays out")
    return check_problem(kernel, parsed, open_device(str(device), "torch" if parsed.is_defined else arrays), options)


def assert_correct(
    kernel: Kernel,
    problem: str | Problem,
    *,
    device: str = "cpu",
    arrays: str | None = None,
    repeat: int = 1,
    seed: int = 0,
    compare: str = "device",
    reference: str = "expanded",
    variant: str = "",
) -> None:
    """As `check`, but raise AssertionError with the diagnosis unless the kernel passes."""
    __tracebackhide__ = True
    verdict = check(
        kernel,
        problem,
        device=device,
        arrays=arrays,
        repeat=repeat,
        seed=seed,
        compare=compare,
        reference=reference,
        variant=variant,
    )
    if not verdict.passed:
        raise AssertionError(str(verdict))


def check_problem(
    kernel: Kernel, problem: Problem, device: Device, options: Options, backend: str | None = None
) -> Verdict:
    """`backend` is the name that a command line knows the kernel by."""
    verdict = _check(kernel, problem, device, options)
    if verdict.outcome not in (Outcome.FAILED, Outcome.CRASHED):
        return verdict
    failures = verdict._wrong or (verdict,)
    if puzzling := [each for each in failures if _has_no_cause(each)]:
        if not_taken := caller_for(kernel, problem).not_taken:
            told = f"the kernel has no parameter {' or '.join(not_taken)}, so it was not told; add that, by this name"
            causes = dict.fromkeys((each._variant for each in puzzling), told)
        else:  # A built-in problem shows cheaper arithmetic on ordinary data.
            kinds = set(Pass) if problem.is_defined else set(Pass) - {Pass.SPECIAL}
            names = {each._variant for each in puzzling if each._call and each._call[0] in kinds}
            causes = _undeclared(kernel, problem, device, options, names)
        verdict, *wrong = (
            dataclasses.replace(each, cause=causes.get(each._variant, each.cause))
            for each in (verdict, *verdict._wrong)
        )
        verdict = dataclasses.replace(verdict, _wrong=tuple(wrong))
    options = dataclasses.replace(options, variant=verdict._variant)
    is_garbage = not verdict._number and 2 * verdict.wrong > min(each.size for each in problem.outputs)
    note = _INTERPRETED if is_garbage and _may_be_interpreted_bf16(problem, device) else None
    return dataclasses.replace(verdict, note=note, reproducer=reproducer(kernel, backend, problem, device, options))


def _may_be_interpreted_bf16(problem: Problem, device: Device) -> bool:
    has_bf16 = any(each.format is BF16 for each in problem.inputs)
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and "triton.runtime.interpreter" in sys.modules
    return has_bf16 and is_interpreted and device.arrays == "torch"


def _has_no_cause(verdict: Verdict) -> bool:
    return bool(verdict.wrong) and verdict.cause in (None, SEEMS_UNWRITTEN) and not verdict._trespassed


def _undeclared(kernel: Kernel, problem: Problem, device: Device, options: Options, names: set[str]) -> dict[str, str]:
    """For those of these variants that cheaper arithmetic would make right, which kind."""
    causes: dict[str, str] = {}
    for name, what in DECLARATIONS.items():
        relaxed = problem.declaring([name])
        if name != "subnormals" and relaxed != problem and (left := names - causes.keys()):
            try:
                right = left.intersection(_check(kernel, relaxed, device, options)._right)
            except InputError:  # The kernel has failed either way, and this was only a guess at the cause.
                continue
            cause = f"{what}: it passes with {name}={relaxed.fields()[name]} declared"
            causes |= dict.fromkeys(right, cause + _DOUBT * problem.is_defined)
    return causes


def _check(kernel: Kernel, problem: Problem, device: Device, options: Options) -> Verdict:
    caller = caller_for(kernel, problem)
    try:
        device.synchronize()
    except RuntimeError as error:
        raise SetupError(
            f"{device.name} is unusable after an earlier error ({str(error).splitlines()[0]}); start a new process"
        ) from error
    needed = bytes_needed(problem)
    if needed > device.usual_bytes and needed > device.free_bytes(needed):
        return _out_of_memory(problem, device, "")
    try:
        sweeper = sweeper_for(device, compare_on_host=options.compare == "host")
        is_worth_it = needed >= _FEWEST_SCREENED_BYTES or getattr(kernel, "is_ordered", False)
        is_usual = (options.compare, options.reference) == ("device", "expanded")
        rig = Rig(problem, caller, sweeper, screened=is_worth_it and is_usual and has_sweeps(device))
        if varied := with_variants(kernel):  # Only now, since the rig may have imported Triton.
            rig.caller = caller.calling(varied)
        verdict = run_passes(rig, sampling_on(device.target, options), varied, options)
    except Unsupported as error:
        return Verdict(str(problem), Outcome.UNSUPPORTED, str(error) or "the kernel does not support this problem")
    except device.memory_errors as error:
        return _out_of_memory(problem, device, f", and an allocation failed ({str(error).split('. ')[0][:200]})")
    del rig
    if needed > device.usual_bytes:  # Tests in other processes may need that room next.
        device.release_memory(keep_bytes=device.usual_bytes)
    # A kernel may import Triton only when it is called, and its configs then went unseen.
    if varied is None and with_variants(kernel) and device.is_usable():
        again = _check(kernel, problem, device, options)
        return again if verdict.passed or again._wrong else verdict
    return verdict


def sampling_on(target: str, options: Options) -> Sampling:
    return Sampling(options.seed, options.repeat, options.reference == "full", target != "cpu", _fp8_bits(target))


@functools.cache
def _fp8_bits(target: str) -> int:
    unit = None if target == "cpu" else (Chips().detected(target).chip.arithmetic or {}).get("f8")
    return min(unit.fraction_bits + 1, F32.precision) if unit and unit.fraction_bits else F32.precision


def _out_of_memory(problem: Problem, device: Device, remark: str) -> Verdict:
    needed, free = bytes_needed(problem), device.free_bytes(2**63)
    sizes = [f"{size:,} bytes ({size / 2**30:,.1f} GiB)" for size in (needed, free)]
    return Verdict(
        str(problem), Outcome.OOM, f"the check needs {sizes[0]} on {device.name}{remark}; {sizes[1]} are free"
    )
