"""A rule, and what a list of them makes of each test."""

import dataclasses
import datetime
import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from kernelproof.plan.case import Effect, Fate
from kernelproof.plan.rules.conditions import Scene, Subject, Where, Which
from kernelproof.plan.rules.flakiness import DEFAULT_RATE
from kernelproof.results.outcome import AND, Outcome

_FOR_CASES = {"backend", "repeat", "declare"}  # These overrides mean nothing to a gtest or a pytest.

_MOST_UNMATCHED_LINES = 5


class Verb(enum.StrEnum):
    SKIP = "skip"
    XFAIL = "xfail"
    FLAKY = "flaky"
    MAY_FAIL = "may-fail"  # Only from another project's marks.


@dataclass(frozen=True, slots=True)
class Override:
    timeout_s: float | None = None
    backend: str | None = None
    repeat: int | None = None
    env: tuple[tuple[str, str], ...] | None = None
    declare: str | None = None  # Names, with blanks between them.

    def settings(self) -> dict[str, object]:
        values = {each.name: getattr(self, each.name) for each in dataclasses.fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __str__(self) -> str:
        words = (
            self.timeout_s and f"timeout={self.timeout_s:g}s",
            self.backend and f"backend={self.backend}",
            self.repeat and f"repeat={self.repeat}",
            self.declare and f"{self.declare} declared",
            *(f"{name}={value}" for name, value in self.env or ()),
        )
        return " ".join(str(word) for word in words if word)


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Rule:
    source: str
    reason: str
    verb: Verb | None = None
    symptoms: tuple[str, ...] = ()  # It excuses the failures that show one of these, and has no verb.
    rate: float = DEFAULT_RATE  # The share of its runs in which a flaky test may fail.
    allows: tuple[Outcome, ...] = ()
    override: Override = Override()
    until: datetime.date | None = None  # The last day on which it holds.
    where: Where = field(default_factory=Where)
    which: Which = field(default_factory=Which)

    @classmethod
    def of(cls, fate: Fate) -> "Rule":
        return cls(
            source=fate.source, reason=fate.reason, verb=Verb.MAY_FAIL if fate.effect is Effect.MAY_FAIL else Verb.SKIP
        )

    @property
    def decides(self) -> set[str]:
        """Each of these is decided by the first rule that has it."""
        decided = {*self.symptoms, *self.allows, *self.override.settings()}
        return decided | {"outcome"} if self.verb else decided

    @property
    def is_only_for_kernel_cases(self) -> bool:
        return not self.decides - _FOR_CASES - set(self.symptoms)

    def meaning(self) -> str:
        """The same in every process, wherever the rule stands."""
        where = self.where
        places = (
            sorted(where.chips or ()),
            where.simulator,
            where.suites,
            where.backends,
            [f"{a}{b}" for a, b in where.versions],
        )
        meaning = repr((self.verb, self.allows, self.override, places, self.which, *self.symptoms))
        return meaning if self.rate == DEFAULT_RATE else f"{meaning} {self.rate}"

    def has_expired(self, today: datetime.date) -> bool:
        return self.until is not None and self.until < today


@dataclass(frozen=True, slots=True)
class Treatment:
    """The rules that hold for a test, in order."""

    rules: tuple[Rule, ...] = ()
    kernel_case: bool = True

    @property
    def deciding(self) -> Rule | None:
        return next((rule for rule in self.rules if rule.verb), None)

    @property
    def verb(self) -> Verb | None:
        return rule.verb if (rule := self.deciding) else None

    @property
    def override(self) -> Override:
        settings = {name: value for rule in reversed(self.rules) for name, value in rule.override.settings().items()}
        settings = {name: value for name, value in settings.items() if self.kernel_case or name not in _FOR_CASES}
        return dataclasses.replace(Override(), **settings)  # type: ignore[arg-type]

    def knowing(self, symptom: str) -> Rule | None:
        """One variant's known fault does not excuse another's."""
        found = [
            next((rule for rule in self.rules if any(text in part for text in rule.symptoms)), None)
            for part in symptom.lower().split(AND)
        ]
        return found[0] if all(found) else None

    def allowing(self, outcome: Outcome) -> Rule | None:
        return next((rule for rule in self.rules if outcome in rule.allows), None)


class Rulebook:
    """It remembers which rules it has had no use for."""

    def __init__(self, rules: Sequence[Rule], today: datetime.date) -> None:
        self.rules = [rule for rule in rules if not rule.has_expired(today)]
        self._today = today
        self._expired = {rule.source: rule for rule in rules if rule.has_expired(today)}
        self._in_force: set[Rule] = set()
        self._used: set[Rule] = set()
        self._unknown_versions: dict[str, Rule] = {}

    @property
    def libraries(self) -> list[str]:
        """Those whose versions some rule asks for."""
        return sorted({name for rule in self.rules for name, _ in rule.where.versions})

    def treat(
        self, scene: Scene, tests: Iterable[str], marks: Mapping[str, Sequence[Rule]] | None = None
    ) -> dict[str, Treatment]:
        """Say how to treat each test that some rule holds for. A test's own `marks` come after the rules."""
        treatment_of, kernel_cases = self.treatment_in(scene), scene.has_kernel_cases
        treatments = {test: found for test in (tests if self.rules else ()) if (found := treatment_of(test))}
        for name, own in (marks or {}).items():
            self._expired |= {rule.source: rule for rule in own if rule.has_expired(self._today)}
            if holding := tuple(rule for rule in own if not rule.has_expired(self._today) and rule.where.holds(scene)):
                treatments[name] = Treatment(treatments.get(name, Treatment()).rules + holding, kernel_cases)
        return treatments

    def treatment_in(self, scene: Scene) -> Callable[[str], Treatment | None]:
        """Find the rules that are in force, and return a function that says how they treat one test."""
        kernel_cases = scene.has_kernel_cases
        rules = [rule for rule in self.rules if rule.where.holds(scene)]
        self._in_force.update(rules)
        for rule in self.rules:
            if rule.where.holds_but_for_versions(scene):
                self._unknown_versions |= {name: rule for name, _ in rule.where.versions if name not in scene.versions}
        rules = [rule for rule in rules if kernel_cases or not rule.is_only_for_kernel_cases]

        def treatment_of(test: str) -> Treatment | None:
            subject = Subject(test)
            holding = tuple(rule for rule in rules if rule.which.holds(subject))
            self._used.update(holding)
            return Treatment(holding, kernel_cases) if holding else None

        return treatment_of

    def usage(self) -> dict[str, bool]:
        """The rules that were in force, by their place, and whether each has matched a test."""
        return {rule.source: rule in self._used for rule in self._in_force}

    def expired(self) -> list[str]:
        return [
            f"{rule.source}: this rule expired on {rule.until}, and no longer holds" for rule in self._expired.values()
        ]

    def unknown_versions(self, way_out: str) -> list[str]:
        """`way_out` has a field for the library."""
        return [
            f"{rule.source}: the version of {name} is not known, so this rule does not hold; "
            f"give {way_out.format(name)}"
            for name, rule in self._unknown_versions.items()
            if rule not in self._in_force
        ]

    def complaints(self, version_flag: str) -> list[str]:
        lines = self.expired()
        unused = self._in_force - self._used
        lines += complaints_about_unmatched([rule for rule in self.rules if rule in unused])
        lines += self.unknown_versions(f"{version_flag} {{}}=VERSION")
        if others := [
            rule.source
            for rule in self.rules
            if rule not in self._in_force and rule not in self._unknown_versions.values()
        ]:
            shown = ", ".join(others[:10]) + (f" and {len(others) - 10:,} more" if len(others) > 10 else "")
            lines.append(
                f"rules that match no test, since they are for another target, backend, suite or version: {shown}"
            )
        return lines


def complaints_about_unmatched(rules: Sequence[Rule]) -> list[str]:
    """Name the rules that held where tests ran, and were used for none of them.

    Many of them share a line for each file, as when a few cases run with a whole library's rules.
    """
    complaints, plain = [], []
    for rule in rules:
        if rule.is_only_for_kernel_cases and not (rule.where.backends or rule.which.ops or rule.which.fields):
            keys = "`symptom`" if rule.symptoms else "its override"
            hint = f"{keys} applies only to kernel cases, and not to gtest, CTest or pytest tests"
            complaints.append(f"{rule.source}: this rule matches no test; {hint}")
        else:
            plain.append(rule.source)
    if len(plain) <= _MOST_UNMATCHED_LINES:
        return complaints + [f"{source}: this rule matches no test" for source in plain]
    lines_by_file: dict[str, list[str]] = {}
    for file, _, line in (source.rpartition(":") for source in plain):
        lines_by_file.setdefault(file, []).append(line)
    for file, lines in lines_by_file.items():
        complaints.append(f"{file}: the rules at these lines match no test: {', '.join(lines)}")
    return complaints
