"""Recognise a file's format by its content, and find the suites in a folder."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kernelproof.config.text import decode_log, decode_text, lookalike_in, read_bytes
from kernelproof.errors import InputError
from kernelproof.plan import case_lists, categories
from kernelproof.plan.case import Case
from kernelproof.plan.formats import File, Format
from kernelproof.plan.hipblaslt import lint as hipblaslt_lint
from kernelproof.plan.hipblaslt import reader as hipblaslt
from kernelproof.plan.includes import INCLUDE, find_include
from kernelproof.plan.logs import reader as logs
from kernelproof.plan.shapes import traces
from kernelproof.plan.tensile import lint as tensile_lint
from kernelproof.plan.tensile import reader as tensile

_YAML = (".yaml", ".yml")
_NOT_TESTS = re.compile(r"logic_yaml.*/|test_data|(^|/)build_client\.yaml$")  # As TensileLite's own discovery has it.
_CASE_LIST = Format(
    re.compile(r"^cases[ \t]*:|^[ \t]*-[ \t]*(\{?[ \t]*op[ \t]*:|\w+:\w+=)", re.MULTILINE | re.IGNORECASE).search,
    lambda file: case_lists.read_yaml_cases(file.text, str(file.path)),
    suffixes=_YAML,
)


FORMATS = (  # The first that fits.
    Format(traces.recognise, traces.read),
    Format(tensile.recognise, tensile.read, tensile_lint.lint, _YAML, _NOT_TESTS),
    Format(hipblaslt.recognise, hipblaslt.read, hipblaslt_lint.lint, suffixes=_YAML),
    Format(logs.recognise, logs.read, is_log=True),
    Format(case_lists.is_problem_lines, lambda file: case_lists.read_problem_lines(file.text, str(file.path))),
    _CASE_LIST,
    Format(logs.has_suspects, logs.read, is_log=True),
)


def open_files(path: Path, includes: Sequence[Path], notes: list[str]) -> Iterator[tuple[Format, File]]:
    for folder in includes:
        if not folder.is_dir():
            raise InputError(f"-I {folder}: there is no such folder")
    if path.is_dir():
        yield from _in_folder(path, includes, notes)
    else:
        data = read_bytes(path)
        text = decode_log(data)
        kind = next((kind for kind in FORMATS if kind.recognise(text)), _CASE_LIST)
        if kind is _CASE_LIST and categories.recognise(text):
            raise InputError(f"{path} has filters for a gtest program, and no cases; give --gtest-filter {path}:NAME")
        if not kind.is_log:
            text = decode_text(data, path)
        yield kind, File(path, text, path.parent, includes, notes)


def read_cases(kind: Format, file: File) -> Iterator[Case]:
    """Read a file. An error at a line with a character such as an en dash also names that."""
    try:
        yield from kind.read(file)
    except InputError as error:
        place = re.match(rf"{re.escape(str(file.path))}:(\d+):", str(error))
        if place and not kind.is_log:  # The reader of logs takes such a character for the plain one.
            line = "".join(file.text.split("\n")[int(place[1]) - 1 : int(place[1])])
            if (remark := lookalike_in(line)) and remark not in str(error):
                raise InputError(f"{error}; {remark}") from None
        raise


def _in_folder(root: Path, includes: Sequence[Path], notes: list[str]) -> Iterator[tuple[Format, File]]:
    """But for those that another includes."""
    paths, suffixes = [], tuple(suffix for kind in FORMATS for suffix in kind.suffixes)
    for folder, subfolders, names in os.walk(root, onerror=_refuse_unreadable):
        subfolders[:] = [name for name in subfolders if not name.startswith(".")]
        for link in filter(Path.is_symlink, (Path(folder, name) for name in subfolders)):
            if not link.resolve().is_relative_to(root.resolve()):
                notes.append(f"{root}: skipped {link}, a link to another folder; give it as an input of its own")
        paths += [Path(folder, name) for name in names if name.lower().endswith(suffixes)]
    includes = [*includes, *sorted({path.parent for path in paths})]
    found, others = [], []
    for path in sorted(paths):
        data = read_bytes(path)
        text = decode_log(data)
        kind = next(
            (kind for kind in FORMATS if path.name.lower().endswith(kind.suffixes) and kind.recognise(text)), None
        )
        if kind and not (kind.left_out and kind.left_out.search(path.relative_to(root).as_posix())):
            found.append((kind, File(path, decode_text(data, path), root, includes, notes)))
        else:
            others.append(path)
    included = {file.path.resolve(): _included(file) for _, file in found}
    inner = set().union(*included.values())
    reached = included.keys() - inner
    while more := {path for each in reached for path in included.get(each, ())} - reached:
        reached |= more
    if others := [path for path in others if path.resolve() not in inner]:
        notes.append(f"{root}: skipped {len(others):,} YAML files that define no tests, such as {others[0]}")
    # Files that only include each other are read too, which names their cycle.
    yield from (pair for pair in found if (path := pair[1].path.resolve()) not in inner or path not in reached)


def _refuse_unreadable(error: OSError) -> None:
    raise InputError(f"{error.filename}: {error.strerror}; make the folder readable, or give the others by name")


def _included(file: File) -> set[Path]:
    paths = (find_include(name, file.path, file.includes) for name in INCLUDE.findall(file.text + "\n"))
    return {path.resolve() for path in paths if path}
