"""Move a Python process onto the test bed as it starts. `run` puts this folder on PYTHONPATH, so workers follow."""

import importlib.util
import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))

from amd import packages


class Interpreter:
    """Imports the interpreter at the first launch, since most processes launch nothing and should not load NumPy."""

    def __getattr__(self, name):
        return getattr(importlib.import_module("amd.executor"), name)


def restart_under_the_newer_loader():
    """The library needs a newer glibc than the machine may have. `sys.executable` stays what it was."""
    folders = ":".join(filter(None, [str(packages.LIBRARIES), os.environ.get("LD_LIBRARY_PATH")]))
    options = ["--argv0", sys.executable, "--library-path", folders]
    os.execv(packages.LOADER, [packages.LOADER, *options, sys.executable, *sys.orig_argv[1:]])


def load_the_stand_in(chip):
    from kernelproof.standin.runtime import load_stand_in, runtime_needed_by, usual_compute_units

    stand_in = load_stand_in(runtime_needed_by(packages.LIBRARIES / "libhipblaslt.so.1"))
    if chip.startswith("gfx9"):
        stand_in.pose_as(f"{chip}:sramecc+:xnack-", compute_units=usual_compute_units(chip), wave_size=64)
    else:
        stand_in.pose_as(chip, compute_units=usual_compute_units(chip), wave_size=32)
    stand_in.executor = Interpreter()


if importlib.util.find_spec("kernelproof"):  # Any other Python, such as the system's, is left alone.
    if not packages.LOADER.samefile("/proc/self/exe"):
        restart_under_the_newer_loader()
    load_the_stand_in(os.environ["KERNELPROOF_TEST_AMD_CHIP"])
