"""A job and its kinds of step, each with the keys that a job file has for it. docs/reference/jobs.md describes them."""

import dataclasses
import itertools
import math
import re
from dataclasses import dataclass
from pathlib import Path

from kernelproof.config.event import Trigger
from kernelproof.config.keys import (
    DURATION,
    LATER,
    SWITCH,
    TEXT,
    TEXTS,
    VARIABLE,
    VARIABLES,
    WORDS,
    Kind,
    Misplaced,
    choice,
    key,
    matching,
    record,
    several,
    whole,
)
from kernelproof.config.yaml_nodes import Node
from kernelproof.errors import unknown

DEFAULT_FILE = "kernelproof.yaml"
VERSION = 1
MOST_STEPS = 1000
SDK, COMPILER, MACHINE = "sdk", "compiler", "machine"  # The steps that kernelproof adds.
Variables = tuple[tuple[str, str], ...]

# A name is also that of a log file.
_NAME = matching(r"[A-Za-z0-9_][A-Za-z0-9_ .+-]{0,79}", "use up to 80 letters, digits, blanks and . _ + -")
_COUNT = whole(1, 10**9)
_MIN_TESTS = "The fewest tests that it must check. Default: over four fifths of those in the last passing run."
_ALLOW = several(choice("unsupported", "oom"))
_TRIAGE = whole(0, 1000)
_REPEAT = whole(1, 10**6)
_BASE = "A revision to rerun its failures at, an existing build, or false. Default: the job's base."
_LOADS = "The prefix that it must load its libraries from."
_NEEDS_KERNELS = "With loads, it must read some of the prefix's kernels, if there are any."
_GITHUB_EVENTS = {"schedule": Trigger.NIGHTLY, "workflow_dispatch": Trigger.MANUAL}
_EVENT_NAMES = several(choice(*(trigger.value for trigger in Trigger), *_GITHUB_EVENTS))


def _read_events(node: Node, name: str) -> tuple[Trigger, ...]:
    names = _EVENT_NAMES.read(node, name)
    if not names:
        raise Misplaced(node.line, f"{name} names no event, so the step would never run; give one, as in on: nightly")
    return tuple(_GITHUB_EVENTS.get(event) or Trigger(event) for event in names)


def _read_matrix(node: Node, name: str) -> tuple[Variables, ...]:
    """Read a mapping whose lists multiply out, or a list of combinations."""
    if isinstance(node.value, dict):
        axes = []
        for variable, values in node.value.items():
            choices = values.value if isinstance(values.value, list) else [values]
            axes.append([VARIABLES.read(dataclasses.replace(node, value={variable: one}), name)[0] for one in choices])
        if math.prod(map(len, axes)) > MOST_STEPS:
            raise Misplaced(node.line, f"{name} has more combinations than the limit of {MOST_STEPS:,}; give fewer")
        combinations = tuple(itertools.product(*axes))
    else:
        combinations = tuple(VARIABLES.read(item, name) for item in node.items)
    if not (combinations and all(combinations)):
        raise Misplaced(node.line, f"{name} needs variables and their values, as in matrix: {{SPLIT_K: [1, 4]}}")
    if len(set(combinations)) < len(combinations):
        raise Misplaced(node.line, f"{name} has one combination twice; remove one, or give the step a repeat")
    return combinations


_EVENTS = Kind(_read_events, _EVENT_NAMES.schema)
_MATRIX = Kind(
    _read_matrix,
    {"anyOf": [{"type": "object", "additionalProperties": TEXTS.schema}, {"type": "array", "items": VARIABLES.schema}]},
)


@dataclass(frozen=True, kw_only=True)
class Step:
    line: int = 0
    name: str = key(_NAME, "What the step is called in needs, logs and reports.")
    needs: tuple[str, ...] = key(TEXTS, "Earlier steps that must have passed.", ())
    cwd: str = key(TEXT, "The folder that it runs in, and that its paths start from.", ".")
    env: Variables = key(VARIABLES, "Variables for this step.", ())
    total_timeout: float | None = key(DURATION, "The time limit of the whole step.", None)
    on: tuple[Trigger, ...] = key(_EVENTS, "The events that it runs for. Default: all.", ())
    matrix: tuple[Variables, ...] = key(_MATRIX, "Variables with lists of values. It runs for each combination.", ())
    combination: Variables = ()  # The one of its matrix that a scheduled step runs with.


