"""Call a user's kernel as its signature asks, and sort out what it returns."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from kernelproof.devices.base import Device
from kernelproof.errors import InputError
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.base import GRAD, Kernel, Problem


class BadResult(Exception):
    """The kernel gave back something that is not the output."""

    def __init__(self, reason: str, advice: str = "") -> None:
        super().__init__(reason)
        self.advice = advice


class Caller:
    """The calling convention of the built-in operations, fitted to one kernel's signature.

    Attributes:
        takes: The outputs that the kernel is given. It returns the others.
        not_taken: The arguments that the problem needs, and that the signature lacks.
        returns_gradients: Autograd makes the outputs, so the kernel cannot be given them.
    """

    advice_for_changed_input = ""
    remark = ""  # What the calls have shown of the kernel, for the verdict's note.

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
        self._problem, self._parameters, self._takes_any = problem, parameters, takes_any
        # A kernel that knows nothing of gradients is a forward one, for autograd to take through the rest.
        self._differentiated = () if GRAD in parameters else problem.differentiated
        self._outputs = [] if self._differentiated else [spec.name for spec in problem.outputs]
        self.takes = [name for name in self._outputs if name in parameters]
        self.returns_gradients = False
        by_position = [name for name in self.takes if parameters[name].kind is inspect.Parameter.POSITIONAL_ONLY]
        self._positional = (*problem.positional, *by_position)
        # A kernel that does not name a scalar may have it built in. If it has not, its values will be wrong.
        self._scalars = {name: value for name, value in problem.scalars.items() if takes_any or name in parameters}

    def __call__(self, kernel: Kernel, arrays: Mapping[str, Array], device: Device) -> object:
        """Call the kernel, or one of its variants."""
        keywords = dict(arrays)
        positional = [keywords.pop(name) for name in self._positional]
        if not self._differentiated:
            return kernel(*positional, **keywords, **self._scalars)
        grad, inputs = keywords.pop(GRAD), [arrays[name] for name in self._differentiated]
        return device.gradients(functools.partial(kernel, *positional, **keywords, **self._scalars), inputs, grad)

    def later_fault(self) -> BadResult | None:
        """What was wrong with the latest call, beyond its values and guards. It may wait for the device."""
        return None

    @property
    def not_taken(self) -> list[str]:
        return self.lacking(self._problem.needed_arguments)

    def lacking(self, names: Sequence[str]) -> list[str]:
        """Return the names for which the kernel has no parameter. A kernel with `**keywords` lacks none."""
        return [] if self._takes_any else [name for name in names if name not in self._parameters]

    def unclaimed(self) -> str | None:
        """Why a built-in suite's case is not for this kernel, if its signature shows that."""
        if lacking := self.lacking(self._problem.parameters_of_a_claim):
            return f"the kernel has no parameter for {', '.join(lacking)}, which this problem needs"
        named = {*self._problem.named_arguments, *self._outputs, GRAD}
        needed = sum(
            each.default is each.empty and name not in named and each.kind <= each.POSITIONAL_OR_KEYWORD
            for name, each in self._parameters.items()
        )
        if needed > len(self._positional):
            return f"the kernel needs {needed} operands, but {self._problem.name} passes only {len(self._positional)}"
        return None

    def signature_advice(self, arrays: Mapping[str, Array]) -> str | None:
        """What to change, if the kernel's signature does not fit the call."""
        keywords = [name for name in (*arrays, *self._scalars) if name not in self._unnamed]
        problem = self._problem
        offered = [name for name in (*self._outputs, *problem.scalars) if name not in keywords]
        return self._misfit(self._positional, keywords, offered)

    def source(self, output: str) -> str:
        """Python text that defines `kernel`, which calls `function` as we do and returns one output."""
        problem = self._problem
        given = [*(spec.name for spec in problem.inputs), *problem.in_place.values(), *self.takes]
        keywords = {name: name for name in given if name not in self._unnamed}
        for name, value in self._scalars.items():
            keywords[name] = repr(tuple(value) if isinstance(value, tuple) else value)
        call = f"function({', '.join([*self._positional, *map('='.join, keywords.items())])})"
        returned = [spec.name for spec in problem.outputs if spec.name not in self.takes]
        if self._differentiated:
            lines = [
                f"inputs = [each.requires_grad_() for each in [{', '.join(self._differentiated)}]]",
                f"return torch.autograd.grad({call}, inputs, grad)[{returned.index(output)}]",
            ]
        elif output in self.takes or problem.in_place.get(output) == output:
            lines = [call, f"return {output}"]
        elif len(problem.outputs) > 1:
            key = f"{output!r} if isinstance(result, dict) else {returned.index(output)}"
            lines = [f"result = {call}", f"return result[{key}] if isinstance(result, (dict, tuple, list)) else result"]
        elif problem.in_place:
            lines = [f"result = {call}", f"return {problem.in_place[output]} if result is None else result"]
        else:
            lines = [f"return {call}"]
        head = f"def kernel({', '.join([*dict.fromkeys(given), '**_'])}):\n"
        return head + "".join(f"    {line}\n" for line in lines)

    @property
    def _unnamed(self) -> tuple[str, ...]:
        """The arrays that the kernel does not get by name."""
        return (*self._positional, GRAD) if self._differentiated else self._positional

    def _misfit(self, positional: Sequence[str], keywords: Sequence[str], offered: Sequence[str]) -> str | None:
        """`offered` are the further arguments that the kernel would get if it named them."""
        if not self._parameters:
            return None
        try:
            inspect.Signature(list(self._parameters.values())).bind(*positional, **dict.fromkeys(keywords))
        except TypeError:
            pass
        else:
            return None
        kinds = inspect.Parameter
        in_order = [name for name, each in self._parameters.items() if each.kind <= kinds.POSITIONAL_OR_KEYWORD]
        given = {*in_order[: len(positional)], *keywords}
        unset = [
            name
            for name, each in self._parameters.items()
            if name not in given and each.default is each.empty
            if each.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
        ]
        call = ", ".join([*positional, *(f"{name}=" for name in keywords)])
        parts = [f"the signature does not fit the call kernel({call})"]
        if lacking := self.lacking(keywords):
            parts.append(f"it has no parameter named {_quoted(lacking)}")
        if unset:
            parts.append(f"nothing is passed for {_quoted(unset)}")
        if unset and offered:
            parts.append(f"a parameter named {_quoted(offered)} would be passed too")
        return "; ".join([*parts, "check a wrapper that takes these arguments and calls your kernel"])


