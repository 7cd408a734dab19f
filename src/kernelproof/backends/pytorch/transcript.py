"""The torch calls that the backend makes for a problem, as source text for a script."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode, resolve_name

from kernelproof.backends.base import DYNAMIC
from kernelproof.backends.pytorch.switches import environment_for, switches_for
from kernelproof.errors import Unsupported
from kernelproof.ops.attention import SDPA_BACKENDS
from kernelproof.ops.base import GRAD, Problem
from kernelproof.ops.torch_call import Forward, Quoted, TorchCall


def kernel_source(problem: Problem, on_gpu: bool, output: str, variant: str, *, compile: str = "") -> str:
    """Python text that defines `kernel`, which returns one output. `compile` has the arguments of `torch.compile`."""
    call: TorchCall = problem.op.torch_call(problem, on_gpu)
    names = _inputs(problem)
    if call.writes_out and not compile:
        names.append("out")
    settings = [
        f"torch.backends.{name} = {value}\n" for name, value in switches_for(call.allowed, on_gpu=on_gpu).items()
    ]
    if environment := environment_for(on_gpu=on_gpu):
        settings.insert(0, f"import os\n\nos.environ.update({environment})\n")
    if settings:
        settings.append("\n\n")
    dynamic = ", dynamic=True" if variant == DYNAMIC else ""
    decorators = [f"torch.compile({compile}, fullgraph=True{dynamic})"] if compile else []
    attention = variant if call.chooses_attention else ""
    return "".join([*settings, _function("kernel", problem, call.forward, names, output, decorators, attention)])


def reference_source(problem: Problem, output: str) -> str:
    """Python text that defines `reference`, for contiguous fp64 inputs on the CPU. It is empty if torch has none."""
    attention = ""
    try:
        if problem.op.torch_reference is not None:
            forward = problem.op.torch_reference(problem)
        else:
            narrowing = ("params", "partials", "logits", "tf32")
            fields = {key: value for key, value in problem.fields().items() if key not in narrowing}
            call: TorchCall = problem.op.torch_call(problem.from_fields(fields | {"dtype": "f64"}), False)
            forward, attention = call.forward, "math" if call.chooses_attention else ""
    except Unsupported:
        return ""
    return _function("reference", problem, forward, _inputs(problem), output, [], attention)


def _inputs(problem: Problem) -> list[str]:
    return [*(operand.name for operand in problem.inputs), *problem.in_place.values()]


def _function(
    name: str, problem: Problem, forward: Forward, names: list[str], output: str, decorators: list[str], attention: str
) -> str:
    wanted, inner = problem.differentiated, [each for each in names if each != GRAD]
    result = "out" if wanted else output
    lines = _quoted(forward, inner, result) if isinstance(forward, Quoted) else _recorded(forward, inner, result)
    if attention in SDPA_BACKENDS:
        context = f"with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{SDPA_BACKENDS[attention]}):"
        lines = [context, *(f"    {line}" for line in lines)]
    head = [
        *(f"@{each}" for each in decorators),
        f"def {name}{'_forward' if wanted else ''}({', '.join([*inner, '**_'])}):",
    ]
    text = "\n".join([*head, *(f"    {line}" for line in lines)]) + "\n"
    if wanted:
        text += f"""

def {name}({", ".join([*names, "**_"])}):
    inputs = [each.requires_grad_() for each in [{", ".join(wanted)}]]
    return torch.autograd.grad({name}_forward({", ".join(inner)}), inputs, grad)[{wanted.index(output[1:])}]
"""
    return text


def _quoted(forward: Quoted, names: Sequence[str], output: str) -> list[str]:
    tensors = ", ".join(f'"{name}": {name}' for name in names)
    settings = "".join(f", {key}={value!r}" for key, value in forward.settings.items())
    call = f'return {forward.function.__name__}({{{tensors}}}{settings})["{output}"]'
    return [*inspect.getsource(forward.function).splitlines(), "", call]


def _recorded(forward: Forward, names: Sequence[str], output: str) -> list[str]:
    with _Recorder(names) as recorder:
        found = forward(recorder.inputs)
    result = recorder.spell(found.get(output, recorder.inputs.get(output)))
    lines = [*recorder.lines, f"return {result}"]
    if lines[-2].startswith(f"{result} = "):
        lines[-2:] = ["return" + lines[-2].removeprefix(f"{result} =")]
    return lines


class _Recorder(TorchFunctionMode):
    """Writes down torch calls. It runs nothing, since the call may be one that crashes."""

    def __init__(self, names: Sequence[str]) -> None:
        super().__init__()
        self.inputs = {name: torch.empty(1) for name in names}
        self.lines: list[str] = []
        self._names = {tensor: name for name, tensor in self.inputs.items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> object:
        if func is Tensor.numel:
            return 1
        name = (resolve_name(func) or f"torch.{func.__name__}").replace("aten.", "torch.ops.aten.")
        words = [*map(self.spell, args), *(f"{key}={self.spell(value)}" for key, value in (kwargs or {}).items())]
        if name.startswith("torch.Tensor."):
            name = words.pop(0) + name.removeprefix("torch.Tensor")
        result = torch.empty(1)
        self._names[result] = f"t{len(self.lines) + 1}"
        self.lines.append(f"{self._names[result]} = {name}({', '.join(words)})")
        return result

    def spell(self, value: object) -> str:
        if isinstance(value, CausalBias):
            return f"torch.nn.attention.bias.causal_lower_right({value.seq_len_q}, {value.seq_len_kv})"
        if isinstance(value, Tensor):
            return self._names[value]
        return f"[{', '.join(map(self.spell, value))}]" if isinstance(value, list) else repr(value)
