"""pytest's marks as rules."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from kernelproof.errors import InputError, about, unknown
from kernelproof.plan.rules.conditions import Where
from kernelproof.plan.rules.flakiness import DEFAULT_RATE, parse_rate
from kernelproof.plan.rules.reader import parse_date
from kernelproof.plan.rules.rule import Rule, Verb
from kernelproof.targets.chips import Chips

MARKS = {"skip_on": Verb.SKIP, "xfail_on": Verb.XFAIL, "flaky_on": Verb.FLAKY}
_KEYWORDS = ("reason", "until", "simulator")


class Mark(NamedTuple):
    name: str
    targets: Sequence[object]
    keywords: Mapping[str, object]
    source: str


def rule_of(mark: Mark, chips: Chips) -> Rule:
    with about(f"{mark.source}: {mark.name}"):
        keywords = (*_KEYWORDS, "rate") if MARKS[mark.name] is Verb.FLAKY else _KEYWORDS
        for key in mark.keywords.keys() - keywords:
            raise unknown("keyword", key, keywords)
        if not (mark.targets and mark.keywords.get("reason")):
            raise InputError(f'it needs a chip and a reason, as in {mark.name}("gfx120X", reason="...")')
        if not isinstance(simulator := mark.keywords.get("simulator"), bool | None):
            raise InputError("simulator is True, or False for hardware")
        names = tuple(map(str, mark.targets))
        where = Where(frozenset(chip.name for name in names for chip in chips.select(name)), names, simulator)
        until = parse_date(str(mark.keywords["until"])) if mark.keywords.get("until") else None
        rate = parse_rate(str(mark.keywords.get("rate", DEFAULT_RATE)))
    return Rule(
        source=mark.source,
        reason=str(mark.keywords["reason"]),
        verb=MARKS[mark.name],
        rate=rate,
        until=until,
        where=where,
    )
