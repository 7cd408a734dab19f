"""The inputs and the right answers of one call of a kernel."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from kernelproof.numerics import index_maps, random
from kernelproof.numerics.arrays import Array, Arrays, Indexes, Math, elementwise
from kernelproof.numerics.dot_products import MatrixUnits
from kernelproof.numerics.formats import Format
from kernelproof.numerics.gather import (
    FoldedMaps,
    GatherView,
    IndexMap,
    Table,
    folded_table_shape,
    gather_views,
    in_fold_order,
)
from kernelproof.numerics.intervals import Cast, Estimate, Intervals, allow
from kernelproof.numerics.spread import JointAnswer, Spread
from kernelproof.numerics.tensor_spec import TensorSpec
from kernelproof.ops.base import Pass, Problem

T = TypeVar("T")
_FEWEST_OUTPUTS = 8  # Over the calls of the accuracy pass. Fewer can be right, or near zero, by chance.


@dataclass(frozen=True, slots=True)
class Sampling:
    """How the data for a check is drawn and judged."""

    seed: int = 0
    repeat: int = 1  # Calls in the first pass.
    full: bool = False  # Every index has a code of its own: no expansion.
    units: MatrixUnits = MatrixUnits()  # noqa: RUF009


@dataclass(frozen=True, slots=True)
class LeftOut:
    """A kind of data that other problems of the operation are checked on, and this one is not."""

    what: str
    reason: str


NO_SPECIAL_VALUES = "special values"  # The `what` of a problem whose special pass holds none at all.
SUBNORMAL = "subnormal values"  # The distribution of a call in which all of one input is subnormal.
NAN_IN_GRADIENTS = LeftOut("NaN", "correct backward kernels differ in which gradients a NaN reaches")


class Call(NamedTuple):
    """The kind of data that one call of a check has."""

    kind: Pass
    distribution: str = ""  # What is particular about it, where a pass has several calls.
    number: int = 0  # Calls that are otherwise alike differ in this, and so in their data.
    digit: int | None = None  # Its place among the calls whose maps together tell all indexes apart.
    is_extreme: bool = False  # `values=extreme` has added it.


class Coded(NamedTuple):
    """An index map, and the number of codes that it points to."""

    map: Array
    codes: int


@dataclass(frozen=True, slots=True)
class Regenerated(Generic[T]):
    """Views that are too many to keep, and so are made again for each walk over them."""

    xp: Arrays
    make: Callable[[], Iterator[T]]

    def __iter__(self) -> Iterator[T]:
        views = self.make()
        while True:
            with self.xp.solving():
                view = next(views, None)
            if view is None:
                return
            yield view


class Sample:
    """One call's inputs and allowed intervals, as small tables with index maps, in the arrays of `xp`.

    `build` fills it, mostly through `draw`, `index_map`, `input` and `expect`. The data depends on the seed, the
    problem and the call alone, so `on` can make the very same sample in another namespace.
    """

    def __init__(
        self, problem: Problem, xp: Arrays, sampling: Sampling, call: Call, build: Callable[["Sample"], None]
    ) -> None:
        self.problem, self.xp, self.sampling, self.call = problem, xp, sampling, call
        self.inputs: dict[str, Iterable[GatherView[Table]]] = {}
        self.answers: dict[str, Iterable[GatherView[Intervals]]] = {}
        self.joint_answers: dict[str, JointAnswer] = {}  # For the outputs whose errors are judged together too.
        # If a matmul's first codes are all ones, and so count the terms: how many codes A and B have.
        self.ones_code_count: tuple[int, int] | None = None
        self.describe_bound: Callable[[], str] | None = None  # For a bound that is an estimate.
        # Where one output's right values depend on another output, this sets `answers` anew after each call. Its
        # argument gives an output's bits as the kernel left them, with the kernel's axes and in the arrays of `xp`.
        self.follow_outputs: Callable[[Sample, Callable[[str], Array]], None] | None = None
        self.slow_path = ""  # Why it is solved on the host, though `xp` is a GPU's.
        self.thorough: Callable[[], Sample] | None = (
            None  # The same call with its final bounds, if these are quick ones.
        )
        # A special call is no proof that the check could have failed, except for these outputs.
        self.ordinarily_zero: Collection[str] = ()
        self._build, self._keys = build, 0
        self._identities: dict[int, Array] = {}  # The maps that change nothing, and that views do without.
        self._folded_maps: FoldedMaps = {}
        self._twin: Sample | None = None
        with xp.solving():
            build(self)

    def on(self, xp: Arrays) -> "Sample":
        """The same sample in another namespace, or this one itself."""
        if xp is self.xp:
            return self
        if self._twin is None or self._twin.xp is not xp:
            self._twin = self.again(xp)
        return self._twin

    def again(self, xp: Arrays | None = None) -> "Sample":
        return Sample(self.problem, xp or self.xp, self.sampling, self.call, self._build)

    def next_key(self) -> int:
        """A key for random numbers that no other part of this sample has."""
        self._keys += 1
        kind, distribution, number, *_ = self.call
        return random.random_key(self.sampling.seed, self.problem.data_id, kind.value, distribution, number, self._keys)

    def draw(self, shape: Sequence[int], fmt: Format, amplitude: int = 2) -> Array:
        """Whole numbers up to ±amplitude in the exact pass, and otherwise normal values that `fmt` holds."""
        return random.draw(self.xp, self.next_key(), shape, fmt, amplitude if self.call.kind is Pass.EXACT else None)

    def index_map(self, axis: str, length: int, most_codes: int, *, xp: Arrays | None = None) -> Coded:
        """A random map onto at most so many codes. An axis needs the same number in all calls that have a digit.

        An axis with a code for each index keeps its order, since its data is new. In the special pass it is shuffled
        all the same, for that is what moves a special code from place to place. `xp` asks for the map in another
        namespace than the sample's, as the host needs it to plan with.
        """
        xp = xp or self.xp
        codes = length if self.sampling.full else min(length, most_codes)
        if 0 < codes < length and self.call.digit is not None:
            key = random.random_key(self.sampling.seed, self.problem.data_id, "map", axis)
            digit = index_maps.Digit.of(self.call.digit, codes, self.next_key())
            return Coded(index_maps.draw_map(xp, key, length, codes, digit), codes)
        if codes < length or (length > 1 and self.call.kind is Pass.SPECIAL):
            return Coded(index_maps.draw_map(xp, self.next_key(), length, codes), codes)
        identity = index_maps.identity_map(xp, length)
        self._identities[id(identity)] = identity
        return Coded(identity, length)

    def signed(self, coded: Coded) -> index_maps.SignedMap:
        return index_maps.add_signs(self.xp, self.next_key(), coded.map, coded.codes)

    def input(self, name: str, values: Array, /, **maps: IndexMap | None) -> None:
        """Set an input to a table of values with the same axes. A map expands the axis that it is named for."""
        spec = self.problem.operands[name]
        if spec.size:
            bits = to_bits(self.xp, self._in_fold_order(spec, values, maps), fmt=spec.format)
            self._set_input(spec, bits, values.shape, maps)

    def input_bits(self, name: str, bits: Array, /, **maps: IndexMap | None) -> None:
        """Set an input as `input` does, to a table that is already in the operand's format."""
        spec = self.problem.operands[name]
        if spec.size:
            self._set_input(spec, self.xp.contiguous(self._in_fold_order(spec, bits, maps)), bits.shape, maps)

    def _set_input(
        self, spec: TensorSpec, ordered_bits: Array, shape: Sequence[int], maps: Mapping[str, IndexMap | None]
    ) -> None:
        table = Table(ordered_bits.reshape(folded_table_shape(spec, shape)))
        self.inputs[spec.name] = self._views(spec, maps, shape, table)

    def expect(
        self,
        name: str,
        estimate: Estimate,
        spread: Spread | None = None,
        any_non_finite: bool = False,
        /,
        **maps: IndexMap | None,
    ) -> None:
        """Set an output's right answers, as `input` sets an input. Each table of the estimate has all the axes.

        With a spread, the errors of the table's distinct values are judged together too, unless they are integers. That
        costs four launches, and four small ones for each folded axis with a map, so give it in one call of the accuracy
        pass. It works with any maps. Values that are undefined, subnormal, zero or not finite take no part.
        """
        spec, shape = self.problem.operands[name], estimate.reference.shape
        if spec.size:
            ordered = rearranged(estimate, lambda part: self._in_fold_order(spec, part, maps))
            folded = folded_table_shape(spec, shape)
            cast = Cast(spec.format, may_truncate=self.problem.rounding == "truncate", any_non_finite=any_non_finite)
            allowed = allow(self.xp, ordered, cast, folded)
            self.answers[name] = self._views(spec, maps, shape, allowed)
            if spread is not None and not spec.format.is_integer:
                self._expect_together(spec, estimate, spread, cast, maps)

    def _expect_together(
        self, spec: TensorSpec, estimate: Estimate, spread: Spread, cast: Cast, maps: Mapping[str, IndexMap | None]
    ) -> None:
        xp, shape = self.xp, estimate.reference.shape

        def folded(table: Array) -> Array:
            whole = table if table.shape == shape else xp.broadcast_to(table, shape)
            return self._in_fold_order(spec, whole, maps).reshape(folded_table_shape(spec, shape))

        first_view = next(iter(self.answers[spec.name]))
        self.joint_answers[spec.name] = JointAnswer.of(
            xp, cast, rearranged(estimate, folded), spread.rearranged(folded), first_view
        )

    def _in_fold_order(self, spec: TensorSpec, table: Array, maps: Mapping[str, IndexMap | None]) -> Array:
        """Reorder a table for folding. No view has an axis of length 1 that is in no fold, so apply its map here."""
        for axis in (axis for axis, length in enumerate(spec.shape) if length == 1):
            codes, is_folded = maps.get(spec.axes[axis]), any(axis in fold for fold in spec.folds)
            if codes is not None and not is_folded and table.shape[axis] > 1:
                table = self.xp.take(table, codes[0] if isinstance(codes, list) else codes, axis)
        return in_fold_order(self.xp, spec, table)

    def _views(
        self, spec: TensorSpec, maps: Mapping[str, IndexMap | None], table_shape: Sequence[int], content: T
    ) -> Iterable[GatherView[T]]:
        by_axis = {
            spec.axes.index(axis): codes
            for axis, codes in maps.items()
            if codes is not None and id(codes) not in self._identities
        }
        if any(isinstance(codes, list) and len(codes) > 1 for codes in by_axis.values()):
            return Regenerated(self.xp, lambda: gather_views(self.xp, spec, by_axis, table_shape, content))
        return list(gather_views(self.xp, spec, by_axis, table_shape, content, self._folded_maps))


