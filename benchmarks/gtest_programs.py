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
    def __init__(self, folder, level="-O2", *, objects=None):
        """Builds of one level may share the folder `objects`, and then compile each source once."""
        self.folder, self._level, self._objects = folder, level, objects or folder
        if prefix := os.environ.get("GTEST_PREFIX"):
            self._include = f"-I{prefix}/include"
            self._library = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lgtest"]
        else:
            self._include = f"-I{SOURCES}/include"
            self._library = [self._object(SOURCES / "src/gtest-all.cc", f"-I{SOURCES}")]

    def _compile(self, output, *arguments):
        subprocess.run(["g++", "-std=c++17", "-pthread", self._include, "-o", output, *arguments], check=True)
        return output

    def _object(self, source, *flags):
        output = self._objects / f"{source.stem}.o"
        return output if output.exists() else self._compile(output, "-c", self._level, source, *flags)

    def compile(self, name, *arguments):
        return self._compile(self.folder / name, *arguments, *self._library)

    def lend_to(self, lane):
        """Spare a copy of examples/lane the time to compile GoogleTest."""
        if (self._objects / "gtest-all.o").exists():
            (lane / "build").mkdir(exist_ok=True)
            shutil.copy(self._objects / "gtest-all.o", lane / "build/gtest-all.o")

    def faulty(self):
        return self.compile("faulty", self._object(Path(__file__).parent / "faulty.cc"))
