"""`deterministic` and `batch-invariant`: the same data gives the same bits, in every call and in any batch."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from kernelproof.devices.stress import Stress
from kernelproof.errors import InputError, Unsupported
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.base import Problem
from kernelproof.ops.evidence import Cause
from kernelproof.ops.sample import Sample
from kernelproof.ops.variant import Variant
from kernelproof.verify.failure import CallFailed, Failure, FailureKind
from kernelproof.verify.operands import Operands, Outputs
from kernelproof.verify.requirements.sensitive_data import order_sensitive_samples

_FEWEST_CALLS = 4  # On the same data.
_NOT_DETERMINISTIC = Cause.named(
    "it is not deterministic", ": the order of its sums varies from call to call, as with atomic adds"
)
_NOT_BATCH_INVARIANT = Cause.named(
    "it is not batch-invariant", ": how it sums depends on the size of the batch or the place in it, as with split-K"
)


def failure_of_determinism(operands: Operands, variant: Variant, ordinary: Sample, repeat: int) -> Failure | None:
    """Every second call runs under load, which changes the order in which blocks finish."""
    for sample in order_sensitive_samples(ordinary):
        first = _copied_outputs(operands, variant, sample, Stress.NONE)
        for number in range(1, max(_FEWEST_CALLS, repeat)):
            again = _copied_outputs(operands, variant, sample, Stress.LOAD if number % 2 else Stress.NONE)
            for name, bits in first.items():
                if how_many := _difference(name, bits, again[name]):
                    message = f"{how_many} between two calls on the same data"
                    return Failure(FailureKind.OTHER_BITS, message, (_NOT_DETERMINISTIC,))
    return None


def failure_of_batch_invariance(
    operands: Operands, variant_for: Callable[[Problem], Variant], ordinary: Sample
) -> Failure | None:
    """Call on parts of the batch, and compare with the same parts of the whole batch's result."""
    problem, whole_variant, is_compared = operands.problem, variant_for(operands.problem), False
    parts = [part for key, length in _shorter_batches(problem) if (part := _Part(operands, key, length)).holds_its_data]
    for sample in order_sensitive_samples(ordinary):
        whole = _copied_outputs(operands, whole_variant, sample, Stress.NONE)
        operands.fill(sample)  # The call may have changed its inputs.
        for part in parts:
            try:
                how_many = part.difference(variant_for(part.problem), sample, whole)
            except Unsupported:
                continue
            except CallFailed as error:
                return replace(error.failure, message=f"with {part.key}={part.length}, {error.failure.message}")
            if how_many:
                message = f"{how_many} between {part.key}={problem.values[part.key]} and {part.key}={part.length}"
                return Failure(FailureKind.OTHER_BITS, message, (_NOT_BATCH_INVARIANT,))
            is_compared = True
    if not is_compared:
        raise Unsupported("the kernel refuses every shorter batch")
    return None


def require_batch(problem: Problem) -> None:
    if not problem.batch_keys:
        raise InputError(f"{problem.name} has no batch whose entries are independent; leave batch-invariant out")
    if not any(_shorter_batches(problem)):
        raise InputError(f"batch-invariant compares with shorter batches; make {problem.batch_keys[0]} 2 or more")


def _shorter_batches(problem: Problem) -> Iterator[tuple[str, int]]:
    """Libraries change their method at powers of two. With one entry less, every entry changes its place."""
    for key in problem.batch_keys:
        whole = problem.values[key]
        lengths = {whole - 1, *(2**power for power in range(whole.bit_length()))}
        yield from ((key, length) for length in sorted(lengths) if 0 < length < whole)


class _Part:
    """A shorter problem, whose inputs are the last entries of the whole one's if they may shift, and else the first."""

    def __init__(self, whole: Operands, key: str, length: int) -> None:
        self._whole, self.key, self.length = whole, key, length
        self.problem = whole.problem.from_fields(whole.problem.fields() | {key: str(length)})
        self._lengths = (whole.problem.values[key], length)
        self._start = self._lengths[0] - length if whole.problem.may_shift(key) else 0

    @property
    def holds_its_data(self) -> bool:
        """Whether no operand is broadcast here along an axis along which it varies in the whole problem."""
        for name, spec in self.problem.operands.items():
            pairs = zip(
                spec.shape[::-1], spec.strides[::-1], self._whole.problem.operands[name].strides[::-1], strict=False
            )
            if any(length > 1 and not stride and whole_stride for length, stride, whole_stride in pairs):
                return False
        return True

    def difference(self, variant: Variant, sample: Sample, whole_outputs: Outputs) -> str:
        whole, problem = self._whole, self.problem
        operands = Operands(problem, problem.op.caller(variant.kernel, problem), whole.engine)
        with operands.call(Stress.NONE):
            operands.fill(Sample(problem, sample.xp, sample.sampling, sample.call, lambda empty: None))
            for name, buffer in (operands.inputs | operands.given).items():
                if name in operands.inputs or name in problem.in_place:
                    source = (whole.inputs | whole.given)[name].stored_elements()
                    buffer.stored_elements()[...] = self._cut(source, buffer.spec)
            outputs = operands.launch(variant)
        whole.engine.device.synchronize()
        for spec in problem.outputs:
            if self._lengths in self._axes(spec):  # The others sum over the batch.
                due = self._unfolded(whole_outputs[spec.name], whole.problem.operands[spec.name])
                found = self._unfolded(outputs[spec.name], spec)
                if how_many := _difference(spec.name, self._cut(due, spec), found):
                    return how_many
        return ""

    def _axes(self, spec: TensorSpec) -> list[tuple[int, int]]:
        """Each axis's length in the whole problem and in this one. A batch of one matrix has lost its first axis."""
        whole = self._whole.problem.operands[spec.name].shape
        return list(zip(whole, (1,) * (len(whole) - len(spec.shape)) + spec.shape, strict=True))

    def _cut(self, whole: Array, spec: TensorSpec) -> Array:
        index = []
        for stored, (long, short) in zip(whole.shape, self._axes(spec), strict=True):
            start = self._start if (stored, short) == self._lengths and long != short else 0
            index.append(slice(start, start + short))
        part = whole[tuple(index)]
        return part[0] if part.ndim > len(spec.shape) else part

    def _unfolded(self, bits: Array, spec: TensorSpec) -> Array:
        order = spec.fold_order
        in_fold_order = bits.reshape([spec.shape[axis] for axis in order])
        return self._whole.engine.device.xp.permute(in_fold_order, [order.index(axis) for axis in range(len(order))])


def _copied_outputs(operands: Operands, variant: Variant, sample: Sample, stress: Stress) -> Outputs:
    with operands.call(stress):
        operands.fill(sample)
        copies = {name: bits + 0 for name, bits in operands.launch(variant).items()}
    operands.engine.device.synchronize()
    return copies


def _difference(name: str, first: Array, second: Array) -> str:
    """How many values differ, in words; nothing if none do."""
    differs = (first != second).reshape(-1)
    if not differs.any():
        return ""
    of = "" if name == "out" else f" of {name}"
    return f"{int(differs.sum()):,} of {len(differs):,} values{of} differ in their bits"