def usual_samples(
    problem: Problem,
    xp: Arrays,
    sampling: Sampling,
    distributions: Sequence[str],
    build: Callable[[Sample], None],
    *,
    expanded: Iterable[tuple[int, int]] = (),
    exact_codes_differ: bool = False,
    special_codes_differ: Collection[str] = (),
) -> Iterator[Sample]:
    """The exact pass, the accuracy pass, and a special call for each of the distributions.

    `expanded` has the length and the number of codes of each axis that gets a map. The accuracy pass goes on until no
    two indexes of these have had the same code in every call. The exact pass counts towards that only with
    `exact_codes_differ`: a few small integers may well be the same for two codes. It is the last call to be relied on.
    Of the special pass, the calls count whose distributions are in `special_codes_differ`.
    """
    digits = max((index_maps.digits_needed(*axis) for axis in expanded if not sampling.full), default=1)
    fewest = min(output.size for output in problem.outputs)
    other_digits = sum(each in special_codes_differ for each in distributions) + exact_codes_differ
    accuracy_calls = max(math.ceil(_FEWEST_OUTPUTS / fewest) if fewest else 1, digits - other_digits)
    digit = itertools.count()
    later = [Call(Pass.ACCURACY, digit=next(digit)) for _ in range(accuracy_calls)]
    later += [
        Call(Pass.SPECIAL, each, digit=next(digit) if each in special_codes_differ else None) for each in distributions
    ]
    first = Call(Pass.EXACT, digit=next(digit) if exact_codes_differ else None)
    calls = [first, *[Call(Pass.EXACT)] * (sampling.repeat - 1), *later]
    for number, call in enumerate(calls):
        yield Sample(problem, xp, sampling, call._replace(number=number), build)


