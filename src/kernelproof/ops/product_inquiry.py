"""The terms of some wrong values of a matrix product, and the tests of whether a prediction fits those values."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kernelproof.numerics.dot_products import Arithmetic
from kernelproof.numerics.formats import Floats
from kernelproof.numerics.tensor_spec import TensorSpec, Triple
from kernelproof.ops.base import Pass
from kernelproof.ops.evidence import Evidence

FEWEST_SAMPLES = 8  # With fewer, a hypothesis may fit by chance.
MOST_TERMS = 1 << 21  # Over all samples. Past this, K is too long to try hypotheses on.
_SAMPLES = 48


def choose_values(evidence: Evidence, k: int, most: int = _SAMPLES) -> NDArray[np.intp]:
    """Choose finite wrong values to look into, spread over all of them."""
    wrong, distinct = evidence.wrong, evidence.distinct_values()
    finite = distinct[(np.isfinite(wrong.got) & np.isfinite(wrong.low) & np.isfinite(wrong.high))[distinct]]
    count = min(len(finite), most, MOST_TERMS // max(k, 1))
    return np.take(finite, np.linspace(0, len(finite) - 1, count).astype(np.intp))


def only(index: int) -> slice:
    """A slice of one row or column."""
    return slice(index, index + 1)


@dataclass(frozen=True)
class Inquiry:
    """Some wrong values and their terms, on which the functions of `product_hypotheses` are tried."""

    operands: Mapping[str, TensorSpec]
    arithmetic: Arithmetic
    evidence: Evidence
    chosen: NDArray[np.intp]  # Which of the wrong values are looked into.

    @property
    def only_long_sums(self) -> bool:
        """Whether nothing is wrong but the outputs that count their terms."""
        k = self.operands["a"].folded_shape[2]
        long = abs(self.evidence.wrong.reference) > 0.9 * k * abs(self.arithmetic.alpha)
        return self.evidence.kind is Pass.EXACT and k > 256 and bool(long.all())

    def is_explained_by(self, change: Floats, fewest: int = FEWEST_SAMPLES) -> bool:
        """Whether this change to A·B, once rounded, gives every chosen value, and `fewest` of those differ.

        In an exact call the values must be equal, so it also tells a change that is smaller than the output's rounding.
        """
        reference, out = self.evidence.wrong.reference[self.chosen], self.arithmetic.out
        misses = abs(out.round(reference + self.arithmetic.alpha * change) - self.got)
        if not (misses <= 2 * self.slack).all() or len(set(reference)) < fewest:
            return False
        return bool(np.linalg.norm(misses) < np.linalg.norm(out.round(reference) - self.got) / 3)

    @functools.cached_property
    def factors(self) -> tuple[Floats, Floats]:
        """The row of A and the column of B for each chosen value, as [value, term]."""
        return self.factors_with({})

    @functools.cached_property
    def positions(self) -> list[list[int]]:
        return [list(map(int, position)) for position in self.evidence.wrong.positions[self.chosen]]

    @functools.cached_property
    def got(self) -> Floats:
        return self.evidence.wrong.got[self.chosen]

    @property
    def error(self) -> Floats:
        return self.got - self.evidence.wrong.reference[self.chosen]

    @functools.cached_property
    def slack(self) -> Floats:
        return (self.evidence.wrong.high - self.evidence.wrong.low)[self.chosen] / 2

    @functools.cached_property
    def terms(self) -> Floats:
        a, b = self.factors
        return a * b

    @functools.cached_property
    def addend(self) -> Floats:
        """beta·C, which an in-place kernel has overwritten. The reference still knows it."""
        if not self.arithmetic.beta:
            return np.zeros(len(self.chosen))
        return np.asarray(self.evidence.wrong.reference[self.chosen] - self.arithmetic.alpha * self.terms.sum(axis=1))

    def factors_with(self, strides: Mapping[str, Triple]) -> tuple[Floats, Floats]:
        """Read the factors as a kernel would that takes these strides for A or B."""
        read = self.evidence.read
        a = [read("a", batch, only(row), strides=strides.get("a"))[0] for batch, row, _ in self.positions]
        b = [read("b", batch, cols=only(col), strides=strides.get("b"))[:, 0] for batch, _, col in self.positions]
        return np.array(a), np.array(b)

    def c_with(self, strides: Triple) -> Floats:
        """Read each chosen value's element of C as a kernel would that takes these strides."""
        read = self.evidence.read
        return np.array([read("c", b, only(row), only(col), strides=strides).item() for b, row, col in self.positions])

    def product(self, batch: int, rows: slice, cols: slice) -> Floats:
        return self.arithmetic.alpha * self.evidence.read("a", batch, rows) @ self.evidence.read("b", batch, cols=cols)

    def half_step(self, values: Floats) -> Floats:
        out = self.arithmetic.out
        return np.full_like(values, 0.5) if out.is_integer else out.roundoff * abs(values)

    def fits(self, predictions: Floats) -> NDArray[np.bool_]:
        """Which columns of `predictions` would give the values that the kernel gave."""
        allowed = 2 * self.slack + self.half_step(self.got) + 1e-12 * abs(self.error)
        misses = abs(predictions - self.got[:, None])
        # An error of about one rounding fits anything, so a prediction must also do far better than the reference.
        better = np.linalg.norm(misses, axis=0) < np.linalg.norm(self.error) / 3
        return np.asarray((misses <= allowed[:, None]).all(axis=0) & better)

    def predicts(self, prediction: Floats) -> bool:
        return bool(self.fits(prediction[:, None])[0])
