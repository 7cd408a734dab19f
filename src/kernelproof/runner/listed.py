"""List a suite, and settle what the rules and marks expect of its tests."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kernelproof.errors import KernelproofError, note
from kernelproof.plan.case import Fate, cases_on
from kernelproof.plan.expectations import Expectations
from kernelproof.plan.rules.rule import Override, Treatment
from kernelproof.plan.setting import Setting
from kernelproof.runner.batch import Limits
from kernelproof.runner.driver import Driver, Listing
from kernelproof.runner.slots import Slot, disk_errors
from kernelproof.runner.supervisor import Workers
from kernelproof.targets.simulators import simulator_sign


@dataclass(frozen=True, slots=True)
class Listed:
    """A suite that is ready to run."""

    driver: Driver
    listing: Listing
    startup_s: float  # How long the listing took, which is the first estimate of a process's start-up.
    expectations: Expectations = dataclasses.field(default_factory=lambda: Expectations({}))
    overridden: Mapping[Override, Driver] = dataclasses.field(default_factory=dict)

    def under(self, override: Override, workers: Workers) -> tuple[Driver, Workers]:
        """Return the driver and the workers for the tests that have this override from a rule."""
        limits = workers.limits
        if override.timeout_s:
            limits = dataclasses.replace(limits, test_s=override.timeout_s, is_overridden=True)
        environment = {**workers.environment, **dict(override.env or ())}
        driver = self.overridden.get(override, self.driver)
        return driver, dataclasses.replace(workers, limits=limits, environment=environment)


def list_suite(driver: Driver, slot: Slot, limits: Limits) -> Listed:
    began, launch = time.monotonic(), slot.take()
    assert launch is not None
    try:
        with disk_errors():
            return Listed(driver, driver.list_tests(launch, limits.startup_s), time.monotonic() - began)
    finally:
        slot.release()


def with_repeats(suite: Listed, times: int) -> Listed:
    """Have the user's own tests repeated. A kernel's check has its repeats among its options."""
    if times == 1 or not suite.driver.is_foreign:
        return suite
    settings = {**suite.listing.settings, "repeat": times}
    return dataclasses.replace(suite, listing=dataclasses.replace(suite.listing, settings=settings))


def with_expectations(suite: Listed, setting: Setting) -> Listed:
    """Leave out the cases that do not exist on this chip, and settle what holds for the other tests."""
    driver, listing = suite.driver, suite.listing
    if not (listing.target or listing.marks or setting.rules):
        return suite
    if listing.targets:
        treatments: dict[str, Treatment] = {}
        for name in dict.fromkeys(listing.targets.values()):
            tests = [test for test in listing.tests if listing.targets[test] == name]
            treatments |= setting.rulebook.treat(setting.scene(setting.chips.detected(name), driver.name), tests)
        return dataclasses.replace(suite, expectations=Expectations(treatments))
    fates: dict[str, Fate] = {}
    if listing.target:
        target = setting.chips.detected(listing.target, simulator=bool(simulator_sign(setting.environment)))
        cases, fates = cases_on(target, listing.cases)
        listing = dataclasses.replace(listing, tests=[case.id for case in cases])
        backend = str(listing.settings["backend"])
        if target.chip.arithmetic and (place := setting.chips.place_of(target.chip)):
            note(f"the checks allow for the arithmetic that {place} gives {target.chip.name}")
    else:
        target, backend = setting.host_target, None
        note(f"rules and marks for {driver.name} are applied for the target {target}")
    scene = setting.scene(target, driver.name, backend, driver.python, listing.versions)
    expectations = Expectations.of(setting.rulebook.treat(scene, listing.tests, setting.marked(listing.marks)), fates)
    overridden = {
        override: driver.varied(override.backend, {"repeat": override.repeat, "declare": override.declare})
        for override in expectations.overrides()
    }
    listing = dataclasses.replace(listing, versions={**scene.versions, **listing.versions})
    return Listed(driver, listing, suite.startup_s, expectations, overridden)


def check_overrides(
    suite: Listed, slot: Slot, limits: Limits, check_variables: Callable[[Mapping[str, str]], None] | None
) -> None:
    """Raise now if a rule's override has variables or a backend that cannot be used."""
    for override, driver in suite.overridden.items():
        if override.env and check_variables:
            check_variables(dict(override.env))
        if override.backend and driver is not suite.driver:
            try:
                list_suite(driver, slot, limits)
            except KernelproofError as error:
                raise type(error)(f"a rule's override, {override}: {error}") from error