@dataclass(frozen=True, kw_only=True)
class Command(Step):
    run: str = key(TEXT, "A bash script. It may append NAME=VALUE lines to $KERNELPROOF_ENV, for later steps.")
    results: tuple[str, ...] = key(TEXTS, "JUnit or gtest XML files that it must write; * and ** are wildcards.", ())
    timeout: float | None = key(DURATION, "Its time limit.", None)
    min_tests: int | None = key(_COUNT, _MIN_TESTS, None)
    repeat: int = key(_REPEAT, "How often it is run, for as long as it passes.", 1)
    base: str | None = key(TEXT, _BASE, None)
    workers: int = key(whole(1, 1024), "How many processes it runs at once. They share the thread budget.", 1)
    gpu_lock: bool | None = key(SWITCH, "Hold host.gpu_lock while it runs. Default: if it has results or loads.", None)
    loads: str | None = key(TEXT, _LOADS, None)
    needs_kernels: bool = key(SWITCH, _NEEDS_KERNELS, True)


@dataclass(frozen=True, kw_only=True)
class Audit(Step):
    audit: str = key(TEXT, "A code object, a host library, a folder or a prefix.")
    target: tuple[str, ...] = key(TEXTS, "The chips that it must serve. Default: the job's.", ())


@dataclass(frozen=True, kw_only=True)
class Diff(Step):
    diff: tuple[str, ...] = key(TEXTS, "A file or folder of kernels to compare with the base's, or two as [OLD, NEW].")
    base: str | None = key(TEXT, "A revision to compare with, or an existing build. Default: the job's base.", None)
    may_change: tuple[str, ...] = key(TEXTS, "Kernels or files that may differ; * and ? are wildcards.", ())


@dataclass(frozen=True, kw_only=True)
class Tests(Step):
    """A step whose tests kernelproof lists and runs itself."""

    timeout: float = key(DURATION, "The time limit of each test.", 600.0)
    workers: int = key(whole(1, 1024), "Worker processes.", 1)
    keyword: str | None = key(TEXT, "Keep the tests whose id contains this.", None)
    allow: tuple[str, ...] = key(_ALLOW, "Outcomes that do not fail the step.", ())
    triage: int = key(_TRIAGE, "How often each failure is rerun alone.", 3)
    max_failures: int | None = key(_COUNT, "Stop the step, as incomplete, once so many tests have failed.", None)
    base: str | None = key(TEXT, _BASE, None)
    min_tests: int | None = key(_COUNT, _MIN_TESTS, None)


@dataclass(frozen=True, kw_only=True)
class Build(Tests):
    build: tuple[str, ...] = key(TEXTS, "Kernel sources, folders of them, or YAML lists.")
    target: tuple[str, ...] = key(TEXTS, "For sources with no pin. Default: the job's.", ())
    require: tuple[str, ...] = key(TEXTS, "Instructions that the code must have.", ())
    flags: tuple[str, ...] = key(TEXTS, "For clang or nvcc.", ())
    objects: str | None = key(TEXT, "A folder to put the code objects in, for later steps.", None)
    triage: int = key(_TRIAGE, "This has no effect here: a source that fails to build is not compiled again.", 3)


@dataclass(frozen=True, kw_only=True)
class Foreign(Tests):
    """A step that runs the user's own test programs."""

    repeat: int = key(_REPEAT, "How often each test is run, for as long as it passes.", 1)
    loads: str | None = key(TEXT, _LOADS, None)
    needs_kernels: bool = key(SWITCH, _NEEDS_KERNELS, True)
    startup_timeout: float = key(DURATION, "The time limit until a process's first test.", 600.0)
    harmless_exit: tuple[int, ...] = key(several(whole(0, 255)), "Exit codes outside tests that are no failure.", ())


@dataclass(frozen=True, kw_only=True)
class Gtest(Foreign):
    gtest: tuple[str, ...] = key(TEXTS, "A GoogleTest program, a list of them, or a pattern with * or **.")
    filter: str | None = key(TEXT, "As its own --gtest_filter, or a category as in test_categories.yaml:quick.", None)
    args: tuple[str, ...] = key(WORDS, "Further arguments, as one string.", ())

    @property
    def is_one_program(self) -> bool:
        """Whether the step's one suite has the step's name. Otherwise each program's is STEP/PROGRAM."""
        return len(self.gtest) == 1 and not re.search(r"[*?[]", self.gtest[0])


@dataclass(frozen=True, kw_only=True)
class Ctest(Foreign):
    ctest: str = key(TEXT, "A CMake build folder.")
    args: tuple[str, ...] = key(WORDS, "CTest's flags that select tests, as in -L quick.", ())


