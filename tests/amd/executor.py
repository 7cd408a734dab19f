"""What the stand-in runtime calls when the library looks for a kernel or launches one."""

import contextlib
import functools
import hashlib
import os
import tempfile
import threading
from pathlib import Path

import msgspec
import zstandard

from amd import packages
from amd.interpreter import code_objects
from amd.interpreter.dispatch import Program
from amd.interpreter.errors import InterpreterError

_one_launch_at_a_time = threading.Lock()  # LLVM's disassembler is not for several threads.


def has_kernel(file, kernel):
    with _own_faults_in(file):
        return kernel in _packed_kernels(file)


def execute(launch):
    with _own_faults_in(launch.kernel), _one_launch_at_a_time:
        program = _program(launch.file, launch.kernel)
        program.launch(launch.grid, launch.workgroup, launch.arguments, launch.dynamic_lds_bytes)


@contextlib.contextmanager
def _own_faults_in(place):
    """A fault of the interpreter must not look like one of the kernel."""
    try:
        yield
    except InterpreterError:
        raise
    except Exception as error:
        raise InterpreterError(f"the interpreter failed with {error!r} in {place}") from error


@functools.lru_cache(64)
def _program(file, name):
    kernel = msgspec.msgpack.decode(zstandard.decompress(_packed_kernels(file)[name]), type=code_objects.Kernel)
    return Program(kernel, os.environ["KERNELPROOF_TEST_AMD_CHIP"])


@functools.cache
def _packed_kernels(file):
    """The kernels of a file by name, each compressed by itself.

    A file may expand to hundreds of megabytes, of which a test needs one kernel, so the result is kept on disk."""
    digest = hashlib.sha256(Path(code_objects.__file__).read_bytes())
    with file.open("rb") as stream:
        kept = packages.FOLDER / "kernels" / hashlib.file_digest(stream, lambda: digest).hexdigest()
    if kept.exists():
        return msgspec.msgpack.decode(kept.read_bytes())

    kernels = code_objects.read_kernels(code_objects.read_elf(file))
    packed = {kernel.name: zstandard.compress(msgspec.msgpack.encode(kernel), 1) for kernel in kernels}
    kept.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=kept.parent, delete=False) as unfinished:
        unfinished.write(msgspec.msgpack.encode(packed))
    Path(unfinished.name).replace(kept)
    return packed
