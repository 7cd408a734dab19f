"""The torch calls that the backend makes for a problem, as source text for a script."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias
from torch.overrides import TorchFunctionMode, resolve_name

from kernelproof.backends.pytorch.eager import forward_for
from kernelproof.backends.pytorch.epilogue import finisher, steps_of
from kernelproof.backends.pytorch.layers import Forward, Tensors
from kernelproof.backends.pytorch.switches import ATTENTION, environment_for, switches_for
from kernelproof.errors import Unsupported
from kernelproof.ops.base import GRAD, Problem
from kernelproof.ops.matmul.grouped import GroupedMatmul
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.scaling import TILE


def kernel_source(problem: Problem, on_gpu: bool, output: str, variant: str, *, compile: str = "") -> str:
    """Defines `kernel`, which returns one output. `compile` has the arguments of `torch.compile`."""
    forward, writes = forward_for(problem, on_gpu=on_gpu)
    names = [*_inputs(problem), *["out"] * (writes and not compile)]
    switches = [f"torch.backends.{name} = {value}\n" for name, value in switches_for(problem, on_gpu=on_gpu).items()]
    if environment := environment_for(on_gpu=on_gpu):
        switches.insert(0, f"import os\n\nos.environ.update({environment})\n")
    decorators = [f"torch.compile({compile}, fullgraph=True)"] * bool(compile)
    return "".join(
        [*switches, "\n\n" * bool(switches), _function("kernel", problem, forward, names, output, decorators, variant)]
    )


def reference_source(problem: Problem, output: str) -> str:
    """Defines `reference`, for contiguous fp64 inputs on the CPU. Empty if a few torch calls cannot compute it."""
    try:
        if isinstance(problem, Matmul):
            forward = _matmul(problem)
        elif isinstance(problem, GroupedMatmul):
            forward = _grouped(problem)
        else:
            wide = {
                key: value
                for key, value in problem.fields().items()
                if key not in ("params", "partials", "logits", "tf32")
            }
            forward, _ = forward_for(problem.from_fields(wide | {"dtype": "f64"}), on_gpu=False)
    except Unsupported:
        return ""
    return _function("reference", problem, forward, _inputs(problem), output, [], "math")


def _inputs(problem: Problem) -> list[str]:
    return [*(operand.name for operand in problem.inputs), *problem.in_place.values()]


def _function(
    name: str, problem: Problem, forward: Forward, names: list[str], output: str, decorators: list[str], attention: str
) -> str:
    wanted, inner = problem.differentiated, [each for each in names if each != GRAD]
    with _Recorder(inner) as recorder:
        found = forward(recorder.inputs)
    result = recorder.spell(found["out"] if wanted else found.get(output, recorder.inputs.get(output)))
    lines = [*recorder.lines, f"return {result}"]
    if lines[-2].startswith(f"{result} = "):
        lines[-2:] = ["return" + lines[-2].removeprefix(f"{result} =")]
    if problem.op == "attention" and attention in ATTENTION:
        context = f"with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{ATTENTION[attention]}):"
        lines = [context, *(f"    {line}" for line in lines)]
    head = [
        *(f"@{each}" for each in decorators),
        f"def {name}{'_forward' * bool(wanted)}({', '.join([*inner, '**_'])}):",
    ]
    text = "\n".join([*head, *(f"    {line}" for line in lines)]) + "\n"
    if wanted:
        text += f"""

def {name}({", ".join([*names, "**_"])}):
    inputs = [each.requires_grad_() for each in [{", ".join(wanted)}]]
    return torch.autograd.grad({name}_forward({", ".join(inner)}), inputs, grad)[{wanted.index(output[1:])}]
"""
    return text


def _matmul(problem: Matmul) -> Forward:
    scalings = dict(zip("ab", problem.arithmetic.scalings, strict=True))
    if any(each.packed or each.swizzle != "none" for each in scalings.values()) or not problem.arithmetic.alpha:
        raise Unsupported
    if any(fmt.kind in ("f6", "f4") for fmt in problem.arithmetic.dtypes):  # torch has them as bytes.
        raise Unsupported
    blocked = {side: each for side, each in scalings.items() if each.block}
    finish = finisher(problem, steps_of(problem) - {f"scale_{side}" for side in blocked}, torch.float64, rounds=False)

    def forward(t: Tensors) -> dict[str, Tensor]:
        factors = {side: t[side] for side in "ab"}
        for side, scaling in blocked.items():
            free, along = (-2, -1) if side == "a" else (-1, -2)
            scales = t[f"scale_{side}"].repeat_interleave(scaling.block, along).narrow(along, 0, problem.k)
            if scaling.mode == "128x128":
                scales = scales.repeat_interleave(TILE, free).narrow(free, 0, problem.m if side == "a" else problem.n)
            factors[side] = factors[side] * scales
        return finish(factors["a"] @ factors["b"], t)

    return forward


def _grouped(problem: GroupedMatmul) -> Forward:
    def forward(t: Tensors) -> dict[str, Tensor]:
        parts, start = [], 0
        for group, size in enumerate(problem.groups):
            if problem.group_axis == "m":
                parts.append(t["a"].narrow(0, start, size) @ t["b"][group])
            else:
                parts.append(t["a"].narrow(1, start, size) @ t["b"].narrow(0, start, size))
            start += size
        return {"out": torch.cat(parts) if problem.group_axis == "m" else torch.stack(parts)}

    return forward


class _Recorder(TorchFunctionMode):
    """It runs nothing, since the call may be one that crashes."""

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