def with_negation(xp: Arrays, table: Array, axis: int) -> Array:
    """A table followed by its negation, for a signed map to point into."""
    return xp.concat([table, -table], axis)


def for_both_signs(xp: Arrays, estimate: Estimate, axis: int) -> Estimate:
    """The estimate of a result that changes its sign with the map's."""
    bound, undefined = (None if part is None else xp.concat([part, part], axis) for part in estimate[1:])
    return Estimate(with_negation(xp, estimate.reference, axis), bound, undefined)


def rearranged(estimate: Estimate, rearrange: Callable[[Array], Array]) -> Estimate:
    return Estimate(*[None if part is None else rearrange(part) for part in estimate])


def with_nan(xp: Arrays, table: Array, flat_index: int) -> Array:
    return _with_nan(xp, table.reshape(-1), Indexes(math.prod(table.shape)), flat_index).reshape(table.shape)


@elementwise
def _with_nan(xp: Math, value: Array, index: Array, chosen: Array) -> Array:
    return xp.where(index == chosen, math.nan, value)


@elementwise
def to_bits(xp: Math, values: Array, *, fmt: Format) -> Array:
    return xp.encode(values, fmt)


@elementwise
def scaled(xp: Math, value: Array, factor: Array, *, fmt: Format) -> Array:
    """Multiply, and round to what a format holds."""
    return xp.round(value * factor, fmt)


@elementwise
def with_squares(xp: Math, value: Array) -> Array:
    """Values and their squares along a new first axis, so that one product also gives the sum of its terms' squares."""
    return [value, value * value]
