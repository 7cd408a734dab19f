"""Check a product that the caller has already computed, on the caller's own data."""

import math
from collections.abc import Iterator

import numpy as np

from kernelproof.devices import device_of, open_device
from kernelproof.devices.eager import EagerExecutor
from kernelproof.errors import InputError
from kernelproof.numerics.formats import FORMATS, Bits, Format, find_format
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.intervals import Intervals
from kernelproof.ops import make_problem
from kernelproof.ops.matmul.own_data import own_answers
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.verify.causes import likely_causes, make_reader
from kernelproof.verify.failure import Failure, FailureKind
from kernelproof.verify.mismatches import find_mismatches
from kernelproof.verify.verdict import Findings, failed_verdict


def assert_matmul(
    d: object,
    a: object,
    b: object,
    *,
    c: object = None,
    alpha: float = 1.0,
    beta: float | None = None,
    tf32: bool = False,
    acc: str | None = None,
    partials: str | None = None,
    subnormals: str = "keep",
) -> None:
    """Raise AssertionError, with a diagnosis, unless `d` is `alpha * a @ b + beta * c`.

    Each element gets a bound derived from the data, K and the declared arithmetic. The reference is a full fp64
    product on the CPU, so `check` is much faster on large problems, and stricter too.

    Args:
        d, a, b, c: NumPy arrays or torch tensors, on any device. Leading axes are batches, and broadcast.
        beta: 1 if there is a `c`, unless given.
        tf32, acc, partials, subnormals: The arithmetic, as in a problem's keys of these names.

    Raises:
        InputError: The arguments do not describe a matmul.
    """
    __tracebackhide__ = True
    (left, dtype), (right, other), (result, out) = _to_host("a", a), _to_host("b", b), _to_host("d", d)
    if other is not dtype:
        raise InputError(f"a is {dtype} and b is {other}; give both the type that the kernel was given")
    shape = _product_shape(left.shape, right.shape)
    if result.shape != shape:
        raise AssertionError(
            f"d has the shape {result.shape}; the product of {left.shape} and {right.shape} has {shape}"
        )
    beta = float(c is not None) if beta is None else beta
    addend = None if c is None else _addend(c, out, shape)
    if addend is None and beta:
        raise InputError(f"beta is {beta}, but there is no c; give c, or leave beta out")
    *batches, m, n = shape
    fields = {"m": m, "n": n, "k": left.shape[-1], "dtype": dtype, "batch": math.prod(batches), "out": out}
    declared = {
        "alpha": alpha,
        "beta": beta,
        "tf32": tf32,
        "acc": acc,
        "partials": partials,
        "subnormals": subnormals,
    }
    problem = make_problem("matmul", {key: value for key, value in (fields | declared).items() if value is not None})
    assert isinstance(problem, Matmul)
    given = {"a": left, "b": right, "out": result} | ({} if addend is None else {"c": addend})
    bits = {
        name: np.broadcast_to(array, (*batches, *array.shape[-2:])).reshape(problem.operands[name].folded_shape)
        for name, array in given.items()
    }
    if (failure := _judge(problem, bits)) is not None:
        raise AssertionError(str(failed_verdict(str(problem), Findings(failures=(failure,)))))


def _judge(problem: Matmul, bits: dict[str, Bits]) -> Failure | None:
    host = open_device()
    has_signal = excludes_zero = False

    def answers() -> Iterator[GatherView[Intervals]]:
        nonlocal has_signal, excludes_zero
        for answer in own_answers(problem, bits["a"], bits["b"], bits.get("c")):
            has_signal |= bool(problem.out.round(answer.content.reference).any())  # NaN counts.
            excludes_zero |= bool(answer.content.excludes_zero.any())
            yield answer

    if found := find_mismatches(EagerExecutor(host), bits["out"], problem.output, answers()):
        causes = likely_causes(problem, found, make_reader(host, problem, bits), None)
        return Failure(FailureKind.WRONG_VALUES, causes=causes, mismatches=found)
    if has_signal and not excludes_zero:
        reason = "inconclusive: every value of this product is NaN, Inf or within rounding of zero; try other data"
        return Failure(FailureKind.INCONCLUSIVE, reason)
    return None


def _to_host(name: str, array: object) -> tuple[Bits, Format]:
    device = device_of(array)
    described = device.describe(array) if device else None
    if device is None or described is None:
        raise InputError(f"{name} is a {type(array).__name__}; give a NumPy array or a dense torch tensor")
    fmt = find_format(described[0])
    if fmt is None:
        raise InputError(f"{name} has the type {described[0]}; give one of {', '.join(FORMATS)}")
    return device.download(device.untyped(array, fmt)), fmt


def _product_shape(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[int, ...]:
    try:
        if min(len(a), len(b)) >= 2 and a[-1] == b[-2]:
            return (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    except ValueError:
        pass
    raise InputError(f"a has the shape {a} and b has {b}; give (..., m, k) and (..., k, n), in the order d, a, b")


def _addend(c: object, out: Format, shape: tuple[int, ...]) -> Bits:
    bits, fmt = _to_host("c", c)
    if fmt is not out:
        raise InputError(f"c is {fmt} and d is {out}; give both one type")
    try:
        return np.broadcast_to(bits, shape)
    except ValueError:
        raise InputError(f"c has the shape {bits.shape}; give one that broadcasts to {shape}") from None
