"""The stand-in for the HIP runtime: its ABI, and how it is built."""

import re
import subprocess
import sys

import pytest
from amd.packages import PREFIX, RUN, why_no_test_bed

from kernelproof.errors import SetupError
from kernelproof.standin.build import SOURCE, build_runtime

needs_test_bed = pytest.mark.skipif(why_no_test_bed() is not None, reason=why_no_test_bed() or "")


@needs_test_bed
def test_its_numbers_and_offsets_are_those_of_hips_header():
    def body_of(declaration):
        return SOURCE.read_text().partition(declaration)[2].partition("};")[0]

    errors = re.findall(r"k(\w+) = [1-9]", body_of("enum Error {"))
    attributes = re.findall(r"k(\w+) = ", body_of("enum Attribute {"))
    fields = re.findall(r" (?!unused)(\w+)(?:\[\d+\])?;", body_of("struct Properties {"))
    assert min(map(len, (errors, attributes, fields))) >= 3
    equal = [("hipSuccess", "standin::kSuccess"), ("sizeof(hipDeviceProp_t)", "sizeof(standin::Properties)")]
    equal += [(f"hipError{name}", f"standin::k{name}") for name in errors]
    equal += [(f"hipDeviceAttribute{name}", f"standin::k{name}") for name in attributes]
    for name in fields:
        equal.append((f"offsetof(hipDeviceProp_t, {name})", f"offsetof(standin::Properties, {name})"))
        equal.append((f"sizeof(hipDeviceProp_t::{name})", f"sizeof(standin::Properties::{name})"))

    lines = ["#include <hip/hip_runtime_api.h>", "#define STANDIN_TYPES_ONLY", f'#include "{SOURCE}"']
    lines += [f"static_assert(long({theirs}) == long({ours}));" for theirs, ours in equal]
    command = ["g++", "-fsyntax-only", "-D__HIP_PLATFORM_AMD__", "-idirafter", PREFIX / "include", "-x", "c++", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)


@needs_test_bed
def test_a_child_process_sees_the_same_chip_and_interpreter():
    child = "import sys, kernelproof.standin.runtime as r; print(r.loaded_stand_in().target, sys.executable)"
    parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {child!r}], check=True)"
    done = subprocess.run([RUN, "gfx1201", sys.executable, "-c", parent], capture_output=True, text=True, check=True)
    assert done.stdout == f"gfx1201 {sys.executable}\n"


def test_without_a_compiler_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match=r"needs a C\+\+ compiler.*install g\+\+"):
        build_runtime("libamdhip64.so.6")


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    with pytest.raises(SetupError, match=r"cannot be built in .*file/kernelproof.*set XDG_CACHE_HOME"):
        build_runtime("libamdhip64.so.6")
