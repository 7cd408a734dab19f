"""Call a reference or a kernel, sort what it returns, and take its gradients. Both go the same way."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


class _Writable(torch.autograd.Function):
    """The same memory, but no leaf: autograd lets nobody write to one."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(context: Any, grad: Tensor) -> Tensor:
        return grad


class OnInputs:
    """Marks a kernel of our own, which takes a problem's inputs by position even if an example has other arguments."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *inputs: Tensor, **keywords: Any) -> Any:
        return self._function(*inputs, **keywords)


class TorchRun:
    """One call of a function on tensors, with autograd if some are differentiated."""

    def __init__(
        self,
        function: Callable[..., Any],
        inputs: Mapping[str, Tensor],
        *,
        differentiated: Sequence[str],
        writable: Collection[str],
        arrange: Callable[[Any], Any] = lambda result: result,
    ) -> None:
        self._leaves = [inputs[name].requires_grad_() for name in differentiated]
        with torch.set_grad_enabled(bool(differentiated)):
            self.arguments: dict[str, Tensor] = {
                name: _Writable.apply(tensor) if name in writable and name in differentiated else tensor  # type: ignore[no-untyped-call]
                for name, tensor in inputs.items()
            }
            result = arrange(function(*self.arguments.values()))
        self._returned = listed(result)
        self.keys = tuple(key for key in result if result[key] is not None) if isinstance(result, Mapping) else ()

    def results(self, mutated: Sequence[str]) -> tuple[dict[str, Tensor], list[Any]]:
        """The inputs that it wrote to, and all else that it returned.

        One that it returns is taken as returned, since only that tensor may lead autograd back.
        """
        written, others = {name: self.arguments[name] for name in mutated}, []
        for value in self._returned:
            if name := next((name for name in mutated if _is_same(value, self.arguments[name])), None):
                written[name] = value
            else:
                others.append(value)
        return written, others

    def gradients(self, outputs: Sequence[Tensor], grads: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
        return torch.autograd.grad(outputs, self._leaves, grads, allow_unused=True)


def listed(result: Any) -> list[Any]:
    """The values of a result, which may be a tuple or a dict, with others inside. None stands for no value."""
    if not isinstance(result, Mapping | tuple | list):
        return [] if result is None else [result]
    return [each for part in (result.values() if isinstance(result, Mapping) else result) for each in listed(part)]


def as_codes(value: Any) -> Any:
    """Scales in E8M0 are compared as their bytes, which sort as the values do."""
    return value.view(torch.uint8) if getattr(value, "dtype", None) is torch.float8_e8m0fnu else value


def _is_same(value: object, tensor: Tensor) -> bool:
    return isinstance(value, Tensor) and (value.data_ptr(), value.shape) == (tensor.data_ptr(), tensor.shape)
