"""`check` and `assert_correct`: set up a check of one kernel on one problem, and turn its findings into a verdict."""

import functools
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from kernelproof.backends import with_autotune_configs
from kernelproof.backends.triton_interpreter import interpreter_rounding_to_nearest
from kernelproof.devices import open_device
from kernelproof.devices.base import Device
from kernelproof.devices.stress import Stress
from kernelproof.errors import InputError, SetupError, Unsupported
from kernelproof.numerics.formats import BF16
from kernelproof.ops import parse_problem, table_cache
from kernelproof.ops.base import Kernel, Problem
from kernelproof.ops.sample import Sampling
from kernelproof.ops.variant import Variant
from kernelproof.results.outcome import Outcome
from kernelproof.verify import wording
from kernelproof.verify.chip_arithmetic import declared_for, matrix_units
from kernelproof.verify.declaration_causes import with_declaration_causes
from kernelproof.verify.engine import engine_for
from kernelproof.verify.harness import Harness
from kernelproof.verify.operands import Operands, bytes_needed
from kernelproof.verify.options import Options, parse_requirements
from kernelproof.verify.reproducer import reproducer
from kernelproof.verify.requirements.checking import Requirements
from kernelproof.verify.trust import require_trust
from kernelproof.verify.variants import advancing
from kernelproof.verify.verdict import Findings, Verdict, failed_verdict, with_note

_REPEATS_FOR_A_RACE = 100
_WIDER_BOUND = (
    "a formula that is slightly wrong may also pass with partials declared, "
    "so declare it only if the kernel does round its partial results"
)
_INTERPRETED = (
    "Triton's interpreter gives garbage for arithmetic on bf16; convert to f32 after tl.load, "
    "or check only f16 and f32 in the interpreter"
)


def check(
    kernel: Kernel | Variant,
    problem: str | Problem,
    *,
    device: str | None = None,
    arrays: str | None = None,
    repeat: int = 1,
    seed: int = 0,
    compare: str = "device",
    reference: str = "expanded",
    variant: str = "",
    require: Sequence[str] = (),
) -> Verdict:
    """Check every output element of `kernel` on a problem such as `"matmul:m=3,n=2048,k=1024,dtype=bf16"`.

    Args:
        kernel: Gets the main inputs by position: `a` and `b` for a matmul, `q`, `k` and `v` for attention, `x` and
            `w` for a convolution, `x` for a norm. Further operands and scalars go by keyword, and so does `out` if
            the signature names it. Otherwise it returns the result. It may raise `Unsupported`.
        problem: One line, or what `define` returns. The kernel then gets that one's inputs, as tensors by position.
        device: `"cpu"`, `"cuda"` or `"cuda:N"`. ROCm is `"cuda"` too. The default is the CPU, or the device of a
            defined problem's example.
        arrays: `"numpy"` or `"torch"`. The default is NumPy on the CPU and torch on a GPU.
        repeat: How often to run the first pass, each time on new data, to find races.
        seed: The same seed gives the same data.
        compare: `"host"` solves on the CPU, and copies everything back to compare it there.
        reference: `"full"` turns expansion off, so that every row is distinct.
        variant: The one autotune config to check, as a failure names it. The default is all of them.
        require: Further things to check: `"graph"`, `"deterministic"`, `"batch-invariant"`, `"address-carry"` and
            `"bounds"`. A failure of the last two ends the GPU's context, and on a CPU the process.

    Raises:
        InputError: The problem or an argument is wrong.
        SetupError: The device, or torch, is not there, or a GPU gets the check's own arithmetic wrong.
    """
    options = Options(repeat, seed, compare, reference, variant, require=parse_requirements(require))
    parsed = problem if isinstance(problem, Problem) else parse_problem(problem)
    if parsed.op.has_torch_reference:
        if arrays == "numpy":
            raise InputError("a defined problem's kernel gets torch tensors; leave arrays out")
        arrays = "torch"
    first = kernel if isinstance(kernel, Variant) else Variant(kernel)
    return check_variants(first, parsed, open_device(str(device or parsed.usual_device), arrays), options)


def assert_correct(
    kernel: Kernel | Variant,
    problem: str | Problem,
    *,
    device: str | None = None,
    arrays: str | None = None,
    repeat: int = 1,
    seed: int = 0,
    compare: str = "device",
    reference: str = "expanded",
    variant: str = "",
    require: Sequence[str] = (),
) -> None:
    """Run `check`, and raise AssertionError with the diagnosis unless the kernel passes."""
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
        require=require,
    )
    if not verdict.passed:
        raise AssertionError(str(verdict))