@dataclass(frozen=True, kw_only=True)
class Pytest(Foreign):
    pytest: tuple[str, ...] = key(WORDS, "pytest's arguments, as one string.")
    python: str | None = key(
        TEXT, "The interpreter. Default: that of a venv of the job's, or else kernelproof's.", None
    )


@dataclass(frozen=True, kw_only=True)
class Kernels(Tests):
    """A step that checks kernels on problems."""

    backend: tuple[str, ...] = key(TEXTS, "Default: torch on the GPU, or numpy if the device is cpu.", ())
    device: str | None = key(TEXT, "cpu or cuda. Default: cuda if the job's target is a GPU.", None)
    arrays: str | None = key(choice("numpy", "torch"), "What FILE.py:FUNC gets on the CPU.", None)
    declare: tuple[str, ...] = key(TEXTS, "Cheaper arithmetic to allow.", ())
    require: tuple[str, ...] = key(
        TEXTS, "What else to check: graph, deterministic, batch-invariant, address-carry; or no-bounds.", ()
    )
    python: str | None = key(TEXT, "The interpreter. Default: that of the job's venv, if that has torch.", None)
    repeat: int = key(_REPEAT, "How often the kernel is called on new data, to find races.", 1)
    solutions: str = key(
        matching("all|[1-9][0-9]*", "give all, or a number"), "How many of a library's kernels to check.", ""
    )


@dataclass(frozen=True, kw_only=True)
class Cases(Kernels):
    cases: Node = key(
        Kind(LATER.read, {"anyOf": [{"type": "string"}, LATER.schema]}),
        "Problems, suites, files, and mappings in which lists multiply out.",
    )
    include: tuple[str, ...] = key(TEXTS, "Folders where include: lines look too.", ())
    seed: int = key(whole(0, 10**17), "The same seed gives the same data.", 0)


@dataclass(frozen=True, kw_only=True)
class Fuzz(Kernels):
    fuzz: tuple[str, ...] = key(TEXTS, "Operations or defined problems, each perhaps with keys that stay fixed.")
    for_: float | None = key(DURATION, "How long to search.", None)
    count: int | None = key(_COUNT, "Stop after so many problems.", None)
    memory: int | None = key(whole(1, 2**30), "Draw only problems whose check fits in this many MiB.", None)
    seed: int | None = key(
        whole(0, 10**17), "Chooses the problems. Default: the date in a nightly, and otherwise 0.", None
    )
    timeout: float = key(DURATION, "The time limit of each problem.", 120.0)
    workers: int = key(whole(1, 1024), "Worker processes. Default: as many as are of use.", 0)


KINDS: dict[str, type[Step]] = {
    "run": Command,
    "audit": Audit,
    "diff": Diff,
    "build": Build,
    "gtest": Gtest,
    "ctest": Ctest,
    "pytest": Pytest,
    "cases": Cases,
    "fuzz": Fuzz,
}


def has_tests(step: Step) -> bool:
    return isinstance(step, Tests) or (isinstance(step, Command) and bool(step.results))


def _with_on(node: Node) -> Node:
    """Restore the key `on`. To YAML 1.1 it is a boolean, so a file that PyYAML has rewritten has `true` for it."""
    if not isinstance(node.value, dict) or "true" not in node.value or "on" in node.value:
        return node
    values = {"on" if name == "true" else name: value for name, value in node.value.items()}
    return dataclasses.replace(node, value=values, keys={**node.keys, "on": node.keys["true"]})


def _read_step(node: Node, name: str) -> Step:
    node = _with_on(node)
    given = node.value if isinstance(node.value, dict) else {}
    kinds = [kind for kind in KINDS if kind in given]
    if len(kinds) != 1:
        known = {field.name.removesuffix("_") for cls in KINDS.values() for field in dataclasses.fields(cls)}
        if mistyped := [word for word in given if word not in known]:
            raise Misplaced(node.keys[mistyped[0]].line, unknown("kind of step", mistyped[0], KINDS))
        raise Misplaced(node.line, f"a step has exactly one of {', '.join(KINDS)}, as in: - {{name: build, run: make}}")
    step: Step = record(KINDS[kinds[0]]).read(node, f"this {kinds[0]} step")
    return step


_STEPS = several(Kind(_read_step, {"oneOf": [record(cls).schema for cls in KINDS.values()]}))
_COMMANDS = several(Kind(lambda node, name: record(Command).read(_with_on(node), name), record(Command).schema))


