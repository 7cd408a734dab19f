"""The ids of the built-in suites: the drawn ones from the files beside each operation, and the listed ones."""

import inspect
from pathlib import Path

from kernelproof.errors import SetupError
from kernelproof.ops import parse_problem
from kernelproof.ops.base import Op
from kernelproof.ops.suite_parts import Suite

DRAWN_SUITES = ("edges", "huge")
SUITES = ("smoke", *DRAWN_SUITES)
HEADING = "## "  # In a file of drawn problems, it starts the line that names the next family.


def suite_ids(operation: Op, suite: str) -> list[str]:
    """List one operation's part of a suite, with that of the records that a key selects under its name."""
    records = dict.fromkeys([operation, *operation.specialised_by.values()])
    return [each for op in records for each in own_ids(op, suite)]


def own_ids(op: Op, suite: str) -> list[str]:
    ids = []
    if suite in DRAWN_SUITES:
        if not (path := drawn_file(op, suite)).exists():
            raise SetupError(f"{path} is missing; install kernelproof again, or in a clone run `make suites`")
        ids += [each for section in read_sections(path).values() for each in section]
    ids += [str(parse_problem(f"{op.name}:{keys}")) for keys in op.suites.get(suite, Suite()).listed]
    return list(dict.fromkeys(ids))


def drawn_file(op: Op, suite: str) -> Path:
    return Path(inspect.getfile(op.problem_class)).with_name(f"{op.name}.{suite}.txt")


def read_sections(path: Path) -> dict[str, list[str]]:
    """Read the ids of a file of drawn problems, by their headings."""
    _, *sections = path.read_text(encoding="utf-8").split(f"\n{HEADING}")
    return {heading: list(filter(None, ids)) for heading, *ids in map(str.splitlines, sections)}
