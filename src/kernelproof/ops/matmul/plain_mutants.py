"""NumPy matmuls with one fault each, and correct ones that add in different orders. `selftest` runs them."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray

from kernelproof.numerics.formats import BF16
from kernelproof.ops.mutation import Mutant, cut

Array = NDArray[Any]


def product(a: Array, b: Array) -> Array:
    """The correct kernel that the faults are planted in: it adds in f32, and rounds once."""
    return _f32(a, b).astype(a.dtype)


def _f32(a: Array, b: Array) -> Array:
    return np.asarray(a.astype(np.float32) @ b.astype(np.float32))


def in_parts(a: Array, b: Array, step: int) -> list[Array]:
    return [_f32(a[:, k : k + step], b[k : k + step]) for k in range(0, a.shape[1], step)]


def _then(damage: Callable[[Array], object]) -> Callable[[Array, Array], Array]:
    def kernel(a: Array, b: Array) -> Array:
        d = product(a, b)
        damage(d)
        return d

    return kernel


def partial_tile(a: Array, b: Array) -> Array:
    d, edge = product(a, b), len(a) // 64 * 64
    d[edge:] = product(a[edge:, :-32], b[:-32])
    return d


def one_value(d: Array) -> None:
    d[2731, 1365] *= 1.25
    d[2731, 1365] += 0.25


def repeated_term(a: Array, b: Array) -> Array:
    return product(np.hstack([a, a[:, 16384:16385]]), np.vstack([b, b[16384:16385]]))


def tiny_m(a: Array, b: Array) -> Array:
    return product(a[np.arange(len(a)) // 2 * 2] if len(a) < 16 else a, b)


def wrapping_index(a: Array, b: Array) -> Array:
    offsets = (np.arange(len(a)) * a.shape[1]).astype(np.uint16)  # As 32 bits do, at a size that needs no gigabytes.
    return product(a[offsets // a.shape[1]], b)


def skips_corner(a: Array, b: Array, out: Array) -> None:
    d = product(a, b)
    out[:-1], out[-1, :-2] = d[:-1], d[-1, :-2]


def overruns(a: Array, b: Array, out: Array) -> None:
    out[...] = product(a, b)
    as_strided(out[-1], (out.shape[1] + 1,))[-1] = 0


def adds_past_the_end(a: Array, b: Array, out: Array) -> None:
    out[...] = product(a, b)
    as_strided(out, (len(out) + 1, out.shape[1]))[-1] += 1


def writes_padding(a: Array, b: Array, out: Array) -> None:
    as_strided(out, (len(out) - 1, out.shape[1] + 1))[...] = 0
    out[...] = product(a, b)


def scribbles(a: Array, b: Array) -> Array:
    d = product(a, b)
    a[-1, -1] = 0
    return d


def racing() -> Callable[[Array, Array], Array]:
    calls = itertools.count(1)

    def kernel(a: Array, b: Array) -> Array:
        d = product(a, b)
        if next(calls) % 3 == 0:
            d[32:48, 64:96] = product(a[32:48, 512:], b[512:, 64:96])
        return d

    return kernel


def caching() -> Callable[[Array, Array], Array]:
    results: dict[tuple[int, ...], Array] = {}
    return lambda a, b: results.setdefault(a.shape + b.shape, product(a, b))


def assumes_row_major(a: Array, b: Array) -> Array:
    return product(a, b.ravel(order="K").reshape(b.shape))


def reads_padding(a: Array, b: Array) -> Array:
    wider = as_strided(a, (len(a), a.shape[1] + 1))
    return product(wider, np.vstack([b, np.zeros_like(b[:1])]))


def reads_c(a: Array, b: Array, c: Array, beta: float) -> Array:
    return product(a, b) + beta * c


def drops_beta(a: Array, b: Array, c: Array, alpha: float, beta: float) -> Array:
    return alpha * product(a, b) + c


def narrow_accumulator(a: Array, b: Array) -> Array:
    total = np.zeros((len(a), b.shape[1]), np.float16)
    for part in in_parts(a, b, 32):
        total = (total + part).astype(np.float16)
    return total


def narrow_partials(a: Array, b: Array) -> Array:
    parts = [part.astype(a.dtype) for part in in_parts(a, b, a.shape[1] // 8)]
    return np.asarray(np.sum(parts, axis=0, dtype=np.float32).astype(a.dtype))


def shifted_sums(a: Array, b: Array) -> Array:
    """A matmul's unstable statistic: it adds an offset as for a zero point, and takes it off at the end."""
    return np.asarray(product(a + 1000, b) - 1000 * b.sum(axis=0))


def nothing_to_add(a: Array, b: Array, out: Array) -> None:
    if a.shape[1]:
        out[...] = product(a, b)


def aligns_down(a: Array, b: Array) -> Array:
    start = as_strided(a, (2,), (-(a.ctypes.data % 16),))[1:]
    return product(as_strided(start, a.shape, a.strides), b)


def flushes(a: Array, b: Array) -> Array:
    return product(*(np.where(abs(x) < np.finfo(x.dtype).smallest_normal, 0, x) for x in (a, b)))


def sequential(a: Array, b: Array) -> Array:
    total = np.zeros((len(a), b.shape[1]), np.float32)
    for column, row in zip(a.T.astype(np.float32), b.astype(np.float32), strict=True):
        total += np.outer(column, row)
    return total.astype(a.dtype)


def pairwise(a: Array, b: Array) -> Array:
    parts = in_parts(a, b, 8)
    while len(parts) > 1:
        parts = [sum(parts[i + 1 : i + 2], parts[i]) for i in range(0, len(parts), 2)]
    return parts[0].astype(a.dtype)


