"""Call the kernel of a defined problem: every input by position, and autograd for the way back."""

from collections.abc import Mapping
from typing import Any

from kernelproof.devices.base import Device
from kernelproof.numerics.arrays import Array
from kernelproof.ops.base import Kernel
from kernelproof.ops.calling import BadResult, Caller
from kernelproof.ops.defined.calls import TorchRun
from kernelproof.ops.defined.problem import Defined


class DefinedCaller(Caller):
    """The calling convention of defined problems, which is that of their references."""

    advice_for_changed_input = "if it is meant to, name that in the definition's mutates= or clobbers="
    _problem: Defined

    def __init__(self, kernel: Kernel, problem: Defined) -> None:
        super().__init__(kernel, problem)
        made = [each.name for each in problem.results if each.name not in problem.in_place]
        self.takes = [] if problem.backward else [name for name in made if name in self._parameters]
        self.returns_gradients = problem.backward
        self._returned = [name for name in made if name not in self.takes]
        self._writable = (*problem.in_place, *problem.clobbered)

    def __call__(self, kernel: Kernel, arrays: Mapping[str, Array], device: Device) -> object:
        problem, outs = self._problem, {name: arrays[name] for name in self.takes}
        run = TorchRun(
            lambda *inputs: self._in_order(kernel(*inputs, **outs)),
            {name: arrays[name] for name in problem.positional},
            differentiated=problem.differentiated,
            writable=self._writable,
        )
        written, others = run.results(list(problem.in_place))
        others = [each for each in others if not any(each is out for out in outs.values())]
        if len(others) != len(self._returned):
            due = ", ".join(self._returned) or "none"
            reason = f"the kernel returned {len(others)} new values, where the reference has: {due}"
            raise BadResult(reason, self._advice_for_results(len(others)))
        found: dict[str, Any] = dict(zip(self._returned, others, strict=True))
        if not problem.backward:
            return found
        outputs = [(written | found)[name] for name in problem.grads]
        for name, output in zip(problem.grads, outputs, strict=True):
            if not getattr(output, "requires_grad", False):
                advice = "wrap the kernel in a torch.autograd.Function, or check it with .at(backward=False)"
                raise BadResult(f"the kernel's {name} has no gradient", advice)
        gradients = run.gradients(outputs, [arrays[grad] for grad in problem.grads.values()])
        for name, gradient in zip(problem.differentiated, gradients, strict=True):
            if gradient is None:
                advice = "if it is not meant to, list the inputs that have one, as in backward=['x']"
                raise BadResult(f"the kernel gives no gradient for {name}", advice)
        return found | dict(zip(problem.gradients, gradients, strict=True))

    @property
    def not_taken(self) -> list[str]:
        return []

    def unclaimed(self) -> str | None:
        return None

    def signature_advice(self, arrays: Mapping[str, Array]) -> str | None:
        if self._problem.backward:
            about_outputs = "return the result, which autograd needs"
        else:
            about_outputs = "name the output `out`" if len(self._returned) == 1 else "name the outputs out0, out1, ..."
        return self._misfit(self._problem.positional, self.takes, about_outputs)

    def source(self, output: str) -> str:
        problem = self._problem
        inputs, keys = problem.positional, problem.signature.keys or "result"
        lines = [f"{name} = t[{name!r}]" for name in inputs]
        if problem.backward:
            lines.append(f"leaves = [each.requires_grad_() for each in [{', '.join(problem.differentiated)}]]")
        lines += [f"{name} = {name}.clone()" for name in problem.differentiated if name in self._writable]
        lines += [
            f"result = function({', '.join([*inputs, *(f'{name}=t[{name!r}]' for name in self.takes)])})",
            f"result = [result.get(key) for key in {keys}] if isinstance(result, dict) else result",
            "result = [x for x in (result if isinstance(result, (tuple, list)) else [result]) if x is not None]",
            f"found = dict(t{''.join(f', {name}={name}' for name in problem.in_place)})",
        ]
        if count := len(self._returned):
            mutated = ", ".join(f"{name}.data_ptr()" for name in problem.in_place)
            others = f"[each for each in result if each.data_ptr() not in [{mutated}]]" if mutated else "result"
            lines.append(f"found |= zip({self._returned}, {others}[-{count}:])")
        if output in problem.gradients:
            outputs, grads = (
                f"[found[name] for name in {list(names)}]" for names in (problem.grads, problem.grads.values())
            )
            lines.append(f"found |= zip({list(problem.gradients)}, torch.autograd.grad({outputs}, leaves, {grads}))")
        return "def kernel(**t):\n" + "".join(f"    {line}\n" for line in (*lines, f"return found[{output!r}]"))

    def _advice_for_results(self, count: int) -> str:
        if not count:
            return (
                "return the result"
                if self._problem.backward
                else f"return the result, or take `{self._returned[0]}` as an argument"
            )
        if self.takes:
            return f"write into {' and '.join(self.takes)}, which it takes, or leave that parameter out"
        return "write them into the inputs that the definition mutates" if self._problem.in_place else ""

    def _in_order(self, result: object) -> object:
        """Where the reference gives a dict too, values are matched by their keys."""
        keys = self._problem.signature.keys
        if not (keys and isinstance(result, Mapping)):
            return result
        if others := [key for key, value in result.items() if key not in keys and value is not None]:
            known = ", ".join(map(repr, keys))
            raise BadResult(f"the kernel returned the key {others[0]!r}, where the reference has: {known}")
        return [result.get(key) for key in keys]
