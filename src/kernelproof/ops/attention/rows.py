"""Sums over the keys that a query sees, and over the queries that see a key, at the cost of a few codes.

A matrix `f` is [..., query code, key]. Without a causal mask, all copies of a code are one row. With one, each
query is a row of its own, and running sums take the place of a full product.
"""

import functools
import math
from dataclasses import dataclass

from kernelproof.numerics.arrays import Array, Arrays, Indexes, Lookup, Math, elementwise
from kernelproof.numerics.index_maps import SignedMap
from kernelproof.ops.sample import Coded

_CHUNK = 64  # Rows that start from one running sum.


@dataclass(frozen=True)
class Rows:
    """The distinct rows of an attention's output."""

    xp: Arrays
    queries: Coded
    signed: SignedMap | None  # The map of the output's gradient, in a backward problem.
    reach: int | None  # Under a causal mask, query l sees the keys up to l + this.

    @property
    def count(self) -> int:
        return self.queries.codes if self.reach is None else self.queries.map.shape[0]

    @property
    def net(self) -> Array:
        """A column with each row's sum of the signs of its copies' output gradients."""
        assert self.signed is not None
        return (self.signed.net if self.reach is None else self.signed.signs)[:, None]

    @functools.cached_property
    def weight(self) -> Array:
        """A column that says how often each row's squared errors count in a sum over the queries."""
        squared = self.net * self.net
        return squared + self._copies if self.reach is None else squared

    @property
    def code_weight(self) -> Array:
        """The weights of each code's rows, added up."""
        return self.weight if self.reach is None else self._copies

    @property
    def summed_queries(self) -> int:
        """About the sum of the rows' root weights: how many terms the error of a sum over the queries is that of."""
        length = self.queries.map.shape[0]
        return length if self.reach is not None else int(math.sqrt(1.8 * length * self.queries.codes))

    def by_row(self, table: Array) -> Array:
        """From [..., query code, feature] to [..., row, feature]."""
        return table if self.reach is None else self.xp.take(table, self.queries.map, -2)

    def over_keys(self, f: Array, x: Array) -> Array:
        """Σ f[code, key]·x[key] for each row, over the keys that it sees."""
        xp = self.xp
        if self.reach is None:
            return xp.matmul(f, x)
        chunks, codes = -(-self.count // _CHUNK), self.queries.codes
        # Line the keys up with the rows, so that each row's last key has the row's own index.
        lined_f = _shifted(xp, f, -1, -self.reach, chunks * _CHUNK)
        lined_f = lined_f.reshape(*f.shape[:-1], chunks, _CHUNK).swapaxes(-2, -3)
        lined_x = _shifted(xp, x, -2, -self.reach, chunks * _CHUNK).reshape(*x.shape[:-2], chunks, _CHUNK, x.shape[-1])
        lead = lined_f.shape[:-3]
        lined_f = lined_f.reshape(*lead, chunks * codes, _CHUNK)

        # Within its own chunk, a row takes a triangle of terms.
        own = xp.take(lined_f, self._chunk_and_code, -2).reshape(*lead, chunks, _CHUNK, _CHUNK)
        sums = xp.matmul(xp.tril(own), lined_x).reshape(*lead, chunks * _CHUNK, -1)
        # Of all that lies before, it takes its code's running sum.
        whole_chunks = xp.matmul(lined_f.reshape(*lead, chunks, codes, _CHUNK), lined_x)
        before = _shifted(xp, whole_chunks, -3, 1, chunks).cumsum(-3)
        if self.reach > 0:
            before = before + xp.matmul(f[..., : self.reach], x[..., : self.reach, :])[..., None, :, :]
        sums += xp.take(before.reshape(*lead, chunks * codes, -1), self._chunk_and_code, -2)
        return sums[..., : self.count, :]

    def over_queries(self, g: Array, keys: int) -> Array:
        """Σ g[row] over the rows of a code that see a key, as a matrix `f`. `g` has a last axis of 1."""
        xp = self.xp
        if self.reach is None:
            return g
        by_code = _where_own_code(xp, g.swapaxes(-1, -2), self.queries.map, Indexes(self.queries.codes, -2))
        at_last_key = _shifted(xp, by_code, -1, self.reach, max(keys, self.count + self.reach))
        return xp.flip(xp.flip(at_last_key, -1).cumsum(-1), -1)[..., :keys]

    @functools.cached_property
    def _copies(self) -> Array:
        return self.xp.bincount(self.queries.map, None, self.queries.codes)[:, None]

    @functools.cached_property
    def _chunk_and_code(self) -> Array:
        """Each row's index into a table of chunks × codes. Rows that fill the last chunk repeat a code."""
        row = Indexes(-(-self.count // _CHUNK) * _CHUNK)
        return _chunk_and_code(self.xp, row, Lookup(self.queries.map), self.count - 1, self.queries.codes)


def _shifted(xp: Arrays, array: Array, axis: int, shift: int, length: int) -> Array:
    """Move the elements along an axis up by `shift`, and cut or fill with zeros to a length."""
    if not shift and array.shape[axis] == length:
        return array
    front = min(max(shift, 0), length)
    kept = array[(..., slice(max(-shift, 0), max(length - shift, 0))) + (slice(None),) * (-axis - 1)]
    back = length - front - kept.shape[axis]

    def zeros(count: int) -> list[Array]:
        shape = list(array.shape)
        shape[axis] = count
        return [xp.zeros(shape)] if count else []

    return xp.concat([*zeros(front), kept, *zeros(back)], axis) if front or back else kept


@elementwise
def _chunk_and_code(xp: Math, row: Array, queries: Lookup, last_row: Array, codes: Array) -> Array:
    return row // _CHUNK * codes + xp.look_up(queries, xp.minimum(row, last_row))


@elementwise
def _where_own_code(xp: Math, value: Array, own_code: Array, code: Array) -> Array:
    return xp.where(own_code == code, value, 0.0)
