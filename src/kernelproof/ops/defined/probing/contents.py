"""Watch whether a reference uses what a tensor holds before the call, or only writes over it."""

import contextlib
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kernelproof.ops.defined.tape.operators import FACTORIES
from kernelproof.ops.defined.tape.steps import name_of

_WRITE_ALL = ("copy", "fill", "zero")
# These write to the elements that an index or a mask picks. They read those too, if told to accumulate or to reduce.
_WRITE_SOME = ("index_copy", "index_fill", "index_put", "masked_fill", "masked_scatter", "put", "scatter")
_STORED = ("source", "src", "value", "values")  # What they call the values that they write.


class Contents:
    """What has become of the values that one tensor had before a call."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.is_read = False
        self._is_replaced: Tensor | None = None  # For each byte of the storage, from the first write on.

    @property
    def is_written(self) -> bool:
        return self._is_replaced is not None

    def lie_in(self, view: Tensor) -> bool:
        """Whether some of those values may still be in another tensor."""
        if not (self.has_storage_of(view) and share_memory(view, self.tensor)):
            return False
        return self._is_replaced is None or not bool(_bytes_of(view, self._is_replaced).all())

    def read(self, view: Tensor) -> None:
        self.is_read = self.is_read or self.lie_in(view)

    def write(self, view: Tensor, where: Tensor | None) -> None:
        """Note a write to all of a view of the same storage, or to the elements of a mask."""
        if self._is_replaced is None:
            self._is_replaced = torch.zeros(view.untyped_storage().nbytes(), dtype=torch.bool, device=view.device)
        if where is None:
            _bytes_of(view, self._is_replaced).fill_(True)
        else:
            _bytes_of(view, self._is_replaced).masked_fill_(where[..., None], True)

    def has_storage_of(self, view: Tensor) -> bool:
        return view.layout == torch.strided and view.untyped_storage()._cdata == self.tensor.untyped_storage()._cdata


@contextlib.contextmanager
def watching(watched: Iterable[Contents]) -> Iterator[None]:
    watched = list(watched)
    with _Listing(watched), _Operators(watched):
        yield


def share_memory(one: Tensor | np.ndarray, other: Tensor | np.ndarray) -> bool:
    """Whether two arrays have a byte in common. Two halves of the columns of one matrix do not."""
    return str(one.device) == str(other.device) and np.shares_memory(_addresses(one), _addresses(other))


class _Operators(TorchDispatchMode):
    def __init__(self, watched: list[Contents]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._watched = watched

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name, parameters = name_of(operator), operator._schema.arguments
        if operator.is_view or torch.Tag.inplace_view in operator.tags or name in FACTORIES:
            return operator(*arguments, **(keywords or {}))
        given = dict(zip((each.name for each in parameters), arguments, strict=False)) | (keywords or {})
        only_stores = name in (*_WRITE_ALL, *_WRITE_SOME) and not (given.get("accumulate") or given.get("reduce"))
        writes = []
        for parameter in parameters:
            is_target = parameter.alias_info is not None and parameter.alias_info.is_write
            is_only_written = parameter.is_out or (is_target and only_stores)
            for contents, view in self._views_in(given.get(parameter.name)):
                if not is_only_written:
                    contents.read(view)
                if is_target:
                    writes.append((contents, view, is_only_written and not parameter.is_out and name in _WRITE_SOME))
        for contents, view, is_partial in writes:  # They come after all reads, as in `torch.add(x, 1, out=x)`.
            contents.write(view, _picked(operator, given) if is_partial else None)
        return operator(*arguments, **(keywords or {}))

    def _views_in(self, argument: object) -> list[tuple[Contents, Tensor]]:
        tensors = [each for each in tree_leaves(argument) if isinstance(each, Tensor)]
        return [(contents, each) for contents in self._watched for each in tensors if contents.has_storage_of(each)]


class _Listing(TorchFunctionMode):
    """`tolist` reads a tensor without calling an operator."""

    def __init__(self, watched: list[Contents]) -> None:
        self._watched = watched

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function is Tensor.tolist:
            for contents in self._watched:
                contents.read(arguments[0])
        return function(*arguments, **(keywords or {}))


def _picked(operator: Any, given: dict[str, Any]) -> Tensor:
    """The mask of the elements that an operator with an index or a mask writes to."""
    marks: dict[str, Any] = {"self": torch.zeros_like(given["self"], dtype=torch.bool)}
    for name in given.keys() & _STORED:
        marks[name] = torch.ones_like(given[name], dtype=torch.bool) if isinstance(given[name], Tensor) else True
    picked: Tensor = operator(**given | marks)
    return picked


def _bytes_of(view: Tensor, by_byte: Tensor) -> Tensor:
    """The entries for a view's bytes, in a table with one entry for each byte of its storage."""
    strides = [stride * view.itemsize for stride in view.stride()]
    return by_byte.as_strided([*view.shape, view.itemsize], [*strides, 1], view.storage_offset() * view.itemsize)


def _addresses(array: Tensor | np.ndarray) -> np.ndarray:
    """An array of NumPy's with the same addresses. It must not be read, since they may be a GPU's."""
    if isinstance(array, np.ndarray):
        return array
    if not array.numel() or not array.data_ptr():
        return np.empty(0)
    interface = {
        "version": 3,
        "data": (array.data_ptr(), True),
        "shape": tuple(array.shape),
        "strides": tuple(stride * array.itemsize for stride in array.stride()),
        "typestr": f"|V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
