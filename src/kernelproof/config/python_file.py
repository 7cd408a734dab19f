"""The user's own Python files."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from kernelproof.errors import InputError


def import_file(file: str) -> ModuleType:
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"there is no file {file}; give a path from the current folder")
    try:
        return _import(path)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{file}:{lines[-1]}" if lines else file
        raise InputError(f"{place}: importing it raised {type(error).__name__}: {error}") from error


def importable_file(names: Mapping[str, object]) -> str | None:
    """The path by which a command line can load the module that has these globals."""
    path = Path(str(names.get("__file__") or ""))
    if path.suffix != ".py" or not path.is_file():
        return None
    # Loading a script that has no guard would run all of it.
    if names.get("__name__") == "__main__" and b"__main__" not in path.read_bytes():
        return None
    return os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)


def _import(path: Path) -> ModuleType:
    """Import as Python would: from the folder above its packages, so that its own imports work."""
    parts, root = [] if path.stem == "__init__" else [path.stem], path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        parts, root = [root.name, *parts], root.parent
    if str(root) not in sys.path:
        sys.path.insert(0, str(root))
    name = ".".join(parts)
    if len(parts) > 1:
        importlib.import_module(name.rpartition(".")[0])
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"  # Another file has the name, as in old/kernel.py and new/kernel.py.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
