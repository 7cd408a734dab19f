"""The turns that the workers for kernel cases take, for memory and for a GPU that is locked."""

import contextlib
import os
from collections.abc import Iterator

from kernelproof.devices.base import Device
from kernelproof.ops.base import Problem
from kernelproof.runner.sharing import WORKERS
from kernelproof.runner.workers.link import GPU_LOCK, Link
from kernelproof.verify.operands import bytes_needed

_SMALL_BYTES = 16 << 20  # A case that needs less takes no turns, which would cost as much as checking it.


class Turns:
    """The workers of one run find each other's locks in one folder."""

    def __init__(self, link: Link, device: Device, folder: str) -> None:
        self._link, self._device, self._folder = link, device, folder
        self._workers = int(os.environ.get(WORKERS, 1))
        self._free_bytes = device.free_bytes(2**63) if self._workers > 1 else None

    @contextlib.contextmanager
    def for_case(self, problem: Problem, *, has_room: bool = False) -> Iterator[None]:
        """Wait until the case may be checked. With `has_room`, whoever asked for it has seen to the memory."""
        gpu_lock = os.environ.get(GPU_LOCK) if self._device.is_gpu else None
        with self._room(bytes_needed(problem), has_room=has_room), self._link.turn(gpu_lock):
            yield

    @contextlib.contextmanager
    def _room(self, needed: int, *, has_room: bool) -> Iterator[None]:
        """Workers share half of the memory. Beside them one case may take a quarter; a larger one runs alone."""
        link, folder, free_bytes = self._link, self._folder, self._free_bytes
        if free_bytes is None or needed < min(_SMALL_BYTES, free_bytes // (256 * self._workers)):
            yield
            return
        share_bytes, is_alone = free_bytes // (2 * self._workers), needed > free_bytes // 4
        with contextlib.ExitStack() as held:
            if not has_room:
                held.enter_context(link.turn(f"{folder}/large.lock" if needed > share_bytes else None))
                # Cases queue for the memory, or a stream of small ones would keep a large one out for ever.
                with link.turn(f"{folder}/queue.lock"):
                    held.enter_context(link.turn(f"{folder}/memory.lock", shared=not is_alone))
            yield
            self._device.release_memory(keep_bytes=share_bytes // 4)
