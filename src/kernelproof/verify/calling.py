"""Call a user's kernel as its signature asks."""

import contextlib
import copy
import inspect
import re
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from kernelproof.backends.base import Kernel
from kernelproof.devices.base import Array, Device
from kernelproof.errors import InputError
from kernelproof.numerics.layout import Operand
from kernelproof.ops.base import GRAD, Problem

if TYPE_CHECKING:
    from kernelproof.ops.defined.problem import Defined

MISMATCH = "the call is kernel"  # How the cause starts if a signature does not fit.
_FRAMES = 4  # Of a kernel's traceback.
_HINTS = {
    r"'numpy.ndarray' object has no attribute|Tensor, not numpy.ndarray": 'give arrays="torch", or --arrays torch',
    r"^0 active drivers": "Triton finds no GPU; set TRITON_INTERPRET=1 to run it on the CPU",
}
_WRAPPERS = ("kernelproof/backends/autotune.py", "kernelproof/ops/defined/calls.py")


class BadCall(Exception):
    """The kernel raised, or gave back something that is not the output."""

    def __init__(self, reason: str, trace: str = "", hint: str | None = None) -> None:
        super().__init__(reason)
        self.trace = trace
        self.hint = hint

    @classmethod
    def raised(cls, error: BaseException, hint: str | None) -> "BadCall":
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).parent != Path(__file__).parent and not frame.filename.endswith(_WRAPPERS)
        ]
        first, _, rest = str(error).strip().partition("\n")
        trace = "".join(traceback.format_list(frames[-_FRAMES:])) + rest[:2000]
        return cls(
            f"the kernel raised {type(error).__name__}: {first[:500]}".removesuffix(": "),
            inspect.cleandoc("\n" + trace),
            hint or next((way_out for text, way_out in _HINTS.items() if re.search(text, first)), None),
        )


class Caller:
    def __init__(self, kernel: Kernel, problem: Problem) -> None:
        if not callable(kernel):
            raise InputError(
                f"a kernel must be callable; got {type(kernel).__name__}. The kernel comes first, then the problem"
            )
        try:
            parameters = dict(inspect.signature(kernel).parameters)
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        except (TypeError, ValueError):  # Functions written in C often have no signature.
            parameters, takes_any = {}, True
        self._kernel = kernel
        self._around: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
        self._parameters = parameters
        # A kernel that knows nothing of gradients is a forward one, for autograd to take through the rest.
        self._differentiated = () if GRAD in parameters else problem.differentiated
        outputs = [] if self._differentiated else [operand.name for operand in problem.outputs]
        self.takes = [name for name in outputs if name in parameters]  # The outputs that it is given.
        by_position = [name for name in self.takes if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY]
        self._positional = (*problem.positional, *by_position)
        further = [operand.name for operand in problem.inputs if operand.name not in (*problem.positional, GRAD)]
        keywords = [*further, *problem.in_place.values(), *problem.scalars]
        self._op, self._named = problem.op, {*keywords, *outputs, GRAD}
        absent = [] if takes_any else [key for key in keywords if key not in parameters]
        self._unnamed = [] if takes_any else [name for name in outputs[1:] if name not in parameters]
        self.not_taken = [
            key for key in absent if key not in problem.usual or problem.usual[key] != problem.scalars[key]
        ]
        # A kernel that does not name a scalar may have it built in. If it has not, its values will be wrong.
        self._scalars = {key: value for key, value in problem.scalars.items() if key not in absent}

    def unclaimed(self) -> str | None:
        """Why a built-in suite's case is not for this kernel, if its signature shows that."""
        if self.not_taken:
            return f"the kernel takes no {', '.join(self.not_taken)}"
        if self._op == "matmul" and self._unnamed:
            return f"the kernel takes no {', '.join(self._unnamed)}"
        kinds = [
            each.kind
            for name, each in self._parameters.items()
            if each.default is each.empty and name not in self._named
        ]
        needed = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        return f"the kernel is no {self._op}: it takes {needed} operands" if needed > len(self._positional) else None

    def calling(self, kernel: Kernel) -> "Caller":
        """A variant, which is called as its kernel is."""
        caller = copy.copy(self)
        caller._kernel, caller._around = kernel, getattr(kernel, "around", contextlib.nullcontext)
        return caller

    def mismatch(self, arrays: dict[str, Array]) -> str | None:
        """What to change, if the kernel's signature does not fit the call."""
        unseen = (*self._positional, *[GRAD] * bool(self._differentiated))
        further = [name for name in (*arrays, *self._scalars) if name not in unseen]
        try:
            inspect.Signature(list(self._parameters.values())).bind(*self._positional, **dict.fromkeys(further))
        except TypeError:
            if self._parameters:
                call = ", ".join([*self._positional, *(f"{name}=" for name in further)])
                return f"{MISMATCH}({call}); name the output `out`, and give other parameters defaults"
        return None

    def source(self, problem: Problem, output: str) -> str:
        """Defines `kernel`, which calls `function` as we do, and returns one output."""
        given = [*(each.name for each in problem.inputs), *problem.in_place.values(), *self.takes]
        unseen = (*self._positional, *[GRAD] * bool(self._differentiated))
        keywords = {name: name for name in given if name not in unseen}
        keywords |= {
            name: repr(tuple(value) if isinstance(value, tuple) else value) for name, value in self._scalars.items()
        }
        call = f"function({', '.join([*self._positional, *map('='.join, keywords.items())])})"
        returned = [each.name for each in problem.outputs if each.name not in self.takes]
        if self._differentiated:
            lines = [
                f"inputs = [each.requires_grad_() for each in [{', '.join(self._differentiated)}]]",
                f"return torch.autograd.grad({call}, inputs, grad)[{returned.index(output)}]",
            ]
        elif output in self.takes or problem.in_place.get(output) == output:
            lines = [call, f"return {output}"]
        elif len(problem.outputs) == 1:
            lines = (
                [f"result = {call}", "return c if result is None else result"]
                if problem.in_place
                else [f"return {call}"]
            )
        else:
            key = f"{output!r} if isinstance(result, dict) else {returned.index(output)}"
            lines = [f"result = {call}", f"return result[{key}] if isinstance(result, (dict, tuple, list)) else result"]
        return f"def kernel({', '.join([*dict.fromkeys(given), '**_'])}):\n" + "".join(
            f"    {line}\n" for line in lines
        )

    def __call__(self, arrays: dict[str, Array], device: Device) -> object:
        with self._around():
            return self._call(arrays, device)

    def _call(self, arrays: dict[str, Array], device: Device) -> object:
        keywords = dict(arrays)
        positional = [keywords.pop(name) for name in self._positional]
        if not self._differentiated:
            return self._kernel(*positional, **keywords, **self._scalars)
        grad, inputs = keywords.pop(GRAD), [arrays[name] for name in self._differentiated]
        return device.gradients(lambda: self._kernel(*positional, **keywords, **self._scalars), inputs, grad)


