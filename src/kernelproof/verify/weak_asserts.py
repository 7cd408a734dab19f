"""Find the comparisons of an existing test suite that a wrong result would pass.

Each one that passes is made again, by its own function and with its own tolerances, on results that are plainly wrong.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import sys
import sysconfig
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

_WATCHED = {  # By module. Triton's `assert_close` calls NumPy's.
    "torch": ("allclose", "Tensor.allclose"),
    "torch.testing": ("assert_close", "assert_allclose"),
    "numpy": ("allclose",),
    "numpy.testing": ("assert_allclose",),
}
_OPERANDS = (("actual", "a", "input"), ("expected", "desired", "b", "other"))  # Their names in those functions.
_TILE = 16  # On each of the last two axes. A vector's tile has the square of that.
_LEAST_TILE = 1e-3  # Of the largest value. Zeros are hardly wrong for a tile that is all below this.
_ITSELF = "anything (it compares a result with itself)"
_EMPTY = "any values (it compares empty arrays)"
_ALL_NAN = "a result that is all NaN (the expected values are all NaN too)"
_GIVEN_ZEROS = "zeros (the result was all zeros)"


@dataclass
class Site:
    """What one line's comparisons have shown."""

    calls: int = 0
    passed_by: Counter[str] = field(default_factory=Counter)  # For each wrong result, the calls that it would pass.
    first_test: str = ""  # In which one would.

    def add(self, calls: int, passed_by: Mapping[str, int], test: str) -> None:
        self.calls += calls
        self.passed_by.update(passed_by)
        self.first_test = self.first_test or (test if passed_by else "")

    def __str__(self) -> str:
        kinds = (
            what if self.calls == 1 else f"{what} ({count:,} of {self.calls:,} calls)"
            for what, count in sorted(self.passed_by.items(), reverse=True)
        )
        return f"it would pass {', '.join(kinds)}; first in {self.first_test}"


