"""Stress a call on a GPU: a stream of our own that is held up, dirty memory, and a noise kernel beside it."""

import contextlib
import itertools
import struct
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kernelproof.devices import gpu_allocator as allocator
from kernelproof.devices.fused.runtime import THREADS, GpuRuntime, handwritten_source
from kernelproof.devices.stress import Stress, Stressor
from kernelproof.devices.torch_device import TorchDevice
from kernelproof.numerics.formats import Format

_HOLD, _WITNESS, _FILL_SHARED, _MAKE_NOISE = range(4)
_PHASE, _RAN_OUT, _WITNESSED = range(3)  # The words that the host and these kernels share.
_QUEUEING, _QUEUED, _FINISHED = range(3)
# A maximum drops NaN, so words of f32's Inf take turns with words that are NaN in every type.
_INF_AND_NAN = (-1 << 32) | 0x7F800000
_NS_PER_S = 1e9
_LEAST_DELAY_S = 0.1e-3
# A kernel that needs a whole multiprocessor cannot start beside the noise, and waits so long for it to end.
_NOISE_TAIL_S = 0.3e-3
_NOISE_BLOCKS = (4, 2, 1, 2)  # For each multiprocessor, from one call to the next.
_NOISE_WORDS, _NOISE_SHARED_BYTES = 1 << 20, 4096


class _Parameter(NamedTuple):
    """The `Parameter` of `stress.cu`."""

    job: int
    signals: int = 0
    patience_ns: int = 0
    tail_ns: int = 0
    memory: int = 0
    words: int = 0
    value: int = 0


_pack = struct.Struct(f"{len(_Parameter._fields)}q").pack


def kernel_source() -> str:
    constants = {"HOLD": _HOLD, "WITNESS": _WITNESS, "FILL_SHARED": _FILL_SHARED, "MAKE_NOISE": _MAKE_NOISE}
    constants |= {"PHASE": _PHASE, "RAN_OUT": _RAN_OUT, "WITNESSED": _WITNESSED}
    constants |= {"QUEUEING": _QUEUEING, "QUEUED": _QUEUED, "FINISHED": _FINISHED, "THREADS": THREADS}
    return handwritten_source(__package__, "stress.cu", constants, "Parameter", _Parameter._fields)


class StressKit(threading.local):
    """The streams, kernels and memory that all of one thread's checks on a GPU use."""

    def __init__(self, device: TorchDevice, runtime: GpuRuntime) -> None:
        chip = torch.cuda.get_device_properties(device.torch_device)
        self.device, self.multiprocessors = device, chip.multi_processor_count
        self.shared_bytes: int = getattr(chip, "shared_memory_per_block_optin", 0) or chip.shared_memory_per_block
        self.launch = runtime.load_with_shared_memory(kernel_source(), self.shared_bytes)
        # With priority, our search overtakes a kernel on a side stream that nothing waits for.
        self.own_stream, self.noise_stream = runtime.new_stream(priority=-1), runtime.new_stream(priority=0)
        self.witness_stream = runtime.new_stream(priority=0)
        self.default_stream = torch.cuda.default_stream(device.torch_device)
        self.order = runtime.new_ordering()
        self.pinned = runtime.shared_flags(3)
        self.signals = self.pinned.numpy()
        self.noise_memory = torch.zeros(_NOISE_WORDS + 1, dtype=torch.int32, device=device.torch_device)
        self.noise_numbers, self.hold_numbers = itertools.count(1), itertools.count(1)