def caller_for(kernel: Kernel, problem: Problem) -> Caller:
    if not problem.is_defined:
        return Caller(kernel, problem)
    from kernelproof.verify.defined_calls import DefinedCaller

    return DefinedCaller(kernel, cast("Defined", problem))


def match_results(result: object, names: Sequence[str]) -> dict[str, object]:
    """What a kernel returned for each of these outputs."""
    if isinstance(result, Mapping):
        return {name: result.get(name) for name in names}
    values = list(result) if isinstance(result, tuple | list) else [result]
    if len(values) == len(names):
        return dict(zip(names, values, strict=True))
    if len(names) == 1:
        return {names[0]: result}
    raise BadCall(
        f"the kernel returned {len(values)} of the {len(names)} outputs {', '.join(names)}; return them in that order, "
        "or take them as arguments"
    )


def returned_bits(result: object, device: Device, output: Operand, *, batched: bool) -> Array:
    """The bits of an output that the kernel allocated, as a batch of matrices."""
    described = device.describe(result)
    returned = "the kernel returned" + (f", for {output.name}," if output.name != "out" else "")
    if described is None:
        expected = "a NumPy array" if device.arrays == "numpy" else "a torch tensor"
        got = (
            "None"
            if result is None
            else f"a {type(result).__module__}.{type(result).__name__}".replace("builtins.", "")
        )
        raise BadCall(f"{returned} {got}, not {expected}; return the result, or take an `{output.name}` argument")
    dtype, place = described
    array: Any = result
    if tuple(array.shape) != (shape := output.seen(batched=batched)[0]):
        raise BadCall(f"{returned} the shape {tuple(array.shape)}, not {shape}")
    if dtype != output.format.array_name:
        raise BadCall(f"{returned} the type {dtype}, not {output.format.array_name} ({output.name}={output.format})")
    if place != device.name:
        raise BadCall(f"{returned} a tensor on {place}, not on {device.name}")
    bits = device.untyped(array, output.format)
    if output.axes:
        return device.permuted(bits, output.axes.order).reshape(output.shape)
    return bits if batched else bits[None]
