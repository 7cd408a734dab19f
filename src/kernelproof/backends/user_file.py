"""A kernel in the user's own Python file."""

from kernelproof.config.python_file import import_file
from kernelproof.errors import InputError, unknown
from kernelproof.ops.variant import Variant


def load_function(spec: str) -> Variant:
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py") or not name:
        raise InputError(f"the backend {spec!r} names no function; write it as FILE.py:FUNC")
    module = import_file(file)
    kernel: object = getattr(module, name, None)
    if isinstance(kernel, Variant):
        return kernel
    if not callable(kernel):
        functions = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{file}: {unknown('function', name, functions or ['(it defines none)'])}")
    return Variant(kernel)
