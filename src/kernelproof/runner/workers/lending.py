"""Run one of our modules in another interpreter, which has a torch of its own and need not have kernelproof.

That interpreter always gets our kernelproof. It gets the packages that kernelproof needs only where it lacks them, and
it never sees our torch or Triton. As a script, this file uses only the standard library.
"""

from __future__ import annotations

import importlib.metadata
import importlib.util
import json
import runpy
import sys
import sysconfig
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

# For each module that a worker for kernel cases may import, the package that has it.
_NEEDED = {
    "cachetools": "cachetools",
    "ml_dtypes": "ml_dtypes",
    "msgspec": "msgspec",
    "numpy": "numpy",
    "packaging": "packaging",
    "psutil": "psutil",
    "threadpoolctl": "threadpoolctl",
    "yaml": "PyYAML",
}


def arguments(module: str) -> list[str]:
    """Return the arguments with which another interpreter runs a module of ours."""
    folders = {}
    for name in ("kernelproof", *_NEEDED):
        if (spec := importlib.util.find_spec(name)) and spec.origin:
            file = Path(spec.origin)
            folders[name] = str(file.parents[1] if spec.submodule_search_locations else file.parent)
    return [__file__, json.dumps({"module": module, "abi": _abi(), "folders": folders})]


def _abi() -> str:
    return str(sysconfig.get_config_var("SOABI"))


class _Lender:
    """Finds top-level modules, and their versions, in the folders that the other interpreter has named."""

    def __init__(self, folders: dict[str, str]) -> None:
        self._folders = folders

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [self._folders[name]]) if name in self._folders else None

    def find_distributions(self, context: importlib.metadata.DistributionFinder.Context) -> Iterable[object]:
        if context.name not in self._folders:
            return ()
        ours = importlib.metadata.DistributionFinder.Context(name=context.name, path=[self._folders[context.name]])
        return PathFinder.find_distributions(ours)


def main() -> None:
    given = json.loads(sys.argv.pop(1))
    if sys.version_info < (3, 11):  # noqa: UP036  This runs in the user's interpreter.
        sys.exit(f"kernel cases need Python 3.11 or later, and {sys.executable} is {sys.version.split()[0]}")
    if not sys.flags.safe_path:
        del sys.path[0]  # This file's folder.
    missing = [name for name in _NEEDED if importlib.util.find_spec(name) is None]
    if missing and given["abi"] != _abi():
        packages = " ".join(_NEEDED[name] for name in missing)
        sys.exit(
            f"this is another version of Python than kernelproof's, so it needs packages of its own; "
            f"install them with: {sys.executable} -m pip install {packages}"
        )
    lent = {name: folder for name, folder in given["folders"].items() if name == "kernelproof" or name in missing}
    sys.meta_path.insert(0, _Lender(lent))
    runpy.run_module(given["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
