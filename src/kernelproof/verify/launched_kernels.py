"""Learn which of a library's kernels a check launches, so that a search can look for others."""

import contextlib
import zlib
from collections.abc import Iterator

from kernelproof.devices.base import Device
from kernelproof.ops.variant import Variant


class LaunchedKernels:
    """Collects the kernels of each variant's first call, where the device can name them cheaply."""

    def __init__(self, device: Device) -> None:
        self._listener = device.kernel_listener()
        self._names: set[bytes] = set()
        self._seen: set[int] = set()

    def watching(self, first: Variant) -> Variant:
        """The same variant, whose launches are listened to, as are those of the others that it discovers."""
        return first.within(self._listening)

    def take(self) -> list[str]:
        """A short digest for each kernel since the last time. A mangled name can have thousands of characters."""
        digests = sorted(f"{zlib.crc32(name):x}" for name in self._names)
        self._names, self._seen = set(), set()
        return digests

    @contextlib.contextmanager
    def _listening(self, variant: Variant) -> Iterator[None]:
        is_first_call = id(variant) not in self._seen
        self._seen.add(id(variant))
        if self._listener is None:  # A library's own name for the variant is the next best thing.
            self._names.update([variant.name.encode()] if variant.name else [])
        with self._listener(self._names) if self._listener and is_first_call else contextlib.nullcontext():
            yield
