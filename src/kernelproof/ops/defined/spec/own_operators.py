"""Which of torch's functions a call uses, to tell a candidate that has no kernel of its own."""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from kernelproof.ops.defined.spec.calls import listed

_MOVING = frozenset(("clone", "contiguous", "to", "float"))


class CalledFunctions(TorchFunctionMode):
    """Collects the names of the functions that make new values or change some, and of any use of an address."""

    def __init__(self) -> None:
        self.names: set[str] = set()

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        result = function(*arguments, **(keywords or {}))
        name = getattr(function, "__name__", "").strip("_")
        makes_values = any(isinstance(each, Tensor) and not each._is_view() for each in listed(result))
        if (makes_values and name not in _MOVING) or name == "data_ptr":
            self.names.add(name)
        return result
