"""Compile GoogleTest programs, for the tests and the runner benchmark.

GoogleTest comes from Debian's `googletest` package, or from the installed copy that GTEST_PREFIX names.
"""

import os
import shutil
import subprocess
from pathlib import Path

SOURCES = Path("/usr/src/googletest/googletest")


def why_not():
    if shutil.which("g++") is None or not SOURCES.is_dir():
        return "needs g++ and GoogleTest's sources (Debian: apt-get install g++ googletest)"
    return None


class Build:
    def __init__(self, folder, level="-O2"):
        self.folder, self._level = folder, level
        if prefix := os.environ.get("GTEST_PREFIX"):
            self._flags = [f"-I{prefix}/include", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgtest"]
        else:
            self._flags = [f"-I{SOURCES}/include"]
            self._flags.append(self.compile("gtest.o", SOURCES / "src/gtest-all.cc", f"-I{SOURCES}", "-c", level))

    def compile(self, name, *arguments):
        subprocess.run(
            ["g++", "-std=c++17", "-pthread", "-o", self.folder / name, *arguments, *self._flags], check=True
        )
        return self.folder / name

    def lend_to(self, lane):
        """Spare a copy of examples/lane the time to compile GoogleTest."""
        if (self.folder / "gtest.o").exists():
            (lane / "build").mkdir(exist_ok=True)
            shutil.copy(self.folder / "gtest.o", lane / "build/gtest-all.o")

    def faulty(self):
        return self.compile("faulty", Path(__file__).parent / "faulty.cc", self._level)
