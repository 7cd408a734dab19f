"""`kernelproof list`: the cases on a chip, and all that is known of one of them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof.config.text import read_log
from kernelproof.errors import SetupError
from kernelproof.plan import categories
from kernelproof.plan.case import Case, Effect, cases_on, fates_on
from kernelproof.plan.coverage import gaps_on
from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.rule import Override, Treatment
from kernelproof.plan.setting import Setting
from kernelproof.targets.chip import Target

Listed = tuple[Case, Treatment | None]


def on_target(cases: Sequence[Case], target: Target | None, setting: Setting, backend: str | None) -> list[Listed]:
    if target is None:
        return [(case, None) for case in cases]
    cases, fates = cases_on(target, cases)
    treatments = setting.rulebook.treat(setting.scene(target, backend, backend), (case.id for case in cases))
    expected = Expectations.of(treatments, fates).treatments
    return [(case, expected.get(case.id)) for case in cases]


def as_line(case: Case, treatment: Treatment | None) -> str:
    remarks = [f"unsupported: {case.unsupported}"] if case.unsupported else []
    remarks += _said(treatment) if treatment else ()
    return f"{case.id}  # {'; '.join(remarks)}" if remarks else case.id


def as_object(case: Case, treatment: Treatment | None) -> dict[str, object]:
    found: dict[str, object] = {"id": case.id, "source": case.source, "unsupported": case.unsupported or None}
    if origin := case.origin:
        found |= {"name": origin.name, "category": origin.category, "needs": origin.needs, **origin.facts()}
    if treatment and (rule := treatment.deciding):
        found |= {"expected": rule.verb, "reason": rule.reason, "rule": rule.source}
    if treatment and treatment.override != Override():
        found["override"] = treatment.override.settings()
    return found


def explain(
    text: str, cases: Sequence[Case], targets: Sequence[Target], setting: Setting, backend: str | None
) -> Iterator[str]:
    """The case with this id, or else the first whose id contains the text."""
    text = text.partition("  #")[0].strip()  # A whole line of `list` will do.
    if not (found := [case for case in cases if case.id == text] or [case for case in cases if text in case.id]):
        raise SetupError(f"no case's id contains {text!r}; `kernelproof list` without --explain shows the ids")
    case = found[0]
    yield case.id
    facts = {
        "from": case.source,
        "check": f"unsupported: {case.unsupported}" if case.unsupported else case.id.partition("#")[0],
    }
    if origin := case.origin:
        given = {"entry": origin.name, "category": origin.category, "needs": list(origin.needs), **origin.facts()}
        facts |= {key: value if isinstance(value, str) else ", ".join(value) for key, value in given.items()}
    facts |= {f"on {target}": _on(case, target, setting, backend) for target in targets}
    width = max(len(key) for key, value in facts.items() if value)
    yield from (f"  {key:{width}}  {value}" for key, value in facts.items() if value)
    if len(found) > 1:
        yield f"{len(found):,} ids contain that text, and this is the first; give a whole id to see another"


def _on(case: Case, target: Target, setting: Setting, backend: str | None) -> str:
    if gap := gaps_on(target, [case], setting, backend).get(case.id):
        return f"does not run ({gap.why}): {_with_source(gap.reason, gap.source)}"
    fates = {test: fate for test, fate in fates_on(target, [case]).items() if fate.effect is Effect.MAY_FAIL}
    treatments = setting.rulebook.treat(setting.scene(target, backend, backend), [case.id])
    treatment = Expectations.of(treatments, fates).treatments.get(case.id)
    return "; ".join(["runs", *(_said(treatment) if treatment else ())])


def _with_source(reason: str, source: str) -> str:
    return reason if source in reason else f"{reason} ({source})"


def _said(treatment: Treatment) -> Iterator[str]:
    if deciding := treatment.deciding:
        yield f"{deciding.verb}: {_with_source(deciding.reason, deciding.source)}"
    for rule in treatment.rules:
        if rule.allows:
            yield f"allow {', '.join(rule.allows)}: {_with_source(rule.reason, rule.source)}"
        if rule.override != Override():
            yield f"{rule.override}: {_with_source(rule.reason, rule.source)}"


def holds_categories(name: str) -> bool:
    """Whether an input is a `test_categories.yaml`, which has filters for a gtest program and no kernel cases."""
    return (
        name.lower().endswith((".yaml", ".yml"))
        and Path(name).is_file()
        and bool(categories.recognise(read_log(Path(name))))
    )


def categories_in(names: Sequence[str], target: Target | None, keyword: str | None) -> Iterator[dict[str, str]]:
    """Yield each category's `id`, which can stand in place of a gtest filter, its `filter` and its `source`."""
    for name in names:
        found = categories.read_categories(Path(name), lambda: target.chip.name if target else "")
        for key, category in found.items():
            if (keyword or "") in f"{name}:{key}":
                yield {"id": f"{name}:{key}", "filter": category.filter, "source": category.source}
