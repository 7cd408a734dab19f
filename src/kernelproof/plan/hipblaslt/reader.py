"""From a file and its includes to cases."""

import re
from collections.abc import Iterator, Sequence

from kernelproof.config.yaml_nodes import Node, load_foreign_yaml, to_python, walk
from kernelproof.errors import InputError
from kernelproof.plan.case import MOST_CASES, Case
from kernelproof.plan.formats import File, remarks
from kernelproof.plan.hipblaslt.expansion import Expander, Values, is_plain
from kernelproof.plan.hipblaslt.filters import read_known_bugs
from kernelproof.plan.hipblaslt.records import Records, Seen
from kernelproof.plan.hipblaslt.schema import read_schema
from kernelproof.plan.includes import Joined
from kernelproof.plan.refusals import mistyped_keys, refuse_mistyped_keys

recognise = re.compile(r"^(include|Tests|Known bugs|Arguments|Datatypes|Definitions)[ \t]*:", re.MULTILINE).search
_TABLES = ("Defaults", "Dictionary lists to expand", "Lists to not expand", "Functions")
_SECTIONS = (*_TABLES, "Tests", "Known bugs", "Arguments", "Datatypes", "include")


def load(file: File) -> tuple[Joined, list[Node]]:
    joined = Joined(file.path, file.text, file.includes)
    return joined, load_foreign_yaml(joined.text, joined.place)


def read(file: File) -> Iterator[Case]:
    seen = Seen()
    yield from expand(*load(file), seen)
    if seen.repeats:
        file.notes.append(f"{file.path}: {seen.repeats:,} cases repeat an earlier one, and are left out")
    for place, slip in seen.slips.items():
        file.notes.append(f"{place}: {slip.text}, so its cases are unsupported; {slip.fix}")
    if seen.unset:
        file.notes.append(f"{file.path}: declared fields that have no value count as 0: {', '.join(seen.unset)}")
    if seen.assumed:
        file.notes.append(
            f"{file.path}: unknown fields are taken to change nothing at their default: {', '.join(seen.assumed)}"
        )
    if seen.empty:
        file.notes.append(
            f"{len(seen.empty):,} entries have an empty list or range, and give no case: {', '.join(seen.empty[:5])}"
        )


def expand(joined: Joined, documents: Sequence[Node], seen: Seen) -> Iterator[Case]:
    refuse_mistyped_keys(documents, _SECTIONS, joined.place)
    suites = [_Suite(document, joined) for document in documents if document.get("Tests").items]
    total = 0
    for suite in suites:  # All are counted before any is made, so that too many are refused at once.
        total = suite.count(total)
    for suite in suites:
        yield from suite.cases(seen)


class _Suite:
    """One document."""

    def __init__(self, document: Node, joined: Joined) -> None:
        self._document, self._joined = document, joined
        tables = {name: to_python(document.get(name)) for name in _TABLES}
        self._defaults: Values = tables["Defaults"] if isinstance(tables["Defaults"], dict) else {}
        self._expander = Expander(tables)
        # Other defaults stay out of an entry, which is copied for each of its rows.
        carried = {key: value for key, value in self._defaults.items() if not is_plain(value) or key in ("M", "N", "K")}
        tests = document.get("Tests")
        values = to_python(tests)
        self._entries: list[tuple[Node, Values]] = []
        for node, entry in zip(tests.items, values if isinstance(values, list) else [values], strict=True):
            if not isinstance(entry, dict):
                raise InputError(f"{joined.place(node.line)}: a test is a mapping, such as {{name: NAME, M: 128}}")
            self._entries.append((node, carried | entry))

    def count(self, total: int) -> int:
        for node, entry in self._entries:
            try:
                if (total := total + self._expander.count(entry)) > MOST_CASES:
                    raise InputError(
                        f"this makes {total:,} cases or more, and the limit is {MOST_CASES:,}; shorten the lists"
                    )
            except InputError as error:
                raise InputError(f"{self._joined.place(node.line)}: {error}") from None
        return total

    def cases(self, seen: Seen) -> Iterator[Case]:
        document, place = self._document, self._joined.place
        if not (fields := read_schema(document, place)):
            raise InputError(
                f"{place(document.get('Tests').line)}: no `Arguments` say what fields these tests have; include the "
                "file that declares them, such as hipblaslt_common.yaml"
            )
        rows = [name for name in to_python(document.get("Dictionary lists to expand")) or () if isinstance(name, str)]
        for section in ("Defaults", "Known bugs"):
            refuse_mistyped_keys(walk(document.get(section), set()), {*fields, *rows}, place)
        slips = self._slips_in_tests({*fields, *rows}, seen)
        bugs, source = read_known_bugs(document, place), place(document.get("Defaults").line)
        try:
            records = Records(fields, self._defaults, bugs, slips, seen)
            for (node, entry), comments in zip(self._entries, self._remarks(), strict=True):
                source = place(node.line)
                yield from records.cases(self._expander.blocks(entry), source, comments)
        except InputError as error:
            raise InputError(f"{source}: {error}") from None

    def _slips_in_tests(self, known: set[str], seen: Seen) -> dict[str, str]:
        """What is wrong with each mistyped key.

        hipBLASLt's own suite has had such a key. One in an included file therefore costs only the cases that have it.
        """
        slips: dict[str, str] = {}
        for slip in mistyped_keys(walk(self._document.get("Tests"), set()), known):
            place = self._joined.place(slip.line)
            message = f"{place}: {slip.text}; {slip.fix}"
            if not self._joined.is_included(slip.line):
                raise InputError(message)
            slips.setdefault(slip.key, message)
            seen.slips[place] = slip
        return slips

    def _remarks(self) -> Iterator[tuple[tuple[str, str], ...]]:
        """An entry has the comments in it, and those right above it that are not indented further."""
        lines = self._joined.text.split("\n")

        def indent(number: int) -> int:
            return len(lines[number]) - len(lines[number].lstrip())

        starts = []
        for node, _ in self._entries:
            first = start = node.line - 1
            while start and lines[start - 1].lstrip().startswith("#") and indent(start - 1) <= indent(first):
                start -= 1
            starts.append(start)
        for start, end in zip(starts, [*starts[1:], self._document.get("Tests").last_line], strict=True):
            yield tuple(remarks(lines[start:end]))
