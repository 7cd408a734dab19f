"""List a pytest suite, or run a batch of it: `python pytest_worker.py JOB.json`.

It runs as a script in the user's interpreter, where kernelproof need not be installed. Nothing newer than Python 3.8.
"""

from __future__ import annotations

import json
import os
import platform
import sys
from collections.abc import Generator
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kernelproof.runner.workers.link import GPU_LOCK, Link
else:
    from link import GPU_LOCK, Link

    # The suite must see what `python -m pytest` would: the current folder, and none of ours.
    del sys.modules["link"]
    sys.path[0] = str(Path.cwd())

try:
    import pytest
except ModuleNotFoundError as error:
    sys.exit(f"{error}; install it with: {sys.executable} -m pip install pytest")

_MARKS = ("skip_on", "xfail_on", "flaky_on")


def _skip_reason(report: Any) -> str:
    return str(report.longrepr[2] if isinstance(report.longrepr, tuple) else report.longrepr).replace(
        "Skipped: ", "", 1
    )


def _headline(report: Any) -> str:
    crash = getattr(report.longrepr, "reprcrash", None)
    lines = crash.message.splitlines() if crash else report.longreprtext.splitlines()[-1:]
    return str(lines[0]).replace("E   ", "", 1) if lines else ""


def _marks(item: Any) -> list[Any]:
    source = f"{item.location[0]}:{(item.location[1] or 0) + 1}"
    return [(mark.name, mark.args, mark.kwargs, source) for mark in item.iter_markers() if mark.name in _MARKS]


def _own_files(session: Any) -> list[str]:
    """Return the test files, and the modules that collecting them imported from the project's folders."""
    files = {Path(str(item.fspath)) for item in session.items}
    roots = {Path.cwd(), Path(str(session.config.rootdir))}
    installed = {Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parent}
    for module in list(sys.modules.values()):
        # Without the module's own lookup, since a lazy one would import more.
        name = object.__getattribute__(module, "__dict__").get("__file__") if isinstance(module, ModuleType) else None
        if isinstance(name, str) and roots & (folders := set(Path(name).parents)) and not installed & folders:
            files.add(Path(name))
    return sorted(str(file) for file in files if file.is_file())


class Worker:
    __name__ = "kernelproof-worker"  # The plugin leaves marks to the supervisor where it finds this.

    def __init__(self, job: dict[str, Any]) -> None:
        self.job = job
        self.link = Link(job["fd"], len(job["batch"])) if "fd" in job else None
        self.uncollected: list[tuple[str, str, str, str]] = []
        self.reports: list[Any] = []
        self.exited = self.any_failed = self.is_done = False

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_cmdline_main(self, config: Any) -> Generator[None, Any, None]:
        config.option.maxfail = 0
        if hasattr(config.option, "numprocesses"):  # We are the workers that xdist would start.
            config.option.numprocesses, config.option.dist, config.option.tx = 0, "no", []
        yield

    def pytest_configure(self, config: Any) -> None:
        for name in _MARKS:
            config.addinivalue_line("markers", name)

    @pytest.fixture
    def gpu_lock(self) -> Any:
        """`with gpu_lock():` takes a turn on this worker's GPU, if the run has --gpu-lock."""
        link = self.link
        assert link is not None
        return lambda: link.turn(os.environ.get(GPU_LOCK))

    def pytest_collectreport(self, report: Any) -> None:
        if report.failed:
            self.any_failed = True
            self.uncollected.append(
                (report.nodeid, "failed", f"not collected: {_headline(report)}", report.longreprtext)
            )
        elif report.skipped:
            self.uncollected.append((report.nodeid, "skipped", _skip_reason(report), ""))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: Any) -> bool:
        items: dict[str, Any] = {}
        for item in session.items:
            name, number = item.nodeid, 1
            while name in items:  # One file given twice, or ids that a plugin made.
                number += 1
                name = f"{item.nodeid} #{number}"
            items[name] = item
        if self.link is None:
            versions = {"pytest": pytest.__version__, "pytest's python": platform.python_version()}
            marks = {name: found for name, found in zip(items, map(_marks, items.values())) if found}
            answer = {"tests": list(items), "uncollected": self.uncollected, "versions": versions, "marks": marks}
            answer["files"] = _own_files(session)
            answer["selectors"] = list(map(str, session.config.args))
            answer["root"] = str(session.config.rootdir)
            answer["paths"] = {item.nodeid.partition("::")[0]: str(item.fspath) for item in session.items}
            Path(self.job["answer"]).write_text(json.dumps(answer, default=str))
        else:
            self._run(self.link, items)
        return True

    def _run(self, link: Link, items: dict[str, Any]) -> None:
        batch = self.job["batch"]
        link.send("ready")
        for number, name in enumerate(batch):
            count = link.count()
            if number >= count:
                break
            link.start(name)
            if name not in items:
                link.end(name, "not-run", "it was listed, but this worker did not collect it; give it a stable id")
                continue
            self.reports, self.exited = [], False
            following = items.get(batch[number + 1]) if number + 1 < count else None
            items[name].config.hook.pytest_runtest_protocol(item=items[name], nextitem=following)
            link.end(name, *self._verdict())
        link.send("done", code=int(self.any_failed))
        self.is_done = True

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_makereport(self, call: Any) -> Generator[None, Any, None]:
        self.exited |= call.excinfo is not None and call.excinfo.errisinstance(SystemExit)
        yield

    def pytest_runtest_logreport(self, report: Any) -> None:
        self.reports.append(report)
        self.any_failed |= report.failed

    def _verdict(self) -> tuple[str, str, str]:
        failed = [report for report in self.reports if report.failed or report.outcome == "rerun"]
        logs = [text for title, text in self.reports[-1].sections] if self.reports else []
        detail = "\n".join([*(report.longreprtext for report in failed), *logs])
        if self.exited:
            return "crashed", "it called sys.exit()", detail
        if failed:
            first, reason = failed[0], _headline(failed[0])
            if first.longreprtext.startswith("[XPASS(strict)]"):
                return "xpassed", reason, ""
            if not any(report.failed for report in failed):
                return "flaky", f"a plugin retried it after: {reason}", detail
            if first.when == "setup":
                return "not-run", f"its set-up failed: {reason}", detail
            return "failed", f"its tear-down failed: {reason}" if first.when == "teardown" else reason, detail
        # Subtests report before the test itself does.
        deciding = [report for report in self.reports if report.when == "call" or report.skipped]
        if not deciding:
            return "not-run", "pytest never called it", ""
        if hasattr(deciding[-1], "wasxfail"):
            return "xfailed" if deciding[-1].skipped else "xpassed", deciding[-1].wasxfail, ""
        return ("skipped", _skip_reason(deciding[-1]), "") if deciding[-1].skipped else ("passed", "", "")


if __name__ == "__main__":
    JOB = json.loads(Path(sys.argv[1]).read_text())
    sys.argv = ["pytest", *JOB["arguments"]]
    WORKER = Worker(JOB)
    try:
        CODE = pytest.main(JOB["arguments"], plugins=[WORKER])
    except BaseException:
        # After a takeover, fixtures may be torn down only as the session ends. No failed test explains that error.
        if WORKER.link and WORKER.is_done:
            WORKER.link.send("done", code=0)
        raise
    sys.exit(CODE)