def check_variants(
    first: Variant,
    problem: Problem,
    device: Device,
    options: Options,
    backend: str | None = None,
    *,
    requirements: Requirements | None = None,
    advance: Callable[[str], None] | None = None,
    explain: bool = True,
) -> Verdict:
    """Check a kernel and its other variants. `backend` is the name that a command line knows it by.

    With `explain`, a failure that cheaper arithmetic may explain is checked again with that declared.
    """
    problem, for_the_chip = declared_for(device.target, problem)
    caller, varied = problem.op.caller(first.kernel, problem), with_autotune_configs(first)
    requirements = requirements or Requirements(options, lambda other: first)
    requirements.validate(problem, device)
    _require_usable(device)
    needed = bytes_needed(problem)
    if needed > device.usual_bytes and needed > device.free_bytes(needed):
        return _out_of_memory(problem, device, "")
    try:
        with device.made_current(), interpreter_rounding_to_nearest():
            engine = engine_for(device, on_host=options.compare == "host")
            require_trust(engine, problem.op)
            table_cache.use_seed(int(options.seed))
            sampling = sampling_on(device.target, options)
            watched = advancing(varied, advance)
            findings = Harness(Operands(problem, caller, engine), watched, sampling, options, requirements).run()
    except Unsupported as error:
        return Verdict(str(problem), Outcome.UNSUPPORTED, str(error) or "the kernel does not support this problem")
    except device.memory_errors as error:
        return _out_of_memory(problem, device, f", and an allocation failed ({str(error).split('. ')[0][:200]})")
    if needed > device.usual_bytes:  # Tests in other processes may need that room next.
        device.release_memory(keep_bytes=device.usual_bytes)

    for_the_chip = "; ".join(filter(None, (for_the_chip, problem.remark, caller.remark)))
    # A kernel may import Triton only when it is called, and its configs then went unseen.
    if varied is first and with_autotune_configs(first) is not first and device.is_usable():
        again = check_variants(
            first, problem, device, options, backend, requirements=requirements, advance=advance, explain=explain
        )
        if not findings.failures or any(failure.variant for failure in again.findings.failures):
            return _noting(again, for_the_chip)
    if not findings.failures:
        reason = wording.pass_reason(problem, findings.calls, findings.left_out, findings.requirements)
        note = wording.pass_note(findings.unguarded, findings.left_out, findings.slow_path)
        return _noting(Verdict(str(problem), Outcome.PASSED, reason, note=note, findings=findings), for_the_chip)
    if explain:
        check_again = functools.partial(_check_again, first, device, options, advance)
        findings = with_declaration_causes(findings, problem, caller.not_taken, check_again)
    return _noting(_failed(findings, first, problem, device, options, backend), for_the_chip)


def _noting(verdict: Verdict, for_the_chip: str) -> Verdict:
    findings = replace(verdict.findings, declared_for_the_chip=for_the_chip)
    return with_note(replace(verdict, findings=findings), verdict.note)


def sampling_on(target: str, options: Options) -> Sampling:
    return Sampling(int(options.seed), int(options.repeat), options.reference == "full", matrix_units(target))


def _require_usable(device: Device) -> None:
    if (fault := device.fault()) is not None:
        raise SetupError(
            f"{device.name} is unusable after an earlier error ({str(fault).splitlines()[0]}); start a new process"
        ) from fault


def _out_of_memory(problem: Problem, device: Device, remark: str) -> Verdict:
    needed, free = (
        f"{size:,} bytes ({size / 2**30:,.1f} GiB)" for size in (bytes_needed(problem), device.free_bytes(2**63))
    )
    return Verdict(str(problem), Outcome.OOM, f"the check needs {needed} on {device.name}{remark}; {free} are free")


def _failed(
    findings: Findings, first: Variant, problem: Problem, device: Device, options: Options, backend: str | None
) -> Verdict:
    verdict, failure = failed_verdict(str(problem), findings), findings.failure
    assert failure is not None
    is_garbage = not failure.call_index and 2 * verdict.wrong > min(spec.size for spec in problem.outputs)
    note = _INTERPRETED if is_garbage and _may_be_interpreted_bf16(problem, device) else None
    if failure.passes_with == "partials" and not (problem.op.has_torch_reference or problem.output.is_matrix):
        note = note or _WIDER_BOUND
    again = replace(options, variant=failure.variant, require=failure.requirement)
    if failure.needs is Stress.LOAD:
        again = replace(again, repeat=max(options.repeat, _REPEATS_FOR_A_RACE))
    rerun = reproducer(first.kernel, backend, problem, device, again)
    return replace(verdict, note=note, reproducer=rerun)


def _may_be_interpreted_bf16(problem: Problem, device: Device) -> bool:
    has_bf16 = any(spec.format is BF16 for spec in problem.inputs)
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1" and "triton.runtime.interpreter" in sys.modules
    return has_bf16 and is_interpreted and device.arrays == "torch"


def _check_again(
    first: Variant, device: Device, options: Options, advance: Callable[[str], None] | None, relaxed: Problem
) -> Findings:
    return check_variants(first, relaxed, device, replace(options, require=""), advance=advance, explain=False).findings
