"""Check a failing kernel again under each declaration that may explain it, and name the settings it is not given."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from kernelproof.errors import InputError
from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.numerics.dot_products import may_hide_terms
from kernelproof.ops.base import Pass, Problem
from kernelproof.ops.evidence import Cause
from kernelproof.verify.causes import GUESSES
from kernelproof.verify.failure import Failure
from kernelproof.verify.verdict import Findings

_SHOWN_OTHERWISE = ("subnormals", "stream")  # Declarations whose lack has a cause of its own.
_DOUBT = (
    "; that bound is far wider and may hide a wrong formula, so first make the reference round where the kernel does"
)


def with_declaration_causes(
    findings: Findings, problem: Problem, not_taken: Sequence[str], check_again: Callable[[Problem], Findings]
) -> Findings:
    """Try the declaration that a failure's cause names, or all of them if it shows no cause.

    Any other cause is a fault, even if a wider bound would hold it. `not_taken` are the arguments that the kernel's
    signature lacks. A setting among them is only a guess at the cause, since the kernel may have its value built in.
    """
    failures = {failure.variant: failure for failure in findings.failures}
    puzzling = {name for name, failure in failures.items() if _shows_no_cause(failure)}
    unexplained_at_first = set(puzzling)
    clearing_all = []
    for declaration in DECLARATIONS:
        guessed = set() if declaration in _SHOWN_OTHERWISE else set(puzzling)
        suspected = {name for name, failure in failures.items() if _points_to(failure, declaration)} - guessed
        if not (guessed or suspected) or (relaxed := problem.declaring([declaration])) == problem:
            continue
        try:
            again = check_again(relaxed)
        except InputError:  # The kernel has failed either way, and this was only a guess at the cause.
            continue
        for later in again.failures:
            if later.variant in guessed and _is_later_fault(later, failures[later.variant]):
                partly = f", and with {_declared(relaxed, declaration)} it fails on special values"
                causes = (Cause.named(DECLARATIONS[declaration], partly), *later.causes)
                failures[later.variant] = replace(failures[later.variant], causes=causes)
        for name in guessed.intersection(again.right_variants):
            failures[name] = _passing_with(failures[name], relaxed, declaration)
            puzzling.remove(name)
        for name in suspected.intersection(again.right_variants):
            failures[name] = replace(failures[name], passes_with=declaration)
        is_in_doubt = any(_may_have_lost_terms(failures[name], problem) for name in guessed)
        if failures.keys() <= set(again.right_variants) and not is_in_doubt:
            clearing_all.append(declaration)
    # A wider bound may hold a setting that is a little off, so this guess stands beside a declaration that passes.
    if settings := [name for name in not_taken if name in problem.scalars]:
        for name in unexplained_at_first:
            failures[name] = replace(failures[name], causes=(*failures[name].causes, _not_given(settings)))
    explaining = {failure.passes_with for failure in failures.values()}
    common = "" if "" in explaining else next((each for each in clearing_all if each in explaining), "")
    return replace(findings, failures=tuple(failures.values()), declaration=common)


def _not_given(settings: Sequence[str]) -> Cause:
    names = " or ".join(f"`{name}`" for name in settings)
    advice = ", since it has no such parameter; add one, unless the problem's value is built in"
    return Cause.named(f"perhaps the kernel ignores {names}", advice)


def _passing_with(failure: Failure, relaxed: Problem, declaration: str) -> Failure:
    what, passes = DECLARATIONS[declaration], f"it passes with {_declared(relaxed, declaration)}"
    if relaxed.op.has_torch_reference:
        passes += "" if declaration == "rounding" else _DOUBT
    elif failure.call is not None and failure.call.kind is Pass.SPECIAL:
        # Cheaper arithmetic usually shows on ordinary values. An unstable formula may pass under its bound too.
        guess = Cause("wrong values", f"perhaps {what}, or a formula is unstable: {passes}")
        return replace(failure, causes=failure.causes or (guess,))
    return replace(failure, causes=(Cause.named(what, f": {passes}", declaration),), passes_with=declaration)


def _may_have_lost_terms(failure: Failure, problem: Problem) -> bool:
    """Whether the exact pass has failed on sums so long that a narrow type's bound would hold a few lost terms."""
    if failure.passes_with != "partials" or failure.call is None or failure.wrong_output is None:
        return False
    return failure.call.kind is Pass.EXACT and may_hide_terms(problem.longest_dot_product, failure.wrong_output.format)


def _declared(relaxed: Problem, declaration: str) -> str:
    return f"{declaration}={relaxed.fields()[declaration]} declared"


def _is_later_fault(later: Failure, first: Failure) -> bool:
    """Whether a declaration has cleared the ordinary values, as when f16 steps first round and then overflow."""
    if first.call is None or later.call is None or not _shows_no_cause(first):
        return False
    if first.call.kind is Pass.EXACT:  # A lost term may pass with a declaration, until special values show it again.
        return later.call.is_extreme
    return first.call.kind is Pass.ACCURACY and later.call.kind is Pass.SPECIAL


def _shows_no_cause(failure: Failure) -> bool:
    is_unexplained = all(cause in GUESSES for cause in failure.causes)
    return failure.wrong_output is not None and is_unexplained and _would_recur(failure)


def _points_to(failure: Failure, declaration: str) -> bool:
    if failure.passes_with or not _would_recur(failure):
        return False
    if declaration == "infinities":  # It allows one more value in the place of an Inf, and hides nothing else.
        wrong = failure.mismatches.examples if failure.mismatches else None
        return wrong is not None and not np.isfinite(wrong.got).any()
    return any(cause.declaration == declaration for cause in failure.causes)


def _would_recur(failure: Failure) -> bool:
    """Whether a second check that passes says anything. It has no requirements, and a race may not show in it."""
    return not (failure.illegal_writes or failure.requirement or failure.is_intermittent)
