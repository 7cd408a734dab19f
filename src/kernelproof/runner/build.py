"""`kernelproof build`: a run whose tests are builds."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from kernelproof.errors import ExitCode, InputError, SetupError, note
from kernelproof.plan.recipes import Asked, plan_builds
from kernelproof.results.journal import HEADER_FILE, RESULTS_FILE, holds_run, read_run
from kernelproof.runner.drivers.build import KIND, BuildDriver
from kernelproof.runner.run_suites import Request, run_suites
from kernelproof.targets.chips import Chips

OBJECTS = "objects"


def default_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kernelproof/build"


def build(sources: Sequence[Path], asked: Asked, cache: Path | None, request: Request) -> ExitCode:
    driver = build_driver(sources, asked, request.out and request.out / OBJECTS, cache, request.setting.chips)
    if request.out:
        _clear(request.out)
    return run_suites([driver], request)


def build_driver(
    sources: Sequence[Path], asked: Asked, objects: Path | None, cache: Path | None, chips: Chips
) -> BuildDriver:
    notes: list[str] = []
    recipes = plan_builds(sources, asked, chips, notes)
    for text in dict.fromkeys(notes):
        note(text)
    return BuildDriver(recipes, objects, cache)


def _clear(out: Path) -> None:
    """Remove an earlier build's objects, which would be stale. Anything else in the folder is refused."""
    if not holds_run(out) or any(suite.settings.get("kind") != KIND for suite in read_run(out).header.suites):
        if holds_run(out) or (out / OBJECTS).exists():
            raise InputError(
                f"{out} holds a run or objects that `kernelproof build` did not write; give another folder"
            )
        return
    try:
        if (out / OBJECTS).exists():
            shutil.rmtree(out / OBJECTS)
        for name in (RESULTS_FILE, HEADER_FILE):
            (out / name).unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"cannot clear {out}: {error}; give another folder") from error
