"""Make a failing call again under other conditions, to learn what the failure depends on."""

import time
from dataclasses import replace

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.stress import CALM, WAITS, Stress
from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Cause
from kernelproof.ops.sample import Sample
from kernelproof.ops.variant import Variant
from kernelproof.verify.causes import STALE
from kernelproof.verify.failure import INTERMITTENT, Failure, FailureKind
from kernelproof.verify.guards import Poison
from kernelproof.verify.mismatches import Mismatches, count_mismatches
from kernelproof.verify.operands import Operands

_REPLAYS = 2  # Of a failing call, to learn whether it fails the same way each time.
_TRIALS = 4  # A condition is the cause if so many calls fail with it, and pass without it in between.
_LOAD_TRIALS, _LOAD_TRIALS_S = 100, 2.0
_DELAYED = CALM & ~WAITS | Stress.DELAY

_READS_AROUND = Cause.named(
    "memory around an input is read", ": the output is right once the padding and the guard bands hold zeros"
)
_CACHES_BY_IDENTITY = Cause.named(
    "stale", ": the kernel caches something for each tensor object, and misses that the tensor's values have changed"
)
_ON_DEFAULT_STREAM = Cause.named(
    "it does not wait for the current stream",
    ": it launches on the default one; launch on torch.cuda.current_stream(), or declare stream=default",
    "stream",
)
_NO_WAIT_BEFORE = Cause.named(
    "it does not wait for the current stream",
    ": it starts on another stream before its inputs are written; let that stream wait for the current one",
)
_NO_WAIT_AFTER = Cause.named(
    "the current stream does not wait for it",
    ": it is still at work on another stream when it returns; let the current stream wait for that one",
)
_READS_SHARED = Cause.named(
    "it reads shared memory that it has not written",
    ": it is right if that memory holds zeros, and wrong if it holds NaN and Inf",
)
_READS_SCRATCH = Cause.named(
    "it reads scratch memory that it has not written",
    ": it is right only if the allocator hands out zeros, which torch.empty does not promise",
)


class Replays:
    """Further calls of one variant on the data of the call in which it failed."""

    def __init__(self, operands: Operands, variant: Variant, sample: Sample, previous: Sample | None) -> None:
        self._operands, self._variant, self._sample, self._previous = operands, variant, sample, previous

    def explain(self, failure: Failure, stress: Stress) -> Failure:
        """Add what replays show to a failure that has occurred under `stress`."""
        if self._operands.stressor.can_stress and (found := self._needed_stress(failure, stress)):
            return found
        if failure.mismatches is None:
            return failure
        causes, counts = failure.causes, [failure.mismatches.count]
        if causes != (STALE,):
            counts += [self._wrong_values(failure.mismatches) for _ in range(_REPLAYS)]
        # Sums in a varying order move a few values across their bounds, which is no race.
        if min(counts) < max(counts) * (1 if self._sample.call.kind is Pass.EXACT else 0.5):
            seen = ", ".join(f"{count:,}" for count in counts)
            causes = (
                Cause.named(INTERMITTENT, f", as a race is: calls on the same data gave {seen} wrong values"),
                *causes,
            )
        elif causes != (STALE,) and self._reads_around(failure.mismatches):
            causes = (_READS_AROUND,)
        elif self._previous is not None and self._caches_by_identity():
            causes = (_CACHES_BY_IDENTITY,)
        return replace(failure, causes=causes)

    def _needed_stress(self, failure: Failure, stress: Stress) -> Failure | None:
        """The failure with the stress that it depends on, if the kernel is right when it has every favour."""
        if not self._fails(CALM):
            if self._depends_on(_DELAYED | Stress.WAIT_AFTER, CALM):
                if self._fails(_DELAYED | Stress.DEFAULT_STREAM):
                    return replace(failure, causes=(_NO_WAIT_BEFORE,), needs=Stress.DELAY)
                return replace(failure, causes=(_ON_DEFAULT_STREAM,), needs=Stress.DELAY)
            if failure.kind is FailureKind.LATE_WRITE or self._depends_on(_DELAYED, CALM):
                return replace(failure, causes=(_NO_WAIT_AFTER,), needs=Stress.DELAY)
        # Behind a delay, no other process gets a turn on the GPU between our filling of shared memory and the kernel.
        if self._fails(_DELAYED):
            return None
        for dirty, clean, cause in (
            (Stress.DIRTY_SHARED, Stress.ZERO_SHARED, _READS_SHARED),
            (Stress.DIRTY_SCRATCH, Stress.ZERO_SCRATCH, _READS_SCRATCH),
        ):
            if self._depends_on(_DELAYED & ~clean | dirty, _DELAYED):
                return replace(failure, causes=(cause,), needs=dirty)
        return self._only_under_load(failure) if Stress.LOAD in stress and failure.causes != (STALE,) else None

    def _depends_on(self, stress: Stress, control: Stress) -> bool:
        return all(self._fails(stress) and not self._fails(control) for _ in range(_TRIALS))

    def _only_under_load(self, failure: Failure) -> Failure | None:
        """The failing call counts as the first under load.

        The calls on an idle GPU have other data, or what a race reads too early would be right from the call before.
        """
        failed, calls, end = 1, 1, time.monotonic() + _LOAD_TRIALS_S
        while calls < _LOAD_TRIALS and (calls < _TRIALS or time.monotonic() < end):
            if self._fails(WAITS, self._previous):
                return None
            failed, calls = failed + self._fails(WAITS | Stress.LOAD), calls + 1
        if failed == 1:
            return None
        text = f", in {failed} of {calls} calls, and in none on an idle GPU: look for a missing barrier or fence"
        return replace(failure, causes=(Cause.named("only under load", text),), needs=Stress.LOAD)

    def _reads_around(self, found: Mismatches) -> bool:
        return not self._wrong_values(found, Poison.ZERO) and bool(self._wrong_values(found))

    def _caches_by_identity(self) -> bool:
        if not self._fails(WAITS):
            return False
        self._operands.renew_arguments()
        return not self._fails(WAITS)

    def _fails(self, stress: Stress, other: Sample | None = None) -> bool:
        operands, sample = self._operands, other or self._sample
        if Stress.DELAY in stress:  # A kernel that starts early must not find the same data still there.
            operands.spoil_inputs()
        with operands.call(stress):
            operands.fill(sample)
            wait = operands.search(sample, operands.launch(self._variant))
        return bool(wait())

    def _wrong_values(self, found: Mismatches, poison: Poison | None = None) -> int:
        operands, spec = self._operands, found.output
        with operands.call(WAITS):
            operands.fill(self._sample, poison)
            bits = operands.launch(self._variant)[spec.name]
        return count_mismatches(operands.engine.eager, bits, spec, self._sample.on(HOST).answers[spec.name])
