"""Recognise KernelBench's files without running them, since making one's inputs takes gigabytes."""

import re
from pathlib import Path

from kernelproof.config.text import decode_log, read_bytes
from kernelproof.plan.case import Case

_PARTS = [
    re.compile(rf"^{start}\b", re.MULTILINE)
    for start in (r"class\s+Model", r"def\s+get_inputs", r"def\s+get_init_inputs")
]


def cases_in(path: Path) -> list[Case]:
    """The case of such a file, or those of a folder that holds them and no YAML, in the order of their numbers."""
    if path.is_dir():
        files = [] if any(path.glob("*.y*ml")) else sorted(path.glob("*.py"), key=_number_and_name)
    else:
        files = [path] if path.suffix == ".py" else []
    return [Case(f"{file}:Model", str(file)) for file in files if file.is_file() and _is_kernelbench(file)]


def _is_kernelbench(file: Path) -> bool:
    text = decode_log(read_bytes(file))
    return all(part.search(text) for part in _PARTS)


def _number_and_name(file: Path) -> tuple[int, str]:
    number = file.name.partition("_")[0]
    return int(number) if number.isdecimal() else 0, file.name
