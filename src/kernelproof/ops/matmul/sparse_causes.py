"""Find out whether a 2:4 kernel takes the kept values of some groups for those of other terms."""

import itertools

import numpy as np

from kernelproof.numerics.formats import Floats
from kernelproof.ops.evidence import Cause, Evidence
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.product_inquiry import FEWEST_SAMPLES, Inquiry, choose_values

_SAMPLES = 256  # More than other hypotheses need, since an index is fitted for each value of each pattern.
_PATTERNS = [*itertools.combinations(range(4), 2), *itertools.combinations(range(4), 1)]
_SLOTS = [(pattern, term) for pattern in _PATTERNS for term in pattern]
_NAME = "a 2:4 index is wrong"


def wrong_index(problem: Matmul, evidence: Evidence) -> Cause | None:
    """Move one kept value at a time to the term that fits best, until the moves give the kernel's values."""
    chosen = choose_values(evidence, problem.k, _SAMPLES)
    if len(chosen) < FEWEST_SAMPLES or not problem.k or not problem.arithmetic.alpha:
        return None
    inquiry = Inquiry(problem.operands, problem.arithmetic, evidence, chosen)
    a, b = inquiry.factors
    changes = _changes(a, b) if problem.sparse == "a" else _changes(b, a)
    slots, places = np.arange(len(_SLOTS)), np.array([term for _, term in _SLOTS])
    for _ in range(2 * len(_SLOTS)):
        present = changes[slots, places]
        unexplained = inquiry.error / problem.arithmetic.alpha - present.sum(axis=0)
        misses = np.linalg.norm(unexplained + present[:, None] - changes, axis=-1)
        slot, place = np.unravel_index(misses.argmin(), misses.shape)
        places[slot] = place
        if inquiry.is_explained_by(changes[slots, places].sum(axis=0)):
            return _described(places.tolist())
    return None


def _changes(sparse: Floats, dense: Floats) -> Floats:
    """What each sum gains if the value of a slot meets another term of its group, as [slot, that term, sum]."""
    sparse, dense = (side.reshape(len(side), -1, 4) for side in (sparse, dense))
    pattern_bits = (sparse != 0) @ (1 << np.arange(4))
    changes = []
    for pattern, term in _SLOTS:
        values = np.where(pattern_bits == sum(1 << kept for kept in pattern), sparse[..., term], 0)
        products = np.einsum("sg,sgt->ts", values, dense)
        changes.append(products - products[term])
    return np.array(changes)


def _described(places: list[int]) -> Cause:
    moves = [(pattern, term, place) for (pattern, term), place in zip(_SLOTS, places, strict=True) if place != term]
    (pattern, term, place), *others = moves
    kept = f"terms {pattern[0]} and {pattern[1]}" if len(pattern) == 2 else f"only term {term}"
    more = ", and other values are misplaced too" if others else ""
    return Cause.named(_NAME, f": where a group of four keeps {kept}, term {term} is taken for term {place}{more}")
