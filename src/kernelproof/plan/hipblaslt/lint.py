"""Mistakes in hipBLASLt's test YAML that its own tools pass over."""

import collections
import difflib
import re
from collections.abc import Iterator, Mapping, Sequence

from kernelproof.config.yaml_nodes import Node, Place, walk
from kernelproof.errors import InputError
from kernelproof.plan.findings import Finding, missed_steppings
from kernelproof.plan.formats import File
from kernelproof.plan.hipblaslt.filters import PLATFORMS, KnownBug, check_pattern, matches, read_known_bugs
from kernelproof.plan.hipblaslt.reader import expand, load
from kernelproof.plan.hipblaslt.records import Seen
from kernelproof.plan.hipblaslt.schema import Field, read_schema
from kernelproof.plan.includes import Joined
from kernelproof.targets.chip import Chip, Target
from kernelproof.targets.chips import Chips

_PATTERNS = ("gpu_arch", "gpu_arch_exclude")
_TABLES = ("Tests", "Defaults", "Functions")
_GROUP = re.compile(r"(?<!\\)\((?:\?:|(?!\?))([^()]*)\)(?![*+?{])")
_MOST_BRANCHES = 256
_FATAL = ("too-long", "bad-pattern")


def lint(files: Sequence[File], chips: Chips, targets: Sequence[Target]) -> Iterator[Finding]:
    bugs: dict[str, KnownBug] = {}
    matched: set[tuple[str, ...]] = set()
    functions: set[str] = set()
    for file in files:
        joined, documents = load(file)
        findings: list[Finding] = []
        for document in documents:
            fields = read_schema(document, joined.place)
            findings += _values(document, fields, joined.place, chips)
            for bug in read_known_bugs(document, joined.place):
                bugs |= {bug.source: bug} if document.get("Tests").items else {}
                findings += _platforms(bug, fields.get(PLATFORMS), chips)
        yield from (*findings, *_repeated_tables(joined))
        seen = Seen()
        try:
            collections.deque(expand(joined, documents, seen), maxlen=0)
        except InputError:
            if not any(finding.code in _FATAL for finding in findings):
                raise
        else:
            matched |= seen.bugs
            functions |= seen.functions
            yield from (
                Finding(each, "no-effect", "this entry gives no case", "mend its empty list or range")
                for each in seen.empty
            )
            reported = {finding.place for finding in findings if finding.code == "no-effect"}
            for place, slip in seen.slips.items():
                if place not in reported:
                    yield Finding(place, "no-effect", slip.text, slip.fix)
    for bug in bugs.values():
        # Known bugs are shared between suites, so one for another function says nothing about these files.
        function = str(bug.conditions.get("function", "*"))
        if function in functions or (functions and "*" in function):
            yield from _unused(bug, matched)


def _repeated_tables(joined: Joined) -> Iterator[Finding]:
    seen: dict[str, int] = {}
    for number, line in enumerate(joined.text.split("\n"), 1):
        if line.startswith(("---", "...")):
            seen.clear()
        elif table := re.match(r"(Tests|Known bugs)\s*:", line):
            if table[1] in seen:
                text = f"this `{table[1]}` replaces the one at {joined.place(seen[table[1]])}, which is ignored"
                yield Finding(joined.place(number), "no-effect", text, "join the two, or start a document with ---")
            seen[table[1]] = number


def _values(document: Node, fields: Mapping[str, Field], place: Place, chips: Chips) -> Iterator[Finding]:
    visited: set[Node] = set()
    for table in _TABLES:
        for mapping in walk(document.get(table), visited):
            for key, node in mapping.value.items() if isinstance(mapping.value, dict) else ():
                if key == PLATFORMS and node.value and table == "Tests":
                    yield Finding(
                        place(node.line),
                        "no-effect",
                        f"the generator overwrites an entry's {key}",
                        "move it to `Known bugs`",
                    )
                elif fields and key not in fields and table == "Tests" and not isinstance(node.value, dict):
                    yield from _undeclared(key, fields, place(node.line))
                for scalar in (each for each in node.items if isinstance(each.value, str)):
                    if key in fields:
                        yield from _fits(fields[key], str(scalar.value), place(scalar.line))
                    if key in _PATTERNS:
                        excluded = mapping.get("gpu_arch_exclude").value if key == "gpu_arch" else ""
                        yield from _pattern(key, str(scalar.value), str(excluded), place(scalar.line), chips)


def _undeclared(key: str, fields: Mapping[str, Field], place: str) -> Iterator[Finding]:
    """Suites carry many keys of their siblings, so only what looks like a slip is reported."""
    spellings = {name.lower().replace("_", ""): name for name in fields}
    near = difflib.get_close_matches(key.lower().replace("_", ""), spellings, n=1, cutoff=0.92)
    if near or key in _PATTERNS:
        fix = f"write {spellings[near[0]]}" if near else "declare it, in a version whose test program reads it"
        yield Finding(place, "no-effect", f"{key} is ignored, since `Arguments` does not declare it", fix)


def _fits(field: Field, value: str, place: str) -> Iterator[Finding]:
    if field.is_text and field.count > 1 and (size := len(value.encode())) >= field.count:
        text = f"{field.name} '{value}' needs {size + 1} bytes with its terminator, and the field has {field.count}"
        yield Finding(place, "too-long", text, f"shorten it to {field.count - 1} characters, or widen the field")
    elif field.labels and value in field.namespace and field.labels.get(value) != field.namespace[value]:
        text = f"{field.name}: {value} is a label of another enum, and its number here means {field.spell(value)}"
        nearest = difflib.get_close_matches(value, field.labels, n=1) or [f"one of {', '.join(field.labels)}"]
        yield Finding(place, "wrong-enum", text, f"write {nearest[0]}")


