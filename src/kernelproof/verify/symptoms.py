"""Say what a failure looks like without its sizes and places, so that failures of one bug say the same."""

import re

from kernelproof.numerics.declarations import DECLARATIONS
from kernelproof.ops.base import Pass, Problem
from kernelproof.results.outcome import AND
from kernelproof.verify.verdict import Verdict

_PARTICULARS = re.compile(r"\b(b?f16|f32|f64)\b|(?<![\w.])-?\d[\d,.^]*\w*")


def symptom(problem: Problem, verdict: Verdict) -> str:
    """Bugs that show alike share one. Variants that fail in different ways each add theirs."""
    return AND.join(dict.fromkeys(_one_symptom(problem, each) for each in (verdict, *verdict._wrong)))


def _one_symptom(problem: Problem, verdict: Verdict) -> str:
    """Where the data names no cause, the type tells bugs apart too."""
    if verdict._call is None:
        what = _general(_own_reason(verdict))[:120]
    else:
        kind, theme = verdict._call
        cause = verdict.cause or ""
        when = f" with {theme}" if theme and theme not in cause and not cause.endswith("declared") else ""
        if not cause and not theme:
            when = f" in the {kind} pass of {(*problem.inputs, *problem.outputs)[0].format}"
        what = (
            _general(re.split(r"[:;,] ", cause)[0].replace("term is", "terms are") if cause else "wrong values") + when
        )
    # A library tunes one algorithm anew for each size, and names it first.
    variant = verdict._variant if "(" in verdict._variant else verdict._variant.partition(",")[0]
    return f"{problem.op}{f' ({variant})' if variant else ''}: {what}".replace(AND, " ")


def likeness(verdict: Verdict) -> str:
    """What stays of a symptom as a problem shrinks. Few values show no cause, and another pass may find them first."""
    cause = (verdict.cause or "").partition(":")[0]
    if verdict._call is None:
        return "guards" if verdict._trespassed else _general(_own_reason(verdict))[:120]
    kind, theme = verdict._call
    return cause if cause in DECLARATIONS.values() else f"{theme} {kind is Pass.SPECIAL}"


def _own_reason(verdict: Verdict) -> str:
    return re.sub(rf"^with {re.escape(verdict._variant)}( and \d+ more)?, ", "", verdict.reason)


def _general(text: str) -> str:
    return _PARTICULARS.sub(
        lambda found: "the input's type" if found[1] and "16" in found[1] else found[1] or "N", text
    )
