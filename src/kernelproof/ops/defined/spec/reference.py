"""Run a reference as its author would: at the working precision."""

import contextlib
import traceback
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from kernelproof.errors import InputError
from kernelproof.numerics.formats import Format
from kernelproof.ops.defined.spec.calls import TorchRun, as_codes
from kernelproof.ops.defined.spec.definition import Definition
from kernelproof.ops.defined.spec.inputs import TYPES, MakerFailed, unused
from kernelproof.ops.defined.spec.missing_operators import with_missing_operators

_ADVICE = (
    "The reference gets its inputs as positional tensors, and also runs at smaller sizes, "
    "so it must read sizes from their shapes. If an index is out of range, note that a range such as 0..n includes n"
)


class ReferenceRaised(InputError):
    """The reference raised an exception. `summary` says which and where, without the advice."""

    summary = ""


@dataclass(frozen=True, slots=True)
class Ran:
    """A forward run of the reference."""

    call: TorchRun
    outputs: dict[str, Tensor]  # The mutated inputs come first.


def format_of(tensor: Tensor) -> Format:
    if (name := str(tensor.dtype).removeprefix("torch.")) not in TYPES:
        raise InputError(f"it returns a tensor of {name}; return one of {', '.join(TYPES)}")
    return TYPES[name]


def run(definition: Definition, inputs: Mapping[str, Tensor], differentiated: Sequence[str]) -> Ran:
    """Call the reference, which may write to the tensors."""
    versions = {name: tensor._version for name, tensor in inputs.items()}
    # Tensors that it makes without naming a device go where its inputs are.
    with next(iter(inputs.values())).device, with_missing_operators(inputs.values()):
        call = TorchRun(definition.reference, inputs, differentiated=differentiated, writable=inputs)
    for name, tensor in inputs.items():
        if tensor._version != versions[name] and name not in (*definition.mutates, *definition.clobbers):
            raise InputError(
                f"it writes to {name}; list that input in mutates= to have it checked, "
                "or let the reference work on a clone"
            )
    changed = {*definition.written, *(name for name, each in inputs.items() if each._version != versions[name])}
    written, others = call.results([name for name in definition.mutates if name in changed])
    for other in others:
        if not isinstance(other, Tensor):
            raise InputError(f"it returns a {type(other).__name__}; return a tensor, or a tuple of them")
        if other.layout != torch.strided:
            raise InputError("it returns a sparse tensor; return a dense one")
    outputs = {}
    for name in definition.mutates:
        value = written[name] if name in written else others.pop(0) if others else None
        if value is None or (value.shape, value.dtype) != (inputs[name].shape, inputs[name].dtype):
            raise InputError(
                f"it neither writes to {name} nor returns its new value first, with its shape and type; "
                "do one of these. For an input that the kernel only uses as scratch, say clobbers="
            )
        outputs[name] = value
    for number, other in enumerate(others):
        outputs[unused("out" if len(others) == 1 else f"out{number}", list(inputs))] = as_codes(other)
    if not outputs:
        raise InputError("it returns nothing; return the result, or name what it writes to in mutates=")
    if definition.pairing is not None:
        outputs |= definition.pairing.sorted_followers(outputs)
    return Ran(call, outputs)


def require_shape(name: str, shape: Sequence[int], expected: Sequence[int]) -> None:
    """Refuse an output whose shape is not the one that it had for other values of the same inputs."""
    if tuple(shape) != tuple(expected):
        raise InputError(
            f"the shape of {name} depends on the data: it is {tuple(expected)} for some values and {tuple(shape)} "
            "for others; pad it to a fixed shape, and let the kernel's wrapper do the same"
        )


def gradients(ran: Ran, grads: Mapping[str, Tensor], differentiated: Sequence[str]) -> list[Tensor]:
    """Differentiate a run. `grads` has the incoming gradient of each output."""
    found = ran.call.gradients([ran.outputs[name] for name in grads], list(grads.values()))
    for name, gradient in zip(differentiated, found, strict=True):
        if gradient is None:
            raise InputError(
                f"it has no gradient for {name}; list only the inputs that get a gradient, as in backward=['x']"
            )
    return [each for each in found if each is not None]


@contextlib.contextmanager
def blamed(where: str = "", *, advice: str = _ADVICE) -> Iterator[None]:
    """Whatever goes wrong in here is a fault of the definition."""
    try:
        # The caller's own settings would change what the reference does.
        with (
            warnings.catch_warnings(),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            warnings.simplefilter("ignore")
            yield
    except (MemoryError, torch.OutOfMemoryError, MakerFailed):
        raise
    except InputError as error:
        raise InputError(f"the reference{where.removesuffix(',')}: {error}") from None
    except Exception as error:
        others = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__))
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, others))]
        place = f" at {Path(own[-1].filename).name}:{own[-1].lineno}" if own else ""
        first = str(error).strip().partition("\n")[0][:300]
        summary = f"the reference{where} raised {type(error).__name__}{place}: {first}"
        raised = ReferenceRaised(f"{summary.removesuffix('.')}. {advice}")
        raised.summary = summary
        raise raised from error
