"""Stand in for the 16-bit operators that torch has only on a GPU, since a reference is tried on the CPU too."""

import contextlib
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

_HALVES = {"BFloat16": torch.bfloat16, "Half": torch.float16}
_MISSING = re.compile(r"not implemented for '(BFloat16|Half)'")


def with_missing_operators(inputs: Iterable[Tensor]) -> contextlib.AbstractContextManager[Any]:
    """A context for one call of a reference. It costs nothing unless some input is a 16-bit float on the CPU."""
    is_needed = any(each.is_cpu and each.dtype in _HALVES.values() for each in inputs)
    return _InF32() if is_needed else contextlib.nullcontext()


class _InF32(TorchFunctionMode):
    """Computes a missing operator in f32 and rounds its results, as a GPU's kernel does."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        try:
            return function(*arguments, **keywords)
        except RuntimeError as error:
            writes = getattr(function, "__name__", "").endswith("_") or keywords.get("out") is not None
            if writes or not (found := _MISSING.search(str(error))):
                raise
        half = _HALVES[found[1]]
        arguments, keywords = _cast((arguments, keywords), half, torch.float32)
        return _cast(function(*arguments, **keywords), torch.float32, half)


def _cast(values: Any, source: torch.dtype, target: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda each: each.to(target) if each.dtype is source else each, values)
