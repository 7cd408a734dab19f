"""What several commands start from: the chips, the rules, and where they are to hold."""

import datetime
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kernelproof.errors import InputError, note
from kernelproof.plan.rules.conditions import Scene
from kernelproof.plan.rules.rule import Rule, Rulebook
from kernelproof.targets.chip import CHIPS_VARIABLE, Target, chip_files_in

if TYPE_CHECKING:
    from kernelproof.config.yaml_nodes import Node
    from kernelproof.targets.chips import Chips


@dataclass(frozen=True)
class Setting:
    """Nothing is read until it is needed, since a run of empty tests is over in about that time."""

    chip_files: Sequence[Path] = ()
    rule_files: Sequence[Path] = ()
    stated_versions: Sequence[str] = ()  # NAME=VERSION.
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    own_rules: "tuple[Node, str] | None" = None  # Those of a job, and its file.
    rule_file_names: Sequence[str] = ()  # For messages. A job's steps reach its files by other paths than the user.

    @cached_property
    def chips(self) -> "Chips":
        from kernelproof.targets.chips import Chips

        return Chips(self._all_chip_files())

    @cached_property
    def rules(self) -> list[Rule]:
        if not (self.rule_files or self.own_rules):
            return []
        from kernelproof.plan.rules.reader import read_rules, rules_in

        own = rules_in(*self.own_rules, self.chips) if self.own_rules else []
        return own + read_rules(self.rule_files, self.chips, self.rule_file_names)

    @cached_property
    def rulebook(self) -> Rulebook:
        return Rulebook(self.rules, today())

    @cached_property
    def host_target(self) -> Target:
        from kernelproof.targets.detect import detect_target

        target, doubts = detect_target(self.environment, self.chips)
        for text in doubts:
            note(f"{text}; `kernelproof doctor` says more")
        return target

    def has_gpu(self) -> bool:
        return self.host_target.chip.name != "cpu"

    def marked(self, marks: Mapping[str, Sequence[Sequence[Any]]]) -> dict[str, list[Rule]]:
        """pytest's marks, by test."""
        if not marks:
            return {}
        from kernelproof.plan.rules.marks import Mark, rule_of

        return {test: [rule_of(Mark(*each), self.chips) for each in found] for test, found in marks.items()}

    def for_workers(self) -> dict[str, str]:
        """The environment, through which they learn of the user's chips."""
        files = [str(path.absolute()) for path in self._all_chip_files()]
        return {**self.environment, **({CHIPS_VARIABLE: os.pathsep.join(files)} if files else {})}

    def _all_chip_files(self) -> list[Path]:
        return [*chip_files_in(self.environment), *self.chip_files]

    def report_unused_rules(self) -> None:
        for text in self.rulebook.complaints("--version-of"):
            note(text)

    def report_lapsed_rules(self) -> None:
        """Name the rules that do not hold although their author may think so. In a search, many others go unused."""
        for text in (*self.rulebook.expired(), *self.rulebook.unknown_versions("--version-of {}=VERSION")):
            note(text)

    def scene(
        self,
        target: Target,
        suite: str | None = None,
        backend: str | None = None,
        python: str = sys.executable,
        loaded: Mapping[str, str] | None = None,
    ) -> Scene:
        """Describe where tests run. `loaded` has the versions that the suite reports of the libraries it has loaded."""
        from kernelproof.targets.versions import find_versions

        for text in self.stated_versions:
            if not (text.partition("=")[0] and text.partition("=")[2][:1].isdigit()):
                raise InputError(f"{text[:80]} does not state a version; write it as in hipblaslt=1.2.0")
        known = {**(loaded or {}), **dict(text.lower().partition("=")[::2] for text in self.stated_versions)}
        missing = [name for name in self.rulebook.libraries if name not in known]
        return Scene(target, suite, backend, find_versions(missing, python, self.environment) | known)


def today() -> datetime.date:
    """The date in UTC, so that a rule expires on every host at once."""
    return datetime.datetime.now(datetime.UTC).date()
