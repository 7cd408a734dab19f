"""Check a product that the caller has already computed, on the caller's own data."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kernelproof.devices import device_of, open_device
from kernelproof.devices.eager import EagerExecutor
from kernelproof.errors import InputError
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.numerics.formats import FORMATS, Bits, Format, find_format
from kernelproof.numerics.gather import GatherView
from kernelproof.numerics.intervals import Intervals
from kernelproof.ops import make_problem
from kernelproof.ops.evidence import Cause
from kernelproof.ops.key_values import spell
from kernelproof.ops.matmul.own_data import own_answers
from kernelproof.ops.matmul.own_errors import Cut, Pattern, PatternKind, find_pattern
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.verify.causes import likely_causes, make_reader, percent, wrong_factor
from kernelproof.verify.chip_arithmetic import declared_for
from kernelproof.verify.failure import Failure, FailureKind
from kernelproof.verify.mismatches import find_mismatches
from kernelproof.verify.verdict import Findings, failed_verdict, with_note

_CUT_INPUTS = "the inputs are narrowed"
_OF_PRECISION = (_CUT_INPUTS, "only N bits are correct", "the result is truncated towards zero")  # Names of causes.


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
    rounding: str = "nearest",
) -> None:
    """Raise AssertionError, with a diagnosis, unless `d` is `alpha * a @ b + beta * c`.

    Each element gets a bound derived from the data, K and the declared arithmetic, and the errors are then searched
    for the marks of cheaper arithmetic. The reference is a full fp64 product on the CPU,
    so `check` is much faster on large problems, and stricter too.

    Args:
        d, a, b, c: NumPy arrays or torch tensors, on any device. Leading axes are batches, and broadcast.
        beta: 1 if there is a `c`, unless given.
        tf32, acc, partials, subnormals, rounding: The arithmetic, as in a problem's keys of these names.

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
        "rounding": rounding,
    }
    problem = make_problem("matmul", {key: value for key, value in (fields | declared).items() if value is not None})
    device = device_of(d)
    problem, for_the_chip = declared_for(device.target if device else "cpu", problem)
    assert isinstance(problem, Matmul)
    given = {"a": left, "b": right, "out": result} | ({} if addend is None else {"c": addend})
    bits = {
        name: np.broadcast_to(array, (*batches, *array.shape[-2:])).reshape(problem.operands[name].folded_shape)
        for name, array in given.items()
    }
    if (failure := _judge(problem, bits)) is not None:
        failure = _with_declaration(_with_cut_inputs(failure, problem, bits), problem, bits)
        findings = Findings(failures=(failure,), declared_for_the_chip=for_the_chip)
        raise AssertionError(str(with_note(failed_verdict(str(problem), findings), None)))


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
    pattern = find_pattern(problem, bits)
    return None if pattern is None else _failure_of_pattern(pattern)


def _failure_of_pattern(pattern: Pattern) -> Failure:
    causes: tuple[Cause, ...] = ()
    if pattern.cut is not None:
        what = f"the errors of {pattern.values:,} of them are those of narrower inputs"
        causes = (_cause_of_cut(pattern.cut),)
    elif pattern.kind is PatternKind.TRUNCATED:
        what = f"nearly all of {pattern.values:,} of them are rounded towards zero"
    else:
        what = f"sums are {percent(pattern.excess)} too large, which no order of adding these terms explains"
        if pattern.is_factor:
            causes = (wrong_factor(1 + pattern.excess),)
    return Failure(FailureKind.WRONG_TOGETHER, f"each value is within its bound, but {what}", causes)


def _cause_of_cut(cut: Cut) -> Cause:
    return Cause(_CUT_INPUTS, f"the inputs are rounded to {cut.name} first")


def _with_cut_inputs(failure: Failure, problem: Matmul, bits: dict[str, Bits]) -> Failure:
    """Name a cut of the inputs that explains every value. On data of one sign it looks like lost terms, or a factor."""
    if failure.mismatches is None or any(cause.name in _OF_PRECISION for cause in failure.causes):
        return failure
    pattern, fmt = find_pattern(problem, bits), problem.dtype
    if pattern is None or pattern.cut is None:
        return failure
    with np.errstate(all="ignore"):
        narrowed = {name: fmt.encode(pattern.cut.apply(fmt.decode(bits[name]))) for name in pattern.cut_inputs}
    return failure if _judge(problem, bits | narrowed) else replace(failure, causes=(_cause_of_cut(pattern.cut),))


def _with_declaration(failure: Failure, problem: Matmul, bits: dict[str, Bits]) -> Failure:
    """Name the argument with which the product passes, unless its values show a fault that is not one of precision."""
    if failure.kind is FailureKind.INCONCLUSIVE or any(cause.name not in _OF_PRECISION for cause in failure.causes):
        return failure
    cheaper = (
        ("rounding", "truncate", DECLARATIONS["rounding"]),
        ("tf32", True, DECLARATIONS["tf32"]),
        ("partials", problem.out.name, DECLARATIONS["partials"]),
        ("acc", problem.dtype.name, DECLARATIONS["fast_acc"]),
    )
    for key, value, what in cheaper:
        try:
            relaxed = problem.from_fields(problem.fields() | {key: spell(value)})
        except InputError:  # These types cannot declare it.
            continue
        assert isinstance(relaxed, Matmul)
        if relaxed != problem and _judge(relaxed, bits) is None:
            cause = Cause(what, f"it passes with {key}={value!r}, which declares that {what}")
            return replace(failure, causes=(*failure.causes, cause), passes_with=key)
    return failure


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
