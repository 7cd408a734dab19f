"""Flags that mean the same in several commands."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kernelproof.config.text import parse_duration, read_text
from kernelproof.errors import InputError, unknown

if TYPE_CHECKING:
    from kernelproof.results.outcome import Outcome


def duration(text: object) -> float:
    try:
        return parse_duration(str(text))
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def budget(text: object) -> float:
    return 0 if text == "0" else duration(text)


BACKENDS = (
    "The code to check: your own `FILE.py:FUNC`, or one of `numpy`, `torch[:ATTENTION]`, `torch-compile[:NAME]`, "
    "`torch-autotune`, `triton`, `cublaslt`, `hipblaslt` and `cusparselt`. "
    "Default: `torch` if there is a GPU, else `numpy`. See docs/reference/backends.md."
)
Texts = list[str] | None
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        show_default=False,
        help="Where the kernel cases come from: a problem, `FILE.py:NAME` for a defined problem, a built-in suite "
        "(`smoke`, `edges`, `huge`, or one operation's part, as in `edges:conv`), or a file or folder of cases, "
        "bench commands, logs, profiler traces or test YAML. See docs/reference/inputs.md.",
    ),
]
Keyword = Annotated[
    str | None, typer.Option("-k", metavar="TEXT", help="Keep only the tests whose id contains this text.")
]
Seed = Annotated[
    int,
    typer.Option(metavar="N", help="The seed of the random data. The same seed gives the same data on every device."),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="cpu|cuda",
        help="The device for kernel cases: `cpu`, `cuda` or `cuda:N`. A ROCm GPU is `cuda` too. Default: the GPU, if "
        "there is one and the backend can use it.",
    ),
]
Arrays = Annotated[
    str | None,
    typer.Option(
        metavar="numpy|torch",
        help="Whether your own kernel (`FILE.py:FUNC`) gets NumPy arrays or torch tensors on the CPU.",
    ),
]
Repeat = Annotated[
    int,
    typer.Option(
        metavar="N",
        help="Look for races: call a kernel N times on new data in its first pass. In `run`, a gtest or pytest test "
        "also runs N times, or until it fails.",
    ),
]
Variant = Annotated[
    str,
    typer.Option(
        metavar="NAME",
        help="Check only this variant, as a failure names it: one autotune config, solution or implementation.",
    ),
]
Timeout = Annotated[
    float,
    typer.Option(
        metavar="TIME",
        parser=duration,
        help="The time limit of each test, as in `90` (seconds), `20m` or `2h`. "
        "In a kernel case, it starts again with each variant.",
    ),
]
Allow = Annotated[
    Texts, typer.Option(metavar="unsupported|oom", help="Do not let tests with this outcome fail the run.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON for programs, with one object on each line.")]
Includes = Annotated[
    list[Path] | None,
    typer.Option("-I", metavar="DIR", help="Also look in this folder for the files that test YAML includes."),
]
Rules = Annotated[
    list[Path] | None,
    typer.Option(
        "--rules",
        metavar="FILE",
        help="A file of rules that skip tests, expect them to fail, mark them as flaky or change their settings. See "
        "docs/reference/rules.md.",
    ),
]
ChipFiles = Annotated[
    list[Path] | None,
    typer.Option(
        "--chips",
        metavar="FILE",
        help="A file that describes chips which kernelproof does not know. See docs/reference/targets.md.",
    ),
]
Versions = Annotated[
    list[str] | None,
    typer.Option(
        "--version-of", metavar="NAME=VERSION", help="State a library's version, for the rules that depend on it."
    ),
]
Targets = Annotated[
    list[str] | None,
    typer.Option(
        "--target",
        metavar="NAME",
        help="Look at this chip, at each chip of this family, or with `all` at every chip. Default: the main AMD "
        "chips.",
    ),
]
Compare = Annotated[
    str,
    typer.Option(
        metavar="device|host",
        help="With `host`, compute the reference on the CPU, and copy the results back to compare them there.",
    ),
]
Reference = Annotated[
    str,
    typer.Option(
        metavar="expanded|full",
        help="With `full`, give every row its own data, in place of copies of a few distinct rows. This costs several "
        "full fp64 references.",
    ),
]
Solutions = Annotated[
    str,
    typer.Option(
        metavar="all|N",
        help="Check this many of a library's solutions, or of a kernel's autotune configs. Default: one solution, or "
        "every config.",
    ),
]
Csv = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="Write a CSV file with a row for each kernel case, and the outcome, reason and time of each backend.",
    ),
]
Declare = Annotated[
    Texts,
    typer.Option(
        metavar="NAME",
        help="Add this declaration to each case it fits: `partials`, `logits`, `tf32`, `fast_acc`, `rounding`, "
        "`infinities`, `subnormals` or `stream`. See docs/reference/problems.md.",
    ),
]
Require = Annotated[
    Texts,
    typer.Option(
        metavar="NAME",
        help="Also check this property: `graph`, `deterministic`, `batch-invariant` or `address-carry`. `no-bounds` "
        "turns off the check for accesses outside the operands. See docs/explanation/gpu-faults.md.",
    ),
]
Variables = Annotated[Texts, typer.Option(metavar="NAME=VALUE", help="Set this environment variable in every worker.")]
Runners = Annotated[
    int,
    typer.Option(
        metavar="N",
        min=1,
        help="The number of CI runners that share this host. The workers use only this run's share of the CPUs.",
    ),
]
NoPin = Annotated[
    bool,
    typer.Option(
        "--no-pin", help="Let every worker see all the visible GPUs, and do not deal the GPUs out to the workers."
    ),
]
GpuLock = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR", help="Take turns on each GPU with the other runs that keep their lock files in this folder."
    ),
]
StartupTimeout = Annotated[
    float,
    typer.Option(metavar="TIME", parser=duration, help="The time limit from the start of a process to its first test."),
]
RuleBackend = Annotated[
    str | None, typer.Option("--backend", metavar="NAME", help="Assume this backend, for the rules that depend on one.")
]


def allowed_outcomes(names: Texts) -> list["Outcome"]:
    from kernelproof.results.outcome import ALLOWABLE, Outcome

    for name in set(names or ()) - ALLOWABLE:
        raise unknown("outcome for --allow", name, sorted(ALLOWABLE))
    return list(map(Outcome, names or ()))


def parse_variables(texts: Texts) -> dict[str, str]:
    variables = {}
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InputError(f"--env {text}: expected NAME=VALUE")
        variables[name] = value
    return variables


def own_patterns(texts: Texts, files: list[Path] | None) -> list[re.Pattern[str]]:
    from kernelproof.scrub.patterns import compile_pattern, patterns_in, patterns_of

    own = [compile_pattern(text, f"--pattern number {number}") for number, text in enumerate(texts or (), 1)]
    own += [each for file in files or () for each in patterns_in(read_text(file), str(file))]
    return own + patterns_of(os.environ)
