"""`graph`: a call can be captured in a CUDA or HIP graph, and its replays are right on new data."""

import functools
from dataclasses import replace

from kernelproof.devices.stress import Stress
from kernelproof.ops.evidence import Cause
from kernelproof.ops.sample import Sample
from kernelproof.ops.variant import Variant
from kernelproof.verify.diagnosis import examine
from kernelproof.verify.exceptions import failure_of_exception
from kernelproof.verify.failure import CallFailed, Failure
from kernelproof.verify.operands import Operands

_PLAIN_CALL = -1
# Which graph is replayed, and on which sample. The graphs run in the order of their capture, then twice in a row, out
# of order, and after a plain call.
_ORDER = ((0, 1), (1, 0), (1, 1), (0, 0), (_PLAIN_CALL, 1), (0, 1))
_CANNOT_BE_CAPTURED = Cause.named(
    "it cannot be captured in a graph",
    ": during capture it must not wait for the device, copy to the host or leave a stream unjoined",
)
_WRONG_IN_REPLAY = Cause.named(
    "it is wrong when replayed from a graph",
    ": something that the host computes, counts or resets for each call is fixed at the capture",
)


def failure_in_graphs(operands: Operands, variant: Variant, samples: tuple[Sample, Sample]) -> Failure | None:
    """Capture two graphs while the operands hold the first sample, and replay them on both."""
    device, launch = operands.engine.device, functools.partial(operands.launch, variant)
    try:
        with operands.call(Stress.NONE):
            operands.fill(samples[0])
            graphs = [device.capture(launch) for _ in range(2)]
    except CallFailed as error:
        return replace(error.failure, causes=(_CANNOT_BE_CAPTURED,))
    except device.memory_errors:
        raise
    except RuntimeError as error:
        return replace(failure_of_exception(error, device.fault()), causes=(_CANNOT_BE_CAPTURED,))
    for graph, number in _ORDER:
        with operands.call(Stress.NONE):
            operands.fill(samples[number])
            if graph == _PLAIN_CALL:
                outputs = launch()
            else:
                replay, outputs = graphs[graph]
                replay()
            wait = operands.search(samples[number], outputs)
        if wait() and (failure := examine(operands, samples[number], None, outputs)):
            return replace(failure, causes=(_WRONG_IN_REPLAY,), call=samples[number].call)
    return None
