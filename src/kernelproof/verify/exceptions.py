"""Turn what a kernel raised into a failure, with the kernel's own frames and advice for the usual mistakes."""

import inspect
import re
import traceback
from pathlib import Path

from kernelproof.devices.base import Device
from kernelproof.errors import SetupError
from kernelproof.ops.calling import BadResult
from kernelproof.ops.evidence import Cause
from kernelproof.verify.failure import CallFailed, Failure, FailureKind

# After a kernel's fault on a GPU, our next launch, wait or loading of code raises one of the last two.
CALL_ERRORS = (CallFailed, RuntimeError, SetupError)
_MOST_FRAMES = 4
_ADVICE = {  # By what the message matches.
    r"'numpy.ndarray' object has no attribute|Tensor, not numpy.ndarray": 'give arrays="torch", or --arrays torch',
    r"^0 active drivers": "Triton finds no GPU; set TRITON_INTERPRET=1 to run it on the CPU",
}
# Triton's CompilationError has a place, up to 12 lines of source, a caret, and only then its message.
_TRITON_PLACE = re.compile(r"at \d+:\d+:$")
_TRITON_MESSAGE = re.compile(r"at \d+:\d+:\n(?:.*\n){1,12}? *\^\n(\S.*)")
_PACKAGE = Path(__file__).parent.parent
# Where we only pass a call on.
_OWN_PLACES = (
    "verify",
    "devices",
    "backends/autotune.py",
    "ops/calling.py",
    "ops/defined/checking/allocations.py",
    "ops/defined/spec/binding.py",
    "ops/defined/spec/own_operators.py",
    "ops/defined/checking/calling.py",
    "ops/defined/spec/calls.py",
)


def failure_of_exception(
    error: BaseException, fault: RuntimeError | None, signature_advice: str | None = None
) -> Failure:
    """`fault` is what has made the device unusable, and `signature_advice` is given if the signature does not fit."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(Path(frame.filename))]
    # After a fault on the GPU, the kernel's next library call fails with some error of its own.
    reported = fault or error
    first, _, rest = str(reported).strip().partition("\n")
    if (place := _TRITON_PLACE.search(first)) and (message := _triton_message(reported)):
        first, rest = first[: place.start()] + message, f"{place[0]}\n{rest}"
    advice = signature_advice or next((advice for text, advice in _ADVICE.items() if re.search(text, first)), None)
    if isinstance(error, SystemExit):
        kind = FailureKind.EXITED
    else:
        kind = FailureKind.BAD_SIGNATURE if signature_advice else FailureKind.RAISED
    return Failure(
        kind,
        f"the kernel raised {type(reported).__name__}: {first[:500]}".removesuffix(": "),
        causes=(Cause.named(advice),) if advice else (),
        trace=inspect.cleandoc("\n" + "".join(traceback.format_list(frames[-_MOST_FRAMES:])) + rest[:2000]),
    )


def failure_of_call(error: Exception, device: Device) -> Failure:
    """The kernel's failure behind one of `CALL_ERRORS`. An error of our own on a sound device is raised again."""
    if isinstance(error, CallFailed):
        return error.failure
    if (fault := device.fault()) is None:
        raise error
    return failure_of_exception(error, fault)


def failure_of_bad_result(error: BadResult) -> Failure:
    return Failure(FailureKind.BAD_RESULT, str(error), (Cause.named(error.advice),) if error.advice else ())


def _triton_message(error: BaseException) -> str | None:
    """The message of a CompilationError, which InductorError may wrap. For a called function, only its cause has it."""
    chain = traceback.format_exception(getattr(error, "inner_exception", error))
    found = _TRITON_MESSAGE.search("".join(chain))
    return found[1] if found else None


def _is_ours(file: Path) -> bool:
    return any(file.is_relative_to(_PACKAGE / place) for place in _OWN_PLACES)
