"""Rules and marks in a plain pytest run. The plugin loads this only if they are used."""

import re
from collections.abc import Generator, Iterable, Iterator, Sequence

import pytest
from _pytest.runner import runtestprotocol

from kernelproof.errors import unknown
from kernelproof.plan.rules.flakiness import FlakyReruns
from kernelproof.plan.rules.marks import MARKS, Mark
from kernelproof.plan.rules.rule import Treatment, Verb
from kernelproof.plan.setting import Setting
from kernelproof.results.outcome import Outcome
from kernelproof.targets.chip import NEEDS, Target
from kernelproof.targets.chips import Chips

_DASHED = re.compile(r"(skip|xfail)-((?:gfx|sm_).+)")
_TREATMENT = pytest.StashKey[Treatment]()
_FLAKY = "known flaky"  # Among a report's user properties, which xdist's workers pass on.


class TargetName(str):
    """What the `target` fixture gives: the chip's name, which can also be asked about the chip."""

    simulator: bool
    _target: Target
    _chips: Chips

    def __new__(cls, target: Target, chips: Chips) -> "TargetName":
        name = super().__new__(cls, target.chip.name)
        name.simulator, name._target, name._chips = target.simulator, target, chips
        return name

    def matches(self, *names: str) -> bool:
        """Chips and families, as in a rule."""
        return self in [chip.name for name in names for chip in self._chips.select(name)]

    def has(self, need: str) -> bool | None:
        """A type, such as `f8e4m3fnuz` or `tf32`, or `mx`. None if that is not known."""
        if need not in NEEDS:
            raise unknown("type", need, NEEDS)
        return self._target.chip.has(need)


class PytestRules:
    def __init__(self, setting: Setting, target: str | None, *, dashed_marks: bool) -> None:
        self._setting, self._dashed_marks = setting, dashed_marks
        self._target = None if target is None else setting.chips.target(target)
        self._rules = setting.rules  # A mistake in them shows before anything is collected.

    @property
    def target(self) -> Target:
        return self._target or self._setting.host_target

    def target_name(self) -> TargetName:
        return TargetName(self.target, self._setting.chips)

    def apply(self, items: list[pytest.Item], *, supervised: bool) -> list[str]:
        """Returns what is to be said of rules that had no effect. A supervisor decides on our own marks itself."""
        marks = {item.nodeid: found for item in items if (found := list(self._marks(item, supervised)))}
        if not (marks or self._rules):
            return []
        scene, rulebook = self._setting.scene(self.target, "pytest"), self._setting.rulebook
        treatments = rulebook.treat(scene, (item.nodeid for item in items), self._setting.marked(marks))
        for item in items:
            item.stash[_TREATMENT] = treatment = treatments.get(item.nodeid, Treatment())
            if (rule := treatment.deciding) and rule.verb is Verb.SKIP:
                item.add_marker(pytest.mark.skip(reason=rule.reason))
            elif rule and rule.verb is Verb.XFAIL:
                item.add_marker(pytest.mark.xfail(reason=rule.reason, strict=True), append=False)
            if (limit_s := treatment.override.timeout_s) and item.config.pluginmanager.hasplugin("timeout"):
                item.add_marker(pytest.mark.timeout(limit_s), append=False)
        return [f"rules and marks are applied for the target {self.target}", *rulebook.complaints("--kp-version-of")]

    def _marks(self, item: pytest.Item, supervised: bool) -> Iterator[Mark]:
        source = f"{item.location[0]}:{(item.location[1] or 0) + 1}"
        for mark in item.iter_markers():
            if dashed := self._dashed_marks and _DASHED.fullmatch(mark.name):
                yield Mark(f"{dashed[1]}_on", [dashed[2]], {"reason": f"it is marked {mark.name}"}, source)
            elif mark.name in MARKS and not supervised:
                yield Mark(mark.name, mark.args, mark.kwargs, source)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """pytest's xfail also excuses a broken fixture, and ours does not."""
        report = yield
        rule = item.stash.get(_TREATMENT, Treatment()).deciding
        if rule and report.when != "call" and getattr(report, "wasxfail", None) == rule.reason:
            report.outcome = "failed"
            del report.wasxfail
        return report

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_protocol")
    def pytest_set_variables(self, item: pytest.Item) -> Generator[None, object, object]:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in item.stash.get(_TREATMENT, Treatment()).override.env or ():
                patch.setenv(name, value)
            return (yield)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool | None:
        """A known-flaky test that fails is run again, and excused only if its reruns bear the rule out."""
        rule = item.stash.get(_TREATMENT, Treatment()).deciding
        if rule is None or rule.verb is not Verb.FLAKY:
            return None
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reports = runtestprotocol(item, log=False, nextitem=nextitem)
        call = next((report for report in reports if report.when == "call"), None)
        reruns = FlakyReruns(rule.rate)
        while call and call.failed and not reruns.is_settled:
            reruns.outcomes.append(_outcome(runtestprotocol(item, log=False, nextitem=nextitem)))
        if call:
            rate = reruns.describe() if call.failed else ""
            call.user_properties = [*call.user_properties, (_FLAKY, rate)]
            if call.failed and reruns.is_excused:
                call.outcome, call.wasxfail = "skipped", f"{rule.reason}; {rate}"
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True


def flaky_lines(reports: Iterable[object]) -> list[str]:
    said = [
        (getattr(report, "nodeid", ""), str(text))
        for report in reports
        for name, text in getattr(report, "user_properties", ())
        if name == _FLAKY
    ]
    failed = [f"{test}: {text}" for test, text in said if text]
    return [*failed, f"{len(failed):,} of {len(said):,} known-flaky tests failed at first"] if said else []


def _outcome(reports: Sequence[pytest.TestReport]) -> Outcome:
    if any(report.failed for report in reports):
        return Outcome.FAILED
    return Outcome.PASSED if all(report.passed for report in reports) else Outcome.SKIPPED
