"""The thread count of the BLAS that computes references."""

import contextlib
import ctypes
import ctypes.util
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy  # noqa: F401  Loads the BLAS, which threadpoolctl can find only afterwards.
import threadpoolctl

from kernelproof.targets.host import usable_cpus


@contextlib.contextmanager
def reference_threads(most: int | None = None) -> Iterator[None]:
    """Give the BLAS every CPU that this process may use, then restore the caller's setting."""
    cpus = 1 if most == 1 else usable_cpus()
    with contextlib.ExitStack() as restore:
        for library, built_for in _libraries():
            restore.callback(library.set_num_threads, library.num_threads)
            library.set_num_threads(min(cpus, built_for or cpus, most or cpus))
        yield


def thread_limits() -> dict[str, int]:
    """By file, for NumPy's OpenBLAS and for the system's, which test programs load."""
    if system := ctypes.util.find_library("openblas"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(system)
    return {library.filepath: built_for for library, built_for in _libraries.__wrapped__() if built_for}


@functools.cache
def _libraries() -> list[tuple[Any, int | None]]:
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").lib_controllers
    return [(library, built_for_threads(library.dynlib)) for library in found]


def built_for_threads(library: ctypes.CDLL) -> int | None:
    """The size of OpenBLAS's per-thread tables, which it overruns if given more threads. None for other libraries."""
    for prefix, suffix in itertools.product(("", "scipy_"), ("", "64_", "_64")):
        if get_config := getattr(library, f"{prefix}openblas_get_config{suffix}", None):
            get_config.restype = ctypes.c_char_p
            match = re.search(rb"MAX_THREADS=(\d+)", get_config())
            return int(match[1]) if match else 1
    return None
