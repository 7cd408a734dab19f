"""Call the kernel of a defined problem: every input by position, and autograd for the way back."""

import inspect
from collections.abc import Mapping
from typing import Any

from kernelproof.backends.base import Kernel
from kernelproof.devices.base import Array, Device
from kernelproof.ops.base import Problem
from kernelproof.ops.defined.calls import Call
from kernelproof.ops.defined.problem import Defined
from kernelproof.verify.calling import MISMATCH, BadCall, Caller


class DefinedCaller(Caller):
    def __init__(self, kernel: Kernel, problem: Defined) -> None:
        super().__init__(kernel, problem)
        self._problem = problem
        made = [each.name for each in problem.results if each.name not in problem.in_place]
        self.takes = [name for name in made if name in self._parameters and not problem.backward]
        self._returned = [name for name in made if name not in self.takes]
        self.not_taken = []

    def unclaimed(self) -> str | None:
        return None

    def mismatch(self, arrays: dict[str, Array]) -> str | None:
        positional = self._problem.positional
        try:
            inspect.Signature(list(self._parameters.values())).bind(*positional, **dict.fromkeys(self.takes))
        except TypeError:
            if self._parameters:
                call = ", ".join([*positional, *(f"{name}=" for name in self.takes)])
                output = "name the output `out`" if len(self._returned) == 1 else "name the outputs out0, out1, ..."
                output = "return the result, which autograd needs" if self._problem.backward else output
                return f"{MISMATCH}({call}); {output}, and give other parameters defaults"
        return None

    def source(self, problem: Problem, output: str) -> str:
        ours, inputs, keys = self._problem, self._problem.positional, self._problem.signature.keys or "result"
        lines = [f"{name} = t[{name!r}]" + ".requires_grad_()" * (name in ours.differentiated) for name in inputs]
        lines += [f"leaves = [{', '.join(ours.differentiated)}]"] * ours.backward
        lines += [f"{name} = {name}.clone()" for name in ours.differentiated if name in self._writable]
        lines += [
            f"result = function({', '.join([*inputs, *(f'{name}=t[{name!r}]' for name in self.takes)])})",
            f"result = [result.get(key) for key in {keys}] if isinstance(result, dict) else result",
            "result = [x for x in (result if isinstance(result, (tuple, list)) else [result]) if x is not None]",
            f"found = dict(t{''.join(f', {name}={name}' for name in ours.in_place)})",
        ]
        if count := len(self._returned):
            mutated = ", ".join(f"{name}.data_ptr()" for name in ours.in_place)
            others = f"[each for each in result if each.data_ptr() not in [{mutated}]]" if mutated else "result"
            lines += [f"found |= zip({self._returned}, {others}[-{count}:])"]
        if output in ours.gradients:
            outputs, grads = (f"[found[name] for name in {list(names)}]" for names in (ours.grads, ours.grads.values()))
            lines += [f"found |= zip({list(ours.gradients)}, torch.autograd.grad({outputs}, leaves, {grads}))"]
        return "def kernel(**t):\n" + "".join(f"    {line}\n" for line in (*lines, f"return found[{output!r}]"))

    def _call(self, arrays: dict[str, Array], device: Device) -> object:
        problem, outs = self._problem, {name: arrays[name] for name in self.takes}
        call = Call(
            lambda *inputs: self._in_order(self._kernel(*inputs, **outs)),
            {name: arrays[name] for name in problem.positional},
            differentiated=problem.differentiated,
            writable=self._writable,
        )
        written, others = call.results(list(problem.in_place))
        others = [each for each in others if not any(each is out for out in outs.values())]
        if len(others) != len(self._returned):
            due = ", ".join(self._returned) or "none"
            hint = "write them into the inputs that the definition mutates" if problem.in_place and others else None
            if self.takes and others:
                hint = f"write into {' and '.join(self.takes)}, which it takes, or leave that parameter out"
            elif not others:
                hint = "return the result" + f", or take `{self._returned[0]}` as an argument" * (not problem.backward)
            raise BadCall(f"the kernel returned {len(others)} new values, where the reference has: {due}", hint=hint)
        found: dict[str, Any] = dict(zip(self._returned, others, strict=True))
        if not problem.backward:
            return found
        outputs = [(written | found)[name] for name in problem.grads]
        for name, output in zip(problem.grads, outputs, strict=True):
            if not getattr(output, "requires_grad", False):
                hint = "wrap the kernel in a torch.autograd.Function, or check it with .at(backward=False)"
                raise BadCall(f"the kernel's {name} has no gradient", hint=hint)
        gradients = call.gradients(outputs, [arrays[grad] for grad in problem.grads.values()])
        for name, gradient in zip(problem.differentiated, gradients, strict=True):
            if gradient is None:
                hint = "if it is not meant to, list the inputs that have one, as in backward=['x']"
                raise BadCall(f"the kernel gives no gradient for {name}", hint=hint)
        return found | dict(zip(problem.gradients, gradients, strict=True))

    def _in_order(self, result: object) -> object:
        """Where the reference gives a dict too, values are matched by their keys."""
        keys = self._problem.signature.keys
        if not (keys and isinstance(result, Mapping)):
            return result
        if others := [key for key, value in result.items() if key not in keys and value is not None]:
            raise BadCall(
                f"the kernel returned the key {others[0]!r}, where the reference has: {', '.join(map(repr, keys))}"
            )
        return [result.get(key) for key in keys]

    @property
    def _writable(self) -> tuple[str, ...]:
        return (*self._problem.in_place, *self._problem.clobbered)
