"""Apply the job's rules to the tests that a command has already run."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence

from kernelproof.jobs.order import Answer
from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.rule import Override, Treatment
from kernelproof.plan.setting import Setting
from kernelproof.results.outcome import Result
from kernelproof.results.phrases import UNCOLLECTED
from kernelproof.targets.detect import detect_target


def apply_rules(
    suite: str, results: Sequence[Result], setting: Setting, environment: Mapping[str, str]
) -> tuple[list[Result], Answer]:
    """The results as the rules judge them, and what is to be said of the rules."""
    if not (setting.rules and results):
        return list(results), Answer()
    setting = dataclasses.replace(setting, environment=environment)
    target, warnings = detect_target(environment, setting.chips)
    venv = environment.get("VIRTUAL_ENV")
    scene = setting.scene(target, suite, python=f"{venv}/bin/python" if venv else sys.executable)
    # A test that a second file holds too has that file's name after its id, which no rule would expect.
    plain_ids = {result.id: result.id.removesuffix(f" [{result.source}]") for result in results}
    by_plain_id = setting.rulebook.treat(scene, {*plain_ids.values()})
    treatments = {}
    for test, plain_id in plain_ids.items():
        if treatment := by_plain_id.get(plain_id):
            rules = tuple(dataclasses.replace(rule, override=Override()) for rule in treatment.rules)
            treatments[test] = Treatment(rules, kernel_case=False)
    overriding = {rule.source for each in by_plain_id.values() for rule in each.rules if rule.override != Override()}
    warnings += (f"{place}: an override cannot reach the command of {suite}" for place in sorted(overriding))
    warnings += setting.rulebook.unknown_versions("the job versions: [{}=VERSION]")
    expectations = Expectations(treatments)
    judged = [expectations.apply(result, ran=not result.reason.startswith(UNCOLLECTED)) for result in results]
    return judged, Answer(warnings=warnings, rules=setting.rulebook.usage())
