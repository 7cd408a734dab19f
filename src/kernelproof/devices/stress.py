"""The conditions around a call that bring out faults of streams, uninitialised memory and races."""

import contextlib
import enum
from collections.abc import Iterator

from kernelproof.devices.base import Device
from kernelproof.numerics.formats import Format


class Stress(enum.Flag):
    """What is done around one call of a kernel."""

    NONE = 0
    # The stream is held up, so that the inputs are not yet written when the kernel is launched.
    DELAY = enum.auto()
    # Shared memory, and the allocator's free blocks, hold NaN.
    DIRTY_SHARED = enum.auto()
    DIRTY_SCRATCH = enum.auto()
    # Another kernel competes for each multiprocessor and for the memory.
    LOAD = enum.auto()

    # The rest are favours, which show what a failure depends on.
    WAIT_BEFORE = enum.auto()  # For the whole device.
    WAIT_AFTER = enum.auto()
    ZERO_SHARED = enum.auto()
    ZERO_SCRATCH = enum.auto()
    DEFAULT_STREAM = enum.auto()  # In place of a stream of our own.

    COUNT_ALLOCATIONS = enum.auto()


WAITS = Stress.WAIT_BEFORE | Stress.WAIT_AFTER
CALM = WAITS | Stress.ZERO_SHARED | Stress.ZERO_SCRATCH


class Stressor:
    """Sets up the calls of one check. This one has no means of stress, and only waits for the device around each.

    Attributes:
        allocations: How often the kernel allocated in the latest call that counted it.
        got_fresh_memory: In that call, the allocator went to the driver, whose memory we have not dirtied.
        load_s: How long a load is to last after a call has been queued, if that is more than the least.
    """

    can_stress = False
    got_fresh_memory = False
    allocations = 0
    load_s = 0.0

    def __init__(self, device: Device) -> None:
        self.device = device

    def lacks(self) -> dict[str, str]:
        """The kinds of stress that this device should have and does not, each with the reason."""
        if not self.device.is_gpu:
            return {}
        return {"another stream, dirty memory and load": "they need NVRTC or hipRTC"}

    @contextlib.contextmanager
    def call(self, stress: Stress, patience_s: float) -> Iterator[None]:
        """A context in which one call is filled, launched and searched.

        A delay and a load end with it, or after `patience_s` if the kernel itself waits for the device.
        """
        yield

    def delay_ran_out(self) -> bool:
        """Whether the latest call's stream went on before another stream could overtake it. Ask once it has ended."""
        return False

    def dirty_scratch(self) -> None:
        """To be called once the operands are filled."""

    def dirty_output(self, count: int, fmt: Format, bits: int) -> None:
        """Leave `bits` where the kernel is likely to allocate an output."""
        self.device.dirty_allocator(count, fmt, bits)

    def before_launch(self) -> None:
        self.device.synchronize()

    def after_launch(self) -> None:
        self.device.synchronize()

    def drain(self) -> None:
        """End the delay and wait for the call's own stream, before the host reads what the kernel has written."""

    def fault(self) -> RuntimeError | None:
        """What has made the device unusable, if anything has."""
        return self.device.fault()

    def finish(self) -> None:
        """Wait for the latest call, if that lets its load end early."""
