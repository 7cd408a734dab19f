"""Call the kernel of a defined problem: every input by position, and autograd for the way back."""

import contextlib
import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import Module

from kernelproof.devices.base import Device
from kernelproof.errors import InputError
from kernelproof.numerics.arrays import Array
from kernelproof.ops.base import Kernel
from kernelproof.ops.calling import BadResult, Caller
from kernelproof.ops.defined.checking.allocations import GuardedAllocations
from kernelproof.ops.defined.problem import Defined
from kernelproof.ops.defined.spec.binding import Binding, as_kernelbench_builds, module_of, parameters_of
from kernelproof.ops.defined.spec.calls import OnInputs, TorchRun, as_codes
from kernelproof.ops.defined.spec.own_operators import CalledFunctions

_MOST_NAMED = 4
_STALE = (
    "each call gives the kernel new weights, but leaves its {} as it is; if it has made that from a weight, "
    "as a transpose or a cast, the copy is stale: make it in `forward`, in each call"
)


class DefinedCaller(Caller):
    """The calling convention of defined problems, which is that of their references."""

    advice_for_changed_input = (
        "if the kernel is meant to write to that input, list it in the definition's mutates= or clobbers="
    )
    _problem: Defined

    def __init__(self, kernel: Kernel, problem: Defined) -> None:
        super().__init__(kernel, problem)
        example = problem.definition.example
        self._binding = None if example is None or isinstance(kernel, OnInputs) else example.binding
        self._is_module = _is_module_class(kernel) or module_of(kernel) is not None
        self._bound: dict[int, tuple[Kernel, Kernel]] = {}  # By a kernel's identity, which the first of each keeps.
        if self._binding:
            self._parameters = dict(parameters_of(kernel.forward if _is_module_class(kernel) else kernel))  # type: ignore[attr-defined]
        made = [each.name for each in problem.results if each.name not in problem.in_place]
        self.takes = [] if problem.backward else [name for name in made if name in self._parameters]
        self.returns_gradients = problem.backward
        self._returned = [name for name in made if name not in self.takes]
        self._writable = (*problem.in_place, *problem.clobbered)
        self._distinct = {each.name: each.distinct_axis for each in problem.results if each.distinct_axis is not None}
        self._allocations = GuardedAllocations() if problem.backward else None
        self._repeats: dict[str, Tensor] = {}  # For each output of indexes, how many the latest call gave twice.

    def __call__(self, kernel: Kernel, arrays: Mapping[str, Array], device: Device) -> object:
        if self._binding is not None:
            kernel = self._with_example(kernel, self._binding, arrays)
        with self._allocations or contextlib.nullcontext():
            found = self._call(kernel, arrays)
        for name, axis in self._distinct.items():
            indexes = found.get(name, arrays.get(name))
            if isinstance(indexes, Tensor) and indexes.ndim > axis:
                self._repeats[name] = (indexes.sort(axis).values.diff(dim=axis) == 0).sum()
        return {name: as_codes(each) for name, each in found.items()}

    def later_fault(self) -> BadResult | None:
        if self._allocations is not None and (damage := self._allocations.damage()):
            return BadResult(f"the kernel wrote out of bounds: {damage} that it had allocated")
        for name, count in self._repeats.items():
            if count:
                advice = "ties may come in any order, but each index only once, even in a row of NaN"
                return BadResult(f"in {name}, {int(count):,} indexes repeat another of their row", advice)
        return None

    def _with_example(self, kernel: Kernel, binding: Binding, arrays: Mapping[str, Array]) -> Kernel:
        """The kernel as a function of the inputs. A module's class is made on their device."""
        if id(kernel) in self._bound:
            return self._bound[id(kernel)][1]
        own: Any = kernel
        inputs = [arrays[name] for name in self._problem.positional]
        if _is_module_class(kernel):
            with as_kernelbench_builds(inputs[0].device):
                own = kernel(*binding.constructor_arguments)
        try:
            bound = binding.bind(own)
        except InputError as error:
            raise BadResult(*str(error).split("; ", 1)) from None
        self._bound[id(kernel)] = kernel, bound
        if binding.state and module_of(own) is None and not binding.takes_state(own):
            self.remark = (
                "the kernel is not an nn.Module, so it must read each call's parameters from the reference module"
            )
        return functools.partial(self._first_call, bound, module_of(own))

    def _first_call(self, bound: Kernel, module: Module | None, *inputs: Tensor, **outs: Tensor) -> object:
        """Call the kernel, and remark on what that shows of it. It may have made a copy of a weight only now."""
        example, remarks = self._problem.definition.example, [self.remark]
        assert example is not None
        with CalledFunctions() if example.is_kernelbench else contextlib.nullcontext() as called:
            result = bound(*inputs, **outs)
        if module is not None and (held := example.binding.held_besides(module)):
            remarks.append(_STALE.format(", ".join(held[:_MOST_NAMED])))
        if called is not None and called.names == example.functions:
            remarks.append("the kernel only calls the reference's own torch operators")
        self.remark = "; ".join(dict.fromkeys(filter(None, remarks)))
        return result

    def _call(self, kernel: Kernel, arrays: Mapping[str, Array]) -> dict[str, Any]:
        problem, outs = self._problem, {name: arrays[name] for name in self.takes}
        run = TorchRun(
            functools.partial(kernel, **outs),
            {name: arrays[name] for name in problem.positional},
            differentiated=problem.differentiated,
            writable=self._writable,
            arrange=self._in_order,
        )
        written, others = run.results(list(problem.in_place))
        others = [each for each in others if not any(each is out for out in outs.values())]
        if len(others) != len(self._returned):
            due = ", ".join(self._returned) or "none"
            reason = f"the kernel returned {len(others)} new values, where the reference has: {due}"
            raise BadResult(reason, self._advice_for_results(len(others)))
        found: dict[str, Any] = dict(zip(self._returned, others, strict=True))
        results, pairing = outs | written | found, problem.definition.pairing
        in_order = pairing.sorted_followers(results) if pairing is not None and pairing.fits(results) else {}
        if problem.backward:
            found |= self._gradients(run, results | in_order, arrays)
        for name, values in in_order.items():
            if name in found:
                found[name] = values
            else:
                arrays[name].detach().copy_(values.detach())
        return found

    def _gradients(self, run: TorchRun, results: Mapping[str, Any], arrays: Mapping[str, Array]) -> dict[str, Any]:
        problem = self._problem
        outputs = [results[name] for name in problem.grads]
        for name, output in zip(problem.grads, outputs, strict=True):
            if not getattr(output, "requires_grad", False):
                advice = "wrap the kernel in a torch.autograd.Function, or check it with .at(backward=False)"
                raise BadResult(f"the kernel's {name} has no gradient", advice)
        gradients = run.gradients(outputs, [arrays[grad] for grad in problem.grads.values()])
        for name, gradient in zip(problem.differentiated, gradients, strict=True):
            if gradient is None:
                advice = "if that is intended, list only the inputs that get a gradient, as in backward=['x']"
                raise BadResult(f"the kernel gives no gradient for {name}", advice)
        return dict(zip(problem.gradients, gradients, strict=True))

    @property
    def not_taken(self) -> list[str]:
        return []

    def unclaimed(self) -> str | None:
        return None

    def signature_advice(self, arrays: Mapping[str, Array]) -> str | None:
        offered = [] if self._problem.backward else self._returned
        if self._binding is None:
            return self._misfit(self._problem.positional, self.takes, offered)
        if self._binding.state:
            return None  # A module's tensors reach a kernel in several ways, so Python's own error must do.
        positional, keywords = self._binding.argument_names
        return self._misfit(positional, [*keywords, *self.takes], offered)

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
        if problem.definition.pairing is not None:
            lines += problem.definition.pairing.source("found")
        if output in problem.gradients:
            outputs, grads = (
                f"[found[name] for name in {list(names)}]" for names in (problem.grads, problem.grads.values())
            )
            lines.append(f"found |= zip({list(problem.gradients)}, torch.autograd.grad({outputs}, leaves, {grads}))")
        return (
            self._binding_source()
            + "def kernel(**t):\n"
            + "".join(f"    {line}\n" for line in (*lines, f"return found[{output!r}]"))
        )

    def _binding_source(self) -> str:
        """Python text that makes `function` take the inputs by position, with the example's other arguments."""
        if self._binding is None or (self._binding.has_only_inputs and not self._is_module):
            return ""
        return (
            "from kernelproof.ops import parse_problem\n\n"
            f"binding = parse_problem({str(self._problem)!r}).definition.example.binding\n"
            "function = function(*binding.constructor_arguments) if isinstance(function, type) else function\n"
            "function = binding.bind(function)\n\n\n"
        )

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


def _is_module_class(kernel: Kernel) -> bool:
    return isinstance(kernel, type) and issubclass(kernel, Module)
