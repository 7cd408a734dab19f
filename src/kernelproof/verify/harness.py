"""The loop of a check: take each variant of a kernel through the samples of one problem."""

import itertools
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace

from kernelproof.errors import InputError, Unsupported
from kernelproof.ops.base import Pass
from kernelproof.ops.sample import Call, LeftOut, Sample, Sampling
from kernelproof.ops.variant import Variant
from kernelproof.verify import wording
from kernelproof.verify.diagnosis import examine
from kernelproof.verify.exceptions import CALL_ERRORS, failure_of_call
from kernelproof.verify.failure import Failure, FailureKind
from kernelproof.verify.operands import Found, Operands, Outputs
from kernelproof.verify.options import BATCH_INVARIANT, Options
from kernelproof.verify.replays import Replays
from kernelproof.verify.requirements.checking import Requirements
from kernelproof.verify.sample_stream import SampleStream
from kernelproof.verify.variants import Variants, VariantState
from kernelproof.verify.verdict import Findings

_NO_DELAY = LeftOut("the delay that shows a wrong stream", "the call waits for the device, or loads a kernel")


class Harness:
    """Checks one kernel, with all its variants, on one problem."""

    def __init__(
        self, operands: Operands, first: Variant, sampling: Sampling, options: Options, requirements: Requirements
    ) -> None:
        self._problem, self._engine = operands.problem, operands.engine
        self._sampling, self._options = sampling, options
        self._operands, self._variants = operands, Variants(first, options)
        self._requirements, self._required = requirements, requirements.names
        self._kept: dict[tuple[str, ...], tuple[Sample, Sample]] = {}  # For the requirements, by what is declared.
        self._unproven: set[str] = set()  # The outputs for which zeros would have passed so far.
        self._inconclusive: set[str] = set()
        self._calls: list[Call] = []
        self._left_out: dict[str, LeftOut] = {}
        self._times: list[float] = []
        self._bound, self._slow_path = "", operands.engine.slow_path

    def run(self) -> Findings:
        """Raises Unsupported if no variant supports the problem."""
        operands = self._operands
        for samples, sample, state in self._calls_to_make():
            stress = state.stress.next(operands.stressor, in_repeated_pass=self._is_repeat(sample.call))
            try:
                with operands.call(stress, state.stress.patience_s):
                    operands.fill(sample)
                    outputs = operands.launch(state.variant)
                    found = operands.search(sample, outputs, unproven=self._to_be_proven_by(sample))
                state.stress.record(operands.stressor, len(operands.unguarded))
                samples.prepare_next()
                labels = found()  # The one wait of a call.
                state.stress.record_end(operands.stressor)
                if self._is_anything_wrong(labels):
                    self._record_suspicion(state, samples, sample, outputs)
                else:
                    self._record_pass(state, sample)
                del outputs  # The next call may need that memory.
            except Unsupported as error:
                state.refusal, state.can_be_called = str(error) or "the kernel does not support this problem", False
            except CALL_ERRORS as error:
                state.failure = replace(failure_of_call(error, self._engine.device), call_index=len(samples.calls) - 1)
                state.can_be_called = False
                if not self._engine.device.is_usable():
                    self._variants.discover(most=1)
                    return self._findings()
        self._check_requirements()
        return self._findings()

    def _calls_to_make(self) -> Iterator[tuple[SampleStream, Sample, VariantState]]:
        """Variants with the same arithmetic get the same samples."""
        try:
            yield from self._calls_declaring(())
            for declares in dict.fromkeys(state.variant.declares for state in self._variants.states):
                if declares:
                    yield from self._calls_declaring(declares)
        except InputError:
            if not self._variants.has_failed:  # Trouble with a later call's reference must not hide a fault.
                raise

    def _calls_declaring(self, declares: tuple[str, ...]) -> Iterator[tuple[SampleStream, Sample, VariantState]]:
        problem = self._problem.declaring(declares)
        samples = SampleStream(problem, self._engine.xp, self._sampling, keeps_two=bool(self._required))
        self._unproven = {spec.name for spec in problem.outputs if not problem.may_be_zero(spec.name)}
        for sample in samples:
            is_called = False
            for state in self._variants.due(declares, in_repeated_pass=self._is_repeat(sample.call)):
                is_called = True
                yield samples, sample, state
            if not is_called:
                return
            self._slow_path = self._slow_path or sample.slow_path
            if not self._bound and sample.describe_bound is not None:
                self._bound = sample.describe_bound()
            self._calls = max(self._calls, list(samples.calls), key=len)
        if samples.previous is not None:
            yield from self._calls_for_stress(samples, samples.previous, declares)
        if self._required and samples.ordinary is not None:
            self._kept[declares] = samples.ordinary, samples.other or samples.ordinary
        for state in self._variants.states:
            state.is_finished |= state.variant.declares == declares and not state.refusal
        if any(state.is_finished and state.variant.declares == declares for state in self._variants.states):
            self._inconclusive |= self._unproven
        for each in samples.left_out:
            self._left_out.setdefault(
                each.what, replace(each, reason=f"for some variants, {each.reason}") if declares else each
            )

    def _calls_for_stress(
        self, samples: SampleStream, last: Sample, declares: tuple[str, ...]
    ) -> Iterator[tuple[SampleStream, Sample, VariantState]]:
        """A problem with too few samples for every kind of stress has its last one again."""
        if self._operands.stressor.can_stress:
            for state in self._variants.due(declares, in_repeated_pass=False):
                while state.is_due(in_repeated_pass=False) and not state.stress.is_complete:
                    self._operands.spoil_inputs()
                    yield samples, last, state

    def _check_requirements(self) -> None:
        """A variant that has failed is left alone. `bounds` comes last, since it may end the GPU's context."""
        for name in self._required:
            states = [state for state in self._variants.counted if state.is_finished and not state.failure]
            for state in states[:1] if name == BATCH_INVARIANT else states:
                try:
                    samples = self._kept[state.variant.declares]
                    state.failure = self._requirements.failure(name, self._operands, state.variant, *samples)
                except Unsupported as error:
                    self._left_out[name] = LeftOut(name, f"the kernel refuses its calls: {error}")
                except CALL_ERRORS as error:
                    state.failure = replace(failure_of_call(error, self._engine.device), requirement=name)
                if state.failure and not self._engine.device.is_usable():
                    return

    def _is_repeat(self, call: Call) -> bool:
        """Whether `repeat` asked for a call. A fault that shows in only some of the others is not intermittent."""
        if self._problem.op.has_torch_reference:
            return call.kind is Pass.ACCURACY and call.number < self._sampling.repeat
        return call.kind is Pass.EXACT

    def _to_be_proven_by(self, sample: Sample) -> Collection[str]:
        if sample.call.kind is Pass.SPECIAL:
            return self._unproven.intersection(sample.ordinarily_zero)
        return self._unproven

    def _is_anything_wrong(self, found: set[Hashable]) -> bool:
        for name in list(self._unproven):
            if (Found.ZERO_EXCLUDED, name) in found:
                found.remove((Found.ZERO_EXCLUDED, name))
                self._unproven.remove(name)
        return bool(found)

    def _record_pass(self, state: VariantState, sample: Sample) -> None:
        if self._is_repeat(sample.call):
            state.repeats.append(False)
        if self._options.time and sample.call.kind is Pass.ACCURACY and state.failure is None:
            self._times.append(self._operands.median_seconds(sample, state.variant))

    def _record_suspicion(self, state: VariantState, samples: SampleStream, sample: Sample, outputs: Outputs) -> None:
        """The only slow path. The host has the last word on a variant's first failure."""
        if sample.thorough is not None:
            quick, sample, search = sample, sample.thorough(), self._operands.search
            # An output that is now right by the quick bounds too has changed after the call.
            if not search(sample, outputs)() and search(quick, outputs)():
                self._record_pass(state, sample)
                return
        if state.failure is None:
            failure = examine(self._operands, sample, samples.previous, outputs)
            if failure is None:
                self._slow_path = (
                    "the comparison on the GPU found wrong values, "
                    "but the reference on the CPU shows that they are right"
                )
                self._record_pass(state, sample)
                return
            outputs.clear()  # The replays may need that memory.
            replays = Replays(self._operands, state.variant, sample, samples.previous)
            failure = replays.explain(failure, state.stress.latest)
            state.failure = replace(failure, call=sample.call, call_index=len(samples.calls) - 1)
        if self._is_repeat(sample.call):
            state.repeats.append(True)

    def _findings(self) -> Findings:
        states = self._variants.counted
        failures = [state.final_failure() for state in states if state.failure]
        if not failures and all(state.refusal for state in states):
            raise Unsupported(states[0].refusal)
        unchecked = [each for each in self._left_out.values() if self._requirements.is_asked_for(each.what)]
        if unchecked and not failures:
            raise Unsupported(f"{unchecked[0].what} cannot be checked, since {unchecked[0].reason}")
        if not all(state.stress.was_delayed for state in states if state.is_finished):
            self._left_out[_NO_DELAY.what] = _NO_DELAY
        right = [state.variant.name for state in states if state.is_finished and not state.failure]
        if not failures and self._inconclusive:
            message = wording.inconclusive(self._problem, min(self._inconclusive))
            failures, right = [Failure(FailureKind.INCONCLUSIVE, message)], []
        lacking = itertools.starmap(LeftOut, self._operands.stressor.lacks().items())
        return Findings(
            calls=tuple(self._calls),
            left_out=(*self._left_out.values(), *lacking),
            failures=tuple(failures),
            right_variants=tuple(right),
            refused_variants=sum(bool(state.refusal) for state in states),
            unguarded=() if self._operands.caller.returns_gradients else tuple(self._operands.unguarded),
            requirements=tuple(name for name in self._required if name not in self._left_out),
            bound=self._bound,
            slow_path=self._slow_path,
            kernel_us=round(1e6 * min(self._times), 1) if self._times else None,
        )
