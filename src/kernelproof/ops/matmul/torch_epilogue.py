"""What a matmul's library call leaves undone, as torch operations. A compiler may fuse them."""

import functools
from collections.abc import Callable, Collection

import torch
from torch import Tensor
from torch.nn import functional

from kernelproof.devices.torch_device import torch_dtype
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.torch_call import Tensors

_aten = torch.ops.aten
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor, Tensor], Tensor]]] = {
    "relu": (torch.relu, lambda grad, x: grad * (x > 0)),
    "gelu": (functional.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(functional.gelu, approximate="tanh"),
        functools.partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "swish": (functional.silu, _aten.silu_backward),
}


def steps_of(problem: Matmul) -> set[str]:
    """All that a problem does beyond A·B."""
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    steps = {operand.name for operand in (*problem.inputs, *problem.outputs)} - {"a", "b", "c", "out"}
    wanted = {"alpha": arithmetic.alpha != 1, "c": problem.c != "none", "act": epilogue.act != "none"}
    return steps | {name for name, used in {**wanted, "saturate": problem.saturate}.items() if used}


def finisher(
    problem: Matmul, steps: Collection[str], working: torch.dtype, *, rounds: bool = True
) -> Callable[[Tensor, Tensors], dict[str, Tensor]]:
    """A function that does these steps to a product. It holds plain values only, which a compiler can trace."""
    arithmetic, epilogue = problem.arithmetic, problem.epilogue
    alpha, beta, summed, backward = arithmetic.alpha, arithmetic.beta, epilogue.dbias, epilogue.backward
    along_m, limits, left = epilogue.bias_axis == "m", tuple(epilogue.clamp), tuple(steps)
    function, slope = _ACTIVATIONS.get(epilogue.act, (None, None))
    formats = {output.name: output.format for output in problem.outputs}
    types = {name: torch_dtype(fmt) if rounds else working for name, fmt in formats.items()}
    ceilings = {
        name: fmt.largest
        for name, fmt in formats.items()
        if (problem.saturate if fmt is arithmetic.out and name in ("out", "aux") else fmt.kind == "f8")
    }

    def finish(product: Tensor, t: Tensors) -> dict[str, Tensor]:
        x, found = product.to(working), {}
        for name in ("scale_a", "scale_b"):
            x = x * t[name] if name in left else x
        x = x * t["alpha_vector"][:, None] if "alpha_vector" in left else x
        x = x * alpha if "alpha" in left else x
        if "c" in left and beta:
            x = x + beta * (t["c"].to(working) * t["scale_c"] if "scale_c" in left else t["c"].to(working))
        if "bias" in left:
            x = x + (t["bias"][:, None] if along_m else t["bias"]).to(working)
        if backward and slope:
            x = slope(x, t["aux"].to(working))
        elif "act" in left or "aux" in left:
            found["aux"] = x
            x = x if "act" not in left else function(x) if function else x.clamp(*limits)
        if "amax" in left:
            found["amax"] = x.abs().amax() if x.numel() else x.new_zeros(())
        if "dbias" in left:
            found["dbias"] = x.sum(int(along_m)) if summed == "d" else t[summed].to(working).sum(int(summed == "a"))
        found["out"] = x * t["scale_d"] if "scale_d" in left else x
        for name, ceiling in ceilings.items():
            wide = found[name].double() if types[name] == torch.float64 else found[name]
            found[name] = wide.clamp(-ceiling, ceiling)
        return {name: found[name].to(dtype) for name, dtype in types.items()}

    return finish