def _pattern(key: str, pattern: str, excluded: str, place: str, chips: Chips) -> Iterator[Finding]:
    try:
        check_pattern(pattern)
    except InputError as error:
        yield Finding(place, "bad-pattern", *str(error).rsplit("; ", 1))
        return
    amd = [chip for chip in chips if chip.vendor == "amd"]
    if pattern:
        yield from _reach(key, pattern, excluded, place, amd, chips)
    for branch in _branches(pattern) if pattern else ():
        hit = [chip for chip in amd if chip.kind and matches(branch, chip.name) and not _excludes(excluded, chip)]
        classes = {
            "data-centre": [chip.name for chip in hit if chip.kind == "dcgpu"],
            "consumer": [chip.name for chip in hit if chip.kind != "dcgpu"],
        }
        if all(classes.values()):
            (few, strays), (many, meant) = sorted(classes.items(), key=lambda item: len(item[1]))
            text = f"{key} '{pattern}' matches {many} chips, and also the {few} {', '.join(strays)}"
            fix = f"write '{_pattern_for(meant, strays)}', and name any other apart with |"
            if (mended := re.sub(r"(?<=\w)\?", r"\\d", pattern)) != pattern:
                fix = f"a ? makes the digit before it optional; for any digit write '{mended}'"
            yield Finding(place, "too-wide", text, fix)
            return


def _reach(key: str, pattern: str, excluded: str, place: str, amd: Sequence[Chip], chips: Chips) -> Iterator[Finding]:
    """Whether the pattern gets to the chips that it names, as real devices spell them."""
    named = [chip for chip in amd if any(matches(pattern, name) for name in _spellings(chip))]
    for branch in _branches(pattern):
        if not any(matches(branch, name) for chip in amd for name in _spellings(chip)):
            what = f"{key} '{pattern}'" if branch == pattern else f"'{branch}' in {key} '{pattern}'"
            fix = (
                "leave out `gfx`, which is cut off first"
                if "gfx" in branch
                else "mend it, or add the chip with --chips"
            )
            yield Finding(place, "no-chip", f"{what} matches no known chip", fix)
    if named and all(_excludes(excluded, chip) for chip in named):
        yield Finding(place, "no-chip", f"gpu_arch_exclude takes away every chip of '{pattern}'", "mend one of them")
    for chip in named:
        if chip.features and matches(pattern, chip.name) and not matches(pattern, _spellings(chip)[-1]):
            text = f"{key} '{pattern}' misses a real {chip.name}, whose name goes on as in {_spellings(chip)[-1]}"
            yield Finding(place, "no-chip", text, "write (:|$) for the end of the name")
    yield from missed_steppings(place, named, named, chips, "{}")


def _spellings(chip: Chip) -> list[str]:
    names = [chip.name]
    for feature in chip.features:
        names += [f"{name}:{feature}{sign}" for name in names for sign in "+-"]
    return names


def _excludes(pattern: str, chip: Chip) -> bool:
    try:
        return bool(pattern) and matches(pattern, chip.name)
    except re.error:
        return False


def _branches(pattern: str) -> list[str]:
    """Chips that are named apart, as in `942|1201`, are meant."""
    done, open_ = list[str](), [pattern]
    while open_ and len(done) + len(open_) < _MOST_BRANCHES:
        text = open_.pop()
        if group := _GROUP.search(text):
            open_ += [text[: group.start()] + choice + text[group.end() :] for choice in group[1].split("|")]
        else:
            done += [text] if "(" in text or re.search(r"\[[^]]*\|", text) else text.split("|")
    return done


def _pattern_for(meant: Sequence[str], strays: Sequence[str]) -> str:
    """Suggest a pattern: each chip's shortest start that no stray has, and a digit for each that is left."""
    choices: dict[str, None] = {}
    for name in meant:
        digits = name[3:].partition("-")[0]
        starts = (digits[:size] + r"\d" * (len(digits) - size) for size in range(2, len(digits) + 1))
        safe = (each for each in starts if matches(each, name) and not any(matches(each, stray) for stray in strays))
        choices[next(safe, digits)] = None
    return "|".join(choices)


def _platforms(bug: KnownBug, field: Field | None, chips: Chips) -> Iterator[Finding]:
    for name in bug.platforms:
        if chips.find(name) is None:
            fix = "name each chip in full, or add the chip with --chips"
            yield Finding(bug.source, "no-chip", f"{PLATFORMS} has {name}, which is no known chip", fix)
    named = [chip for name in bug.platforms if (chip := chips.find(name))]
    yield from missed_steppings(bug.source, named, named, chips, "{}")
    if field:
        yield from _fits(field, " ".join(bug.platforms), bug.source)


def _unused(bug: KnownBug, matched: set[tuple[str, ...]]) -> Iterator[Finding]:
    winners = {sources[0] for sources in matched if bug.source in sources}
    if not winners:
        fix = (
            "spell the function out: wildcards never match"
            if "*" in str(bug.conditions.get("function"))
            else "mend or remove it"
        )
        yield Finding(bug.source, "dead-rule", "this known bug matches no case", fix)
    elif bug.source not in winners:
        text = f"only the first known bug that matches a case counts, and {min(winners)} comes before this one"
        yield Finding(bug.source, "shadowed-rule", text, "join the platforms of the two, or put the narrower first")
