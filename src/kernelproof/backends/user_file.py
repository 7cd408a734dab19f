"""A kernel in the user's own Python file."""

import importlib
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType

from kernelproof.backends.base import Kernel
from kernelproof.errors import InputError, unknown


def load_function(spec: str) -> Kernel:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"the backend {spec!r} names no function; write it as FILE.py:FUNC")
    path = Path(file).resolve()
    if not path.is_file():
        raise InputError(f"the backend {spec!r}: there is no file {file}; give a path from the current folder")
    try:
        module = _import(path)
    except (Exception, SystemExit) as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{file}:{lines[-1]}" if lines else file
        raise InputError(f"{place}: importing it raised {type(error).__name__}: {error}") from error
    kernel: object = getattr(module, name, None)
    if not callable(kernel):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{file}: {unknown('function', name, functions or ['(it defines none)'])}")
    return kernel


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
    if name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name = f"{name}_{len(sys.modules)}"  # Another file has the name, as in old/kernel.py and new/kernel.py.
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
