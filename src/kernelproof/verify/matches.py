"""Judge a result that the caller already has, by a PyTorch reference and on the caller's own data."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kernelproof.ops.defined import own_data
from kernelproof.verify.check import check


def assert_matches(
    actual: object,
    reference: Callable[..., Any],
    /,
    *arguments: Any,
    tf32: bool = False,
    partials: str | None = None,
    rounding: str = "nearest",
) -> None:
    """Raise AssertionError, with a diagnosis, unless `actual` is what `reference(*arguments)` gives.

    Each element gets the estimated bound of a defined problem, so there is no tolerance to pick. It sees only these
    values: `check` also tries special ones, and guards the kernel's memory.

    Args:
        actual: A tensor, or a tuple or dict of them. Any array with DLPack will do.
        reference: A PyTorch function or module. It runs on copies of the arguments, on their device.
        tf32, partials, rounding: The arithmetic, as in a defined problem's keys of these names.

    Raises:
        InputError: The reference raises for these arguments, or is random.
    """
    __tracebackhide__ = True
    declared = {"tf32": tf32, "partials": partials, "rounding": rounding}
    problem, result, device = own_data.own_problem(actual, reference, arguments, declared)
    verdict = check(lambda *inputs: result, problem, device=device)
    if not verdict.passed:
        raise AssertionError(str(replace(verdict, reproducer=None)))
