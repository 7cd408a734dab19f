"""Build-only cases. A compiler may crash or hang, so each runs in a worker."""

import collections
import hashlib
import importlib.metadata
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kernelproof.binaries.compilers import find_compiler
from kernelproof.binaries.names import processor
from kernelproof.binaries.recipe import Recipe
from kernelproof.errors import InputError, SetupError
from kernelproof.processes import Child
from kernelproof.runner.channel import ChannelSession
from kernelproof.runner.driver import Driver, Launch, Listing, Session

KIND = "build"


class BuildDriver(Driver):
    name = KIND

    def __init__(self, recipes: Sequence[Recipe], out: Path | None, cache: Path | None) -> None:
        """Take the recipes to build. With no `out`, each object is removed once it has been audited."""
        self._recipes = {recipe.id: recipe for recipe in recipes}
        self._out, self._cache = out and out.absolute(), cache and cache.absolute()
        self._names = collections.Counter(map(_file_name, recipes))

    def list_tests(self, launch: Launch, limit_s: float) -> Listing:
        languages, versions = {recipe.language for recipe in self._recipes.values()}, dict[str, str]()
        for language in sorted(languages - {"Triton"}):
            find_compiler(language, launch.environment)
        try:
            versions |= {"triton": importlib.metadata.version("triton")} if "Triton" in languages else {}
        except importlib.metadata.PackageNotFoundError:
            raise SetupError("a Triton source needs triton; install it with: pip install triton") from None
        sources = {name: recipe.place for name, recipe in self._recipes.items()}
        targets = {name: recipe.target for name, recipe in self._recipes.items()}
        return Listing(list(self._recipes), [], sources, {"kind": KIND}, versions, targets=targets)

    def start(self, batch: Sequence[str], launch: Launch) -> Session:
        cases = [
            (self._recipes[name], str((self._out or launch.folder) / self._path(self._recipes[name]))) for name in batch
        ]

        def spawn(fd: int) -> Child:
            job = launch.folder / "job.json"
            job.write_bytes(msgspec.json.encode({"fd": fd, "cases": cases, "cache": self._cache and str(self._cache)}))
            command = [sys.executable, "-u", "-P", "-m", "kernelproof.runner.workers.build_worker", str(job)]
            return Child(command, launch.environment, None, [fd])

        return ChannelSession(spawn)

    def at_base(self, base: str) -> Driver:
        raise InputError("a build has no base; leave --base out")

    def _path(self, recipe: Recipe) -> Path:
        name = _file_name(recipe)
        if self._names[name] > 1:
            name = f"{hashlib.sha256(recipe.id.encode()).hexdigest()[:8]}_{name}"
        return Path(processor(recipe.target), name)


def _file_name(recipe: Recipe) -> str:
    stem = "_".join(filter(None, (Path(recipe.source).stem, re.sub(r"\(.*", "", recipe.kernel))))
    return f"{stem}_{recipe.target.replace(':', '-')}.{'cubin' if recipe.target.startswith('sm_') else 'hsaco'}"
