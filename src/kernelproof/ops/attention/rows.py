"""Sums over the keys that a query sees, and over the queries that see a key, at the cost of a few codes.

A matrix `f` is [..., query code, key]. Without a causal mask, all copies of a code are one row. With one, each
query is a row of its own, and running sums take the place of a full product.
"""

from dataclasses import dataclass

import numpy as np

from kernelproof.numerics.expansion import Codes
from kernelproof.numerics.formats import Floats

_CHUNK = 64


@dataclass(frozen=True, slots=True)
class Rows:
    code: Codes  # Of each row.
    net: Floats  # The signs of its output gradients, added up.
    weight: Floats  # How often its squared errors count.
    reach: int | None  # Row l sees the keys up to l + this.

    @classmethod
    def of(cls, queries: Codes, codes: int, signs: Floats, reach: int | None) -> "Rows":
        if reach is not None:
            return cls(queries, signs, np.ones(len(queries)), reach)
        net = np.bincount(queries, signs, codes).astype(np.float64)
        return cls(np.arange(codes, dtype=np.int32), net, net**2 + np.bincount(queries, minlength=codes), None)

    def over_keys(self, f: Floats, x: Floats) -> Floats:
        """Σ f[code, key]·x[key], for each row."""
        if self.reach is None:
            return f @ x
        length, start = len(self.code), max(self.reach, 0)
        chunks = -(-length // _CHUNK)
        # Line the keys up with the rows: key `start` is the last that the row `first` sees.
        first = max(-self.reach, 0)
        kept = min(length - first, f.shape[-1] - start)
        ragged = np.zeros((*f.shape[:-1], chunks * _CHUNK))
        ragged[..., first : first + kept] = f[..., start : start + kept]
        values = np.zeros((*x.shape[:-2], chunks * _CHUNK, x.shape[-1]))
        values[..., first : first + kept, :] = x[..., start : start + kept, :]
        ragged = ragged.reshape(*f.shape[:-1], chunks, _CHUNK).swapaxes(-2, -3)
        values = values.reshape(*x.shape[:-2], chunks, _CHUNK, -1)
        before = np.concatenate(
            [(f[..., :start] @ x[..., :start, :])[..., None, :, :], (ragged @ values)[..., :-1, :, :]], -3
        )
        own = np.arange(chunks)[:, None], np.pad(self.code, (0, chunks * _CHUNK - length)).reshape(chunks, _CHUNK)
        sums = np.tril(ragged[..., own[0], own[1], :]) @ values
        sums += np.cumsum(before, -3)[..., own[0], own[1], :]
        return sums.reshape(*sums.shape[:-3], chunks * _CHUNK, -1)[..., :length, :]

    def over_queries(self, g: Floats, codes: int, keys: int) -> Floats:
        """Σ g[row] over the rows of a code that see a key, as a matrix `f`. `g` has a last axis of 1."""
        if self.reach is None:
            return g
        rows = np.arange(max(-self.reach, 0), len(self.code))
        sums = np.zeros((*g.shape[:-2], codes, max(keys, len(self.code) + self.reach)))
        sums[..., self.code[rows], rows + self.reach] = g[..., rows, 0]
        return np.cumsum(sums[..., ::-1], -1)[..., ::-1][..., :keys]