def _quoted(names: Sequence[str]) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} or {last}" if others else last


def match_results(result: object, names: Sequence[str]) -> dict[str, object]:
    """What a kernel returned for each of these outputs."""
    if isinstance(result, Mapping):
        return {name: result.get(name) for name in names}
    values = list(result) if isinstance(result, tuple | list) else [result]
    if len(values) == len(names):
        return dict(zip(names, values, strict=True))
    if len(names) == 1:
        return {names[0]: result}
    raise BadResult(
        f"the kernel returned {len(values)} of the {len(names)} outputs {', '.join(names)}; return them in that order, "
        "or take them as arguments"
    )


def returned_bits(result: Any, device: Device, spec: TensorSpec) -> Array:
    """The bits of an output that the kernel allocated, as a batch of matrices."""
    described = device.describe(result)
    returned = "the kernel returned" if spec.name == "out" else f"the kernel returned, for {spec.name},"
    if described is None:
        expected = "a NumPy array" if device.arrays == "numpy" else "a torch tensor"
        kind = f"{type(result).__module__}.{type(result).__name__}".removeprefix("builtins.")
        got = "None" if result is None else f"a {kind}"
        raise BadResult(f"{returned} {got}, not {expected}; return the result, or take an `{spec.name}` argument")
    dtype, place = described
    if tuple(result.shape) != spec.shape:
        advice = ""
        if [n for n in result.shape if n != 1] == [n for n in spec.shape if n != 1]:
            advice = f"only axes of length 1 differ, so reshape the result to {' × '.join(spec.axes) or 'a scalar'}"
        raise BadResult(f"{returned} the shape {tuple(result.shape)}, not {spec.shape}", advice)
    if dtype != spec.format.array_name:
        raise BadResult(f"{returned} the type {dtype}, not {spec.format.array_name}")
    if place != device.name:
        raise BadResult(f"{returned} a tensor on {place}, not on {device.name}")
    bits, order = device.untyped(result, spec.format), spec.fold_order
    return (bits if order == sorted(order) else device.xp.permute(bits, order)).reshape(spec.folded_shape)
