"""Gives plain pytest kernelproof's rules, marks and fixtures, and a watch on assertions. Each is opt-in."""

import contextlib
import os
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from kernelproof.errors import KernelproofError

if TYPE_CHECKING:
    from kernelproof.plan.pytest_rules import PytestRules, TargetName

_NAME, _WEAK, _WORKER = "kernelproof-rules", "kernelproof-weak-asserts", "kernelproof-worker"
_MARKS = {"skip_on": "skip", "xfail_on": "expect a failure, strictly,", "flaky_on": "excuse an intermittent failure"}
_COMPLAINTS = pytest.StashKey[list[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("kernelproof").addoption
    add("--kp-rules", action="append", default=[], metavar="FILE", help="Skips, xfails, flaky tests and overrides.")
    add("--kp-target", metavar="NAME", help="The chip that rules and marks see. Default: the one that is here.")
    add("--kp-chips", action="append", default=[], metavar="FILE", help="Chips of your own.")
    add("--kp-version-of", action="append", default=[], metavar="NAME=VERSION", help="A library's version, for rules.")
    add("--kp-dashed-marks", action="store_true", help="Also obey marks such as skip-gfx1250 and xfail-gfx120X.")
    add("--kp-weak-asserts", action="store_true", help="List the comparisons that a wrong result would pass.")
    parser.addini("kp_rules", "Rule files, from this file's folder.", type="paths")


def pytest_configure(config: pytest.Config) -> None:
    for name, verb in _MARKS.items():
        config.addinivalue_line(
            "markers", f"{name}(*targets, reason, until=None, simulator=None): {verb} on these chips"
        )
    config.stash[_COMPLAINTS] = []
    option = config.option
    if config.getini("kp_rules") or option.kp_rules or option.kp_target is not None or option.kp_dashed_marks:
        _rules(config)
    if option.kp_weak_asserts:
        config.pluginmanager.register(_WeakAsserts(config))
    if not config.pluginmanager.has_plugin(_WORKER):
        config.pluginmanager.register(_GpuLock())


class _GpuLock:
    """Under `kernelproof run` the worker has this fixture, since it must tell its supervisor of each wait."""

    @pytest.fixture
    def gpu_lock(self) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """`with gpu_lock():` holds the lock of the file that KERNELPROOF_GPU_LOCK names, if that variable is set."""
        from kernelproof.runner.workers.link import GPU_LOCK, Locks

        locks = Locks()
        return lambda: locks.turn(os.environ.get(GPU_LOCK))


class _WeakAsserts:
    """The hooks of `--kp-weak-asserts`."""

    def __init__(self, config: pytest.Config) -> None:
        from kernelproof.verify.weak_asserts import Watcher

        self._config, self._watcher = config, Watcher()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        """Test files are imported after this, and conftest.py has had its chance to set torch's variables."""
        self._watcher.start()

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._watcher.test = nodeid

    def pytest_sessionfinish(self) -> None:
        self._watcher.stop()
        getattr(self._config, "workeroutput", {})[_WEAK] = self._watcher.exported()

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        self._watcher.take_in(getattr(node, "workeroutput", {}).get(_WEAK, ()))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        terminalreporter.section("kernelproof: weak assertions")
        terminalreporter.line("\n".join(self._watcher.summary(self._config.invocation_params.dir)))


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    collected = list(items)  # A rule for a test that -k leaves out is not a rule that matches nothing.
    yield  # Other plugins may add marks.
    everything = list(dict.fromkeys([*collected, *items]))
    if config.pluginmanager.has_plugin(_NAME) or any(
        mark.name in _MARKS for item in everything for mark in item.iter_markers()
    ):
        with _as_usage_error():
            config.stash[_COMPLAINTS] = getattr(config, "workeroutput", {})[_NAME] = _rules(config).apply(
                everything, supervised=config.pluginmanager.has_plugin(_WORKER)
            )


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: Any) -> None:
    """Under xdist, only the workers collect."""
    node.config.stash[_COMPLAINTS] = getattr(node, "workeroutput", {}).get(_NAME) or node.config.stash[_COMPLAINTS]


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    lines = config.stash[_COMPLAINTS]
    reports = [report for group in terminalreporter.stats.values() for report in group]
    if any(getattr(report, "user_properties", None) for report in reports):
        from kernelproof.plan.pytest_rules import flaky_lines

        lines = [*lines, *flaky_lines(reports)]
    if lines:
        terminalreporter.section("kernelproof")
        terminalreporter.line("\n".join(lines))


@pytest.fixture(scope="session")
def target(pytestconfig: pytest.Config) -> "TargetName":
    """The chip's name, such as `gfx942` or `cpu`, with `.matches("gfx120X")`, `.has("f8e4m3")` and `.simulator`."""
    return _rules(pytestconfig).target_name()


def _rules(config: pytest.Config) -> "PytestRules":
    from kernelproof.plan.pytest_rules import PytestRules
    from kernelproof.plan.setting import Setting

    if (rules := config.pluginmanager.get_plugin(_NAME)) is None:
        option = config.option
        files = [*map(Path, option.kp_rules), *config.getini("kp_rules")]
        setting = Setting([*map(Path, option.kp_chips)], files, option.kp_version_of)
        with _as_usage_error():
            rules = PytestRules(setting, option.kp_target, dashed_marks=option.kp_dashed_marks)
        config.pluginmanager.register(rules, _NAME)
    assert isinstance(rules, PytestRules)
    return rules


@contextlib.contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except KernelproofError as error:
        raise pytest.UsageError(f"kernelproof: {error}") from None