def lanes(a: Array, b: Array) -> Array:
    return np.asarray(np.sum([_f32(a[:, lane::32], b[lane::32]) for lane in range(32)], axis=0).astype(a.dtype))


def atomics() -> Callable[[Array, Array], Array]:
    rng = np.random.default_rng(0)
    return lambda a, b: rng.permutation(np.array(in_parts(a, b, 256))).sum(axis=0).astype(a.dtype)


def tf32(a: Array, b: Array) -> Array:
    return product(cut(a, 11), cut(b, 11))


def _faulty() -> Iterator[Mutant]:
    bf16, f16, f32 = (f"m=192,n=160,k=1024,dtype={dtype}" for dtype in ("bf16", "f16", "f32"))
    long = "m=48,n=40,k=32768,dtype=bf16"
    rows: list[tuple[Any, ...]] = [
        ("F1", "the partial tile stops early", "m=257,n=130,k=512,dtype=bf16", partial_tile),
        ("F1", "one wrong value in 4095×4095", "m=4095,n=4095,k=64,dtype=bf16", _then(one_value)),
        ("F2", "8 terms lost", "m=64,n=64,k=12104,dtype=f16,out=f32", lambda a, b: _f32(a[:, :-8], b[:-8])),
        ("F2", "1 term of 32,768 added twice", long, repeated_term),
        ("F3", "wrong rows when m < 16", "m=3,n=2048,k=256,dtype=bf16", tiny_m),
        ("F4", "a row offset wraps around", "m=1025,n=96,k=64,dtype=f16", wrapping_index),
        ("F5", "two outputs never written", bf16, skips_corner),
        ("F6", "a write past the end", f32, overruns),
        ("F6", "an atomic add past the end", f32, adds_past_the_end),
        ("F6", "writes into the padding", f32 + ",ldd=+8", writes_padding),
        ("F6", "a write to an input", f32, scribbles),
        ("F7", "a race in 1 run of 3", bf16, racing(), 12),
        ("F8", "a result cached by shape", f16, caching()),
        ("F9", "B's strides ignored", bf16 + ",layout=nt", assumes_row_major),
        ("F10", "padding read, times zero", f32 + ",lda=+8", reads_padding),
        ("F11", "large sums clamped", f16, lambda a, b: np.clip(_f32(a, b), -30000, 30000).astype(a.dtype)),
        ("F12", "NaN swallowed", bf16, _then(lambda d: np.putmask(d, np.isnan(d), 0))),
        ("F12", "NaN spreads to the next row", f32, _then(lambda d: np.add(d[1:], 0 * d[:-1], out=d[1:]))),
        ("F13", "C read although beta is 0", f32 + ",c=separate", reads_c),
        ("F14", "alpha dropped", f32 + ",alpha=0.995", product),
        ("F14", "beta taken for 1", f32 + ",alpha=2,beta=-0.5", drops_beta),
        ("F17", "f32 inputs cut to TF32", f32, tf32),
        ("F18", "an f16 accumulator", f16, narrow_accumulator),
        ("F18", "split-K parts kept in bf16", "m=192,n=160,k=4096,dtype=bf16", narrow_partials),
        ("F19", "large sums that cancel", f32, shifted_sums),
        ("F20", "k = 0 leaves the output alone", "m=33,n=17,k=0,dtype=f32", nothing_to_add),
        ("F21", "a base address rounded down", f16 + ",offset_a=1", aligns_down),
        ("F23", "output truncated", bf16, lambda a, b: cut(_f32(a, b), BF16.precision).astype(a.dtype)),
        ("F23", "overflow saturates", f16, lambda a, b: np.clip(_f32(a, b), -65504, 65504).astype(a.dtype)),
        ("F23", "subnormals flushed", f16, flushes),
        ("F24", "all zeros", bf16, _then(lambda d: d.fill(0))),
        ("F24", "negated", bf16, lambda a, b: -product(a, b)),
        ("F24", "shifted by one column", bf16, lambda a, b: np.roll(product(a, b), 1, axis=1)),
        ("F24", "one 8×8 tile zeroed", "m=4095,n=4095,k=64,dtype=bf16", _then(lambda d: d[512:520, 64:72].fill(0))),
    ]
    return (Mutant(kind, what, f"matmul:{problem}", *rest) for kind, what, problem, *rest in rows)


def _controls() -> Iterator[Mutant]:
    orders = {
        "BLAS order": product,
        "one term at a time": sequential,
        "last term first": lambda a, b: sequential(a[:, ::-1], b[::-1]),
        "pairwise tree": pairwise,
        "32 interleaved lanes": lanes,
        "split-K in random order": atomics(),
    }
    for (what, kernel), dtype in itertools.product(orders.items(), ("f32", "bf16")):
        yield Mutant("", f"{what}, {dtype}", f"matmul:m=96,n=80,k=4099,dtype={dtype}", kernel)
    yield Mutant("", "TF32, declared", "matmul:m=96,n=80,k=4099,dtype=f32,tf32=1", tf32)
    yield Mutant("", "f16 accumulator, declared", "matmul:m=96,n=80,k=1024,dtype=f16,acc=f16", narrow_accumulator)
    yield Mutant("", "bf16 parts, declared", "matmul:m=96,n=80,k=4096,dtype=bf16,partials=bf16", narrow_partials)
    yield Mutant("", "flush, declared", "matmul:m=96,n=80,k=1024,dtype=f16,subnormals=flush", flushes)


def mutants() -> Iterator[Mutant]:
    yield from _faulty()
    yield from _controls()