@dataclass(frozen=True, kw_only=True)
class Host:
    runners: int = key(whole(1, 1024), "Jobs that share this host's CPUs.", 1)
    one_gpu: bool = key(SWITCH, "Stop early unless exactly one GPU is selected.", False)
    gpu_lock: str | None = key(TEXT, "A folder of locks, by which tests take turns on each GPU.", None)
    hand_back: bool = key(SWITCH, "At the end, give all in the workspace to the owner of its folder.", False)


@dataclass(frozen=True, kw_only=True)
class Sdk:
    install: tuple[str, ...] = key(
        several(matching(r"[A-Za-z0-9][^=<>~;@]*==[^=*,]+", "pin one version, as in rocm[devel]==7.1.1")),
        "Packages for a fresh venv, each pinned.",
    )
    index: str | None = key(TEXT, "A package index beside pip's own.", None)
    cache: str | None = key(TEXT, "A folder of wheels that every job reads, and only the nightly writes.", None)


@dataclass(frozen=True, kw_only=True)
class Compiler:
    found: str = key(TEXT, "A command that prints the version of the SDK's compiler.")
    expected: str = key(TEXT, "A command that prints what that must contain. A mismatch only warns.")


@dataclass(frozen=True, kw_only=True)
class Gate:
    label: str | None = key(TEXT, "The label that a pull request needs.", None)
    paths: tuple[str, ...] = key(TEXTS, "It must change one of these. They are also what is checked out.", ())


@dataclass(frozen=True, kw_only=True)
class Scrub:
    line: int = 0
    patterns: tuple[str, ...] = key(TEXTS, "Regular expressions to remove too.", ())
    files: tuple[str, ...] = key(TEXTS, "Files with one on each line.", ())


@dataclass(frozen=True, kw_only=True)
class Report:
    history: str = key(TEXT, "The folder that keeps the earlier nightly runs.", ".kernelproof/history")
    webhook: str = key(
        matching(VARIABLE.pattern, "name the variable that holds the URL"), "The variable with its URL.", "WEBHOOK_URL"
    )


def _read_scrub(node: Node, name: str) -> Scrub | None:
    if isinstance(node.value, str):
        return Scrub() if SWITCH.read(node, name) else None
    scrub: Scrub = record(Scrub).read(node, name)
    return scrub


@dataclass(frozen=True, kw_only=True)
class Job:
    path: Path = Path(DEFAULT_FILE)
    target_line: int = 0
    version: int = key(whole(1, VERSION), "The version of this format.", 1)
    name: str = key(TEXT, "The title of its reports.", "kernelproof")
    target: tuple[str, ...] = key(TEXTS, "The job stops early on any other chip. A family will do.", ())
    chips: tuple[str, ...] = key(TEXTS, "Files with chips of your own.", ())
    env: Variables = key(VARIABLES, "Variables for every step. ${NAME} stands for another's value.", ())
    host: Host = key(record(Host), "How the job shares its machine.", Host())
    sdk: Sdk | None = key(record(Sdk), "A fresh venv for the job.", None)
    compiler: Compiler | None = key(record(Compiler), "Warn if the compiler is not the expected one.", None)
    base: str | None = key(TEXT, "A revision to build too, for rerunning failures and for diff steps.", None)
    gate: Gate = key(record(Gate), "Which pull requests the job runs for.", Gate())
    scrub: Scrub | None = key(
        Kind(_read_scrub, {"anyOf": [SWITCH.schema, record(Scrub).schema]}), "Scrub all that the job gives out.", None
    )
    report: Report = key(record(Report), "What it is compared with, and where it is sent.", Report())
    setup: tuple[Command, ...] = key(_COMMANDS, "Commands before the chip is checked. Every step needs them.", ())
    steps: tuple[Step, ...] = key(_STEPS, "They run in this order.")
    cleanup: tuple[Command, ...] = key(_COMMANDS, "Commands at the end, whatever has happened.", ())
    rules: tuple[str, ...] = key(TEXTS, "Files of rules, which come after those of expect.", ())
    versions: Variables = key(VARIABLES, "Versions of libraries, for rules.", ())
    expect: Node | None = key(LATER, "Skips, xfails, flaky tests and overrides.", None)

    @property
    def folder(self) -> Path:
        return self.path.absolute().parent

    @property
    def all_steps(self) -> tuple[Step, ...]:
        return (*self.setup, *self.steps, *self.cleanup)

    @property
    def gpu_targets(self) -> list[str]:
        return [name for name in self.target if name.lower() != "cpu"]
