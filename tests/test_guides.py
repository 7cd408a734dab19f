"""The guides are followed to the letter.

A block that starts with a file's name in a comment is that file. In a console block each command must exit with 0, or
as its comment says, and print the lines below it in that order, where ... stands for anything.
"""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from code_objects import needs_clang
from support import EXAMPLES

GUIDES = {
    "tutorial": (),
    "triton": pytest.mark.triton,
    "dlpack": pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed"),
    "lane": (),
    "release": needs_clang,
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks) for name, marks in GUIDES.items()])
@pytest.mark.slow
def test_a_guide(name, tmp_path, request):
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    if name == "lane":
        request.getfixturevalue("gtest_build").lend_to(tmp_path / "examples/lane")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["XDG_CACHE_HOME"], folder = str(tmp_path / "cache"), tmp_path
    page = (EXAMPLES.parent / f"docs/guides/{name}.md").read_text()
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language != "console":
            (folder / re.match(r"# (\S+)\n", block)[1]).write_text(block)
            continue
        for command, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            done = subprocess.run(
                ["bash", "-c", command],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                check=False,
            )
            assert done.returncode == int(command.partition("# exits with ")[2] or 0), f"{command}\n{done.stdout}"
            printed = iter(done.stdout.splitlines())
            for line in shown.splitlines():
                pattern = ".*".join(map(re.escape, line.strip().split("...")))
                assert any(re.fullmatch(pattern, each.strip()) for each in printed), f"{line}\n{done.stdout}"
            if moved := re.match(r"cd (\S+)", command):
                folder /= moved[1]
