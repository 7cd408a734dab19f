"""Say what a failure looks like without its sizes and places, so that failures of one bug say the same."""

import re

from kernelproof.ops.base import Pass, Problem
from kernelproof.results.outcome import AND
from kernelproof.verify.failure import Failure
from kernelproof.verify.verdict import Verdict

_NUMBERS_AND_TYPES = re.compile(r"\b(?P<narrow>b?f16)\b|(?<![\w.])-?\d[\d,.^]*\w*")


def symptom(problem: Problem, verdict: Verdict) -> str:
    """Bugs that show alike share one. Variants that fail in different ways each add theirs."""
    failures = filter(None, (verdict.findings.failure, *verdict.findings.failures))
    return AND.join(dict.fromkeys(_of_one_variant(problem, failure) for failure in failures))


def likeness(verdict: Verdict) -> str:
    """What stays of a symptom as a problem shrinks. Few values show no cause, and another pass may find them first."""
    failure = verdict.findings.failure
    if failure is None:
        return _without_particulars(verdict.reason)
    if failure.wrong_output is None or failure.call is None:
        return "guards" if failure.illegal_writes else _without_particulars(failure.message)
    return failure.passes_with or f"{failure.call.distribution} {failure.call.kind is Pass.SPECIAL}"


def _of_one_variant(problem: Problem, failure: Failure) -> str:
    # A library tunes one algorithm anew for each size, and names it first.
    variant = failure.variant if "(" in failure.variant else failure.variant.partition(",")[0]
    return f"{problem.name}{f' ({variant})' if variant else ''}: {_what(problem, failure)}".replace(AND, " ")


def _what(problem: Problem, failure: Failure) -> str:
    if failure.wrong_output is None or failure.call is None:
        for write in failure.illegal_writes[:1]:
            return (
                f"the kernel {'wrote out of bounds around' if write.damage else 'changed its input'} {write.spec.name}"
            )
        if failure.wrong_output is not None:  # In a requirement's call.
            return failure.causes[0].name if failure.causes else f"wrong values with {failure.requirement} required"
        return _without_particulars(failure.message)
    kind, distribution = failure.call.kind, failure.call.distribution
    what = "wrong values" if failure.mismatches else "values that are wrong together"
    if failure.causes:
        what = failure.causes[0].name
    if distribution and distribution not in what and not (failure.passes_with or failure.call.is_extreme):
        return f"{what} with {distribution}"
    if distribution or failure.causes:
        return what
    # Where the data names no cause, the type tells bugs apart too.
    return f"{what} in the {kind} pass of {(*problem.inputs, *problem.outputs)[0].format}"


def _without_particulars(message: str) -> str:
    """Generalise a message that the kernel or its library wrote."""
    return _NUMBERS_AND_TYPES.sub(lambda found: "the input's type" if found["narrow"] else "N", message)[:120]