class GpuStressor(Stressor):
    """Only calls run on our own stream. torch keeps free blocks by stream, so those of that one are the kernel's."""

    can_stress = True

    def __init__(self, kit: StressKit) -> None:
        super().__init__(kit.device)
        self._kit, self._place, self._index = kit, kit.device.torch_device, kit.device.torch_device.index
        self._outer = self._stream = torch.cuda.current_stream(self._index)
        self._stress, self._patience_ns, self._has_load = Stress.NONE, 0, False
        self._unwitnessed: int | None = None  # The number of a hold whose witness is still to be launched.
        self._counts = allocator.Counts()  # Before the latest call that counted.
        self._large_bytes = 0  # The most that one call has allocated in large blocks.

    def lacks(self) -> dict[str, str]:
        return {} if allocator.is_native() else {"dirty scratch memory": "it needs torch's native allocator"}

    @contextlib.contextmanager
    def call(self, stress: Stress, patience_s: float) -> Iterator[None]:
        kit = self._kit
        self._stress, self._patience_ns = stress, int(patience_s * _NS_PER_S)
        self._stream = kit.default_stream if Stress.DEFAULT_STREAM in stress else kit.own_stream
        kit.signals[:_WITNESSED] = _QUEUEING, 0
        kit.order(self._outer, self._stream)
        torch.cuda.set_stream(self._stream)
        try:
            if Stress.DELAY in stress:
                self._start_hold()
            yield
            self._end_queueing()
        except BaseException:
            self.fault()  # It waits, so that nothing of this call is left to run.
            raise
        finally:
            kit.signals[_PHASE] = _QUEUED
            self._stress, self._has_load = Stress.NONE, Stress.LOAD in stress
            torch.cuda.set_stream(self._outer)
        # The call reads tables that the other stream has allocated, and may soon allocate again.
        kit.order(self._stream, self._outer)

    def delay_ran_out(self) -> bool:
        return bool(self._kit.signals[_RAN_OUT])

    def dirty_scratch(self) -> None:
        """Take the free blocks that the kernel could get from the allocator, fill them and give them back."""
        if self._stress & (Stress.DIRTY_SCRATCH | Stress.ZERO_SCRATCH):
            value = _INF_AND_NAN if Stress.DIRTY_SCRATCH in self._stress else 0
            for sizes in allocator.requests_for_free_blocks(self._index, self._stream, self._large_bytes):
                held = [torch.full((size // 8,), value, dtype=torch.int64, device=self._place) for size in sizes]
                held.clear()

    def dirty_output(self, count: int, fmt: Format, bits: int) -> None:
        if Stress.ZERO_SCRATCH not in self._stress:  # Scratch memory may be cut from the same block.
            super().dirty_output(count, fmt, bits)

    def before_launch(self) -> None:
        kit, stress = self._kit, self._stress
        if Stress.WAIT_BEFORE in stress:
            self.device.synchronize()
        if Stress.COUNT_ALLOCATIONS in stress:
            self._counts = allocator.counts(self._index)
        if stress & (Stress.DIRTY_SHARED | Stress.ZERO_SHARED):  # This comes last, since other kernels use that memory.
            value = _INF_AND_NAN if Stress.DIRTY_SHARED in stress else 0
            parameter = _Parameter(_FILL_SHARED, words=kit.shared_bytes // 4, value=value)
            kit.launch(2 * kit.multiprocessors, _pack(*parameter), kit.shared_bytes)
        if Stress.LOAD in stress:
            self._start_noise()

    def after_launch(self) -> None:
        if Stress.COUNT_ALLOCATIONS in self._stress:
            before, after = self._counts, allocator.counts(self._index)
            self.allocations, self.got_fresh_memory = after.blocks - before.blocks, after.segments > before.segments
            self._large_bytes = max(self._large_bytes, after.large_bytes - before.large_bytes)
        if Stress.WAIT_AFTER in self._stress:
            self._end_queueing()
            self.device.synchronize()

    def drain(self) -> None:
        self._end_queueing()
        self._stream.synchronize()

    def fault(self) -> RuntimeError | None:
        self._kit.signals[_PHASE], self._unwitnessed = _FINISHED, None
        # Waiting is an error of its own while a graph is captured, and nothing has run then.
        return None if self._is_capturing() else super().fault()

    def finish(self) -> None:
        if self._has_load:
            self._stream.synchronize()
            self._kit.signals[_PHASE] = _FINISHED

    def _is_capturing(self) -> bool:
        with contextlib.suppress(RuntimeError):
            return torch.cuda.is_current_stream_capturing()
        return False

    def _start_hold(self) -> None:
        kit, least_ns = self._kit, int(_LEAST_DELAY_S * _NS_PER_S)
        self._unwitnessed = number = next(kit.hold_numbers) % 2**31
        kit.launch(1, _pack(*_Parameter(_HOLD, kit.pinned.data_ptr(), self._patience_ns, least_ns, value=number)))

    def _end_queueing(self) -> None:
        kit, number, self._unwitnessed = self._kit, self._unwitnessed, None
        if number is not None:
            parameter = _Parameter(_WITNESS, kit.pinned.data_ptr(), value=number)
            kit.launch(1, _pack(*parameter), stream=kit.witness_stream.cuda_stream)
        kit.signals[_PHASE] = _QUEUED

    def _start_noise(self) -> None:
        kit = self._kit
        parameter = _Parameter(
            _MAKE_NOISE,
            signals=kit.pinned.data_ptr(),
            patience_ns=self._patience_ns,
            tail_ns=int(max(_NOISE_TAIL_S, self.load_s) * _NS_PER_S),
            memory=kit.noise_memory.data_ptr(),
            words=_NOISE_WORDS,
            value=next(kit.noise_numbers) % 2**31,
        )
        kit.order(self._stream, kit.noise_stream)
        blocks = _NOISE_BLOCKS[parameter.value % len(_NOISE_BLOCKS)] * kit.multiprocessors
        kit.launch(blocks, _pack(*parameter), _NOISE_SHARED_BYTES, kit.noise_stream.cuda_stream)