class Watcher:
    """Wraps the comparing functions between `start` and `stop`.

    Attributes:
        sites: By file and line.
        test: The id of the test that is running.
    """

    def __init__(self) -> None:
        self.sites: dict[tuple[str, int], Site] = {}
        self.test = ""
        self._replaced: list[tuple[Any, str, Any]] = []
        self._is_inside = False
        paths = sysconfig.get_paths()
        self._libraries = (*(paths[name] for name in ("stdlib", "purelib", "platlib")), str(Path(__file__).parent))

    def start(self) -> None:
        wrappers = {}
        for module_name, paths in _WATCHED.items():
            if importlib.util.find_spec(module_name.partition(".")[0]) is None:
                continue
            for path in paths:
                *parents, name = path.split(".")
                owner = functools.reduce(getattr, parents, importlib.import_module(module_name))
                if (function := getattr(owner, name, None)) is not None:
                    wrappers[id(function)] = self._watching(function)
                    self._replace(owner, name, wrappers[id(function)])
        if torch := sys.modules.get("torch"):  # TorchScript knows its operators by their identity.
            torch.jit._builtins._register_builtin(torch.allclose, "aten::allclose")
        # A conftest.py, or what it has imported, may already hold one under a name of its own.
        for module in list(sys.modules.values()):
            if inspect.ismodule(module) and self._is_users(vars(module).get("__file__") or ""):
                for name, value in list(vars(module).items()):
                    if id(value) in wrappers:
                        self._replace(module, name, wrappers[id(value)])

    def stop(self) -> None:
        while self._replaced:
            setattr(*self._replaced.pop())

    def exported(self) -> list[Any]:
        """The sites as plain values, for another process to take in."""
        return [(*place, site.calls, dict(site.passed_by), site.first_test) for place, site in self.sites.items()]

    def take_in(self, exported: Iterable[Any]) -> None:
        for file, line, calls, passed_by, test in exported:
            self.sites.setdefault((file, line), Site()).add(calls, passed_by, test)

    def summary(self, folder: Path) -> list[str]:
        if not self.sites:
            return ["no assert_close, allclose or assert_allclose has passed, so there was nothing to judge"]
        lines = [
            f"{os.path.relpath(file, folder)}:{line}: {site}"
            for (file, line), site in sorted(self.sites.items())
            if site.passed_by
        ]
        return [*lines, f"{len(lines):,} of {len(self.sites):,} assertions would pass a wrong result"]

    def _replace(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._replaced.append((owner, name, getattr(owner, name)))
        setattr(owner, name, wrapper)

    def _watching(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def watching(*arguments: Any, **keywords: Any) -> Any:
            __tracebackhide__ = True
            if self._is_inside:
                return function(*arguments, **keywords)
            self._is_inside = True
            try:
                result = function(*arguments, **keywords)
                if (result is None or result is True) and (place := self._place(sys._getframe(1))):
                    self._examine(place, function, list(arguments), keywords)
                return result
            finally:
                self._is_inside = False

        return watching

    def _place(self, frame: FrameType | None) -> tuple[str, int] | None:
        """The user's line. A library's own comparison has none, unless it is one of its helpers for tests."""
        while frame is not None and not self._is_users(frame.f_code.co_filename):
            if "test" not in frame.f_globals.get("__name__", ""):
                return None
            frame = frame.f_back
        return None if frame is None else (frame.f_code.co_filename, frame.f_lineno)

    def _is_users(self, file: str) -> bool:
        is_installed = file.startswith(self._libraries) or "site-packages" in file
        return bool(file) and (not is_installed or Path(file).name.startswith("test_"))

    def _examine(
        self, place: tuple[str, int], function: Callable[..., Any], arguments: list[Any], keywords: dict[str, Any]
    ) -> None:
        options = dict(keywords)
        for names in _OPERANDS[len(arguments) :]:
            arguments.append(options.pop(next(name for name in names if name in options)))

        def passes(wrong: Any, expected: Any) -> bool:
            try:
                return function(wrong, expected, *arguments[2:], **options) is not False
            except Exception:  # Besides failing, a comparison may refuse one part of what it took as a whole.
                return False

        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            by_pair = [set(_weaknesses(*pair, passes)) for pair in _pairs(*arguments[:2])]
        found = set().union(*by_pair)
        if not all(_EMPTY in each for each in by_pair):  # One empty array among others is no weakness.
            found.discard(_EMPTY)
        self.sites.setdefault(place, Site()).add(1, dict.fromkeys(found, 1), self.test or "the collection")


def _pairs(actual: Any, expected: Any) -> Iterator[tuple[Any, Any]]:
    """The arrays and numbers that are compared. A list of numbers is one array."""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for key in actual:
            yield from _pairs(actual[key], expected[key])
    elif isinstance(actual, list | tuple) and any(not isinstance(each, int | float) for each in actual):
        for pair in zip(actual, expected, strict=False) if isinstance(expected, list | tuple) else ():
            yield from _pairs(*pair)
    elif isinstance(actual, list | tuple):
        yield np.asarray(actual), expected
    elif hasattr(actual, "shape") or isinstance(actual, int | float):
        yield actual, expected


def _weaknesses(actual: Any, expected: Any, passes: Callable[[Any, Any], bool]) -> Iterator[str]:
    sizes, due = _magnitudes(actual), _magnitudes(expected)
    if any(each is not None and not each.size for each in (sizes, due)):
        yield _EMPTY
    elif _is_same_array(actual, expected):
        yield _ITSELF
    elif sizes is None or due is None:
        return
    elif np.isnan(due).all():
        if not isinstance(expected, float):  # A test that compares with the number NaN means to.
            yield _ALL_NAN
    # Where zeros are due, as in padding or for a difference, they are no wrong result.
    elif _finite_or_zero(due).any():
        if sizes.any():
            yield from _wrong_results_that_pass(actual, expected, _finite_or_zero(sizes), passes)
        elif hasattr(actual, "shape"):  # A plain 0 is the expected value of a test that has them the other way round.
            yield _GIVEN_ZEROS


def _wrong_results_that_pass(
    actual: Any, expected: Any, sizes: np.ndarray[Any, Any], passes: Callable[[Any, Any], bool]
) -> Iterator[str]:
    zeros = _copy(actual)
    if hasattr(zeros, "__setitem__"):
        zeros[...] = 0
    if passes(zeros if hasattr(zeros, "__setitem__") else actual * 0, expected):
        yield "zeros"
    elif (tile := _faintest_tile(sizes)) is not None:
        wrong = _copy(actual)
        wrong[tile] = 0
        if passes(wrong, expected):
            yield "one tile of zeros"
    if "float" in str(getattr(actual, "dtype", type(actual))) and passes(_negated(actual), expected):
        yield "a negated result"


def _is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _is_same_array(actual: Any, expected: Any) -> bool:
    if actual is expected:
        return hasattr(actual, "shape")
    view = _view_of_memory(actual)
    return view is not None and view == _view_of_memory(expected)


def _view_of_memory(value: Any) -> tuple[object, ...] | None:
    """What two arrays have in common if they read the same memory in the same way. None if it is no plain array."""
    if isinstance(value, np.ndarray):
        device, address, strides = "cpu", value.ctypes.data, value.strides
    elif _is_tensor(value) and not (value.is_conj() or value.is_neg()):
        try:
            device, address = str(value.device), value.data_ptr()
            strides = tuple(stride * value.element_size() for stride in value.stride())
        except RuntimeError:  # A sparse tensor has no single address.
            return None
    else:
        return None
    axes = [(length, stride) for length, stride in zip(value.shape, strides, strict=True) if length > 1]
    return (device, address, str(value.dtype).removeprefix("torch."), axes) if address else None


def _magnitudes(value: Any) -> np.ndarray[Any, Any] | None:
    """The size of each element, on the host. None if it is no plain array of numbers."""
    try:
        if _is_tensor(value):
            value = value.detach().cpu()
            value = (value.abs() if value.is_complex() else value.double()).numpy()
        return np.asarray(np.abs(np.asarray(value)), np.float64)
    except (TypeError, ValueError, RuntimeError):
        return None


def _finite_or_zero(sizes: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return np.where(np.isfinite(sizes), sizes, 0.0)


def _copy(value: Any) -> Any:
    if _is_tensor(value):
        return value.detach().clone()
    return value if isinstance(value, int | float) else np.array(value)


def _negated(value: Any) -> Any:
    is_fp8 = _is_tensor(value) and value.itemsize == 1  # torch has no arithmetic for it.
    return (-value.float()).to(value.dtype) if is_fp8 else -_copy(value)


def _faintest_tile(sizes: np.ndarray[Any, Any]) -> tuple[Any, ...] | None:
    """The whole tile whose largest value is the least, of those that are not negligible."""
    if not sizes.ndim:
        return None
    matrices = sizes.reshape(-1, *sizes.shape[-2:]) if sizes.ndim > 1 else sizes[None, None]
    _, rows, columns = matrices.shape
    height = min(rows, _TILE)
    width = min(columns, _TILE**2 // height)
    whole = matrices[:, : rows // height * height, : columns // width * width]
    largest = whole.reshape(len(whole), -1, height, columns // width, width).max(axis=(2, 4))
    largest[largest < _LEAST_TILE * sizes.max()] = np.inf
    if not np.isfinite(largest.min()):
        return None
    matrix, row, column = map(int, np.unravel_index(largest.argmin(), largest.shape))
    leading = map(int, np.unravel_index(matrix, sizes.shape[:-2])) if sizes.ndim > 2 else ()
    tile = (*leading, slice(row * height, (row + 1) * height), slice(column * width, (column + 1) * width))
    return tile[-sizes.ndim :]
