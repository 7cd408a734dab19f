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
    "numpy, torch[:ATTENTION], torch-compile[:NAME], torch-autotune, triton, cublaslt, hipblaslt or FILE.py:FUNC."
)
Texts = list[str] | None
Inputs = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="INPUT",
        show_default=False,
        help="A problem, or FILE.py:NAME for a defined one; a suite (smoke, edges, huge, or as in edges:conv); a file "
        "of problems, bench, BOO or MIOpenDriver commands or logs; a profiler trace; a YAML case list, hipBLASLt "
        "suite or TensileLite config; or a folder of such YAML.",
    ),
]
Keyword = Annotated[str | None, typer.Option("-k", metavar="TEXT", help="Keep the tests whose id contains TEXT.")]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same data.")]
Device = Annotated[str | None, typer.Option(metavar="cpu|cuda", help="ROCm is cuda too. Default: a GPU if any.")]
Arrays = Annotated[str | None, typer.Option(metavar="numpy|torch", help="What FILE.py:FUNC gets on the CPU.")]
Repeat = Annotated[int, typer.Option(metavar="N", help="Run each test N times, a kernel on new data, to find races.")]
Variant = Annotated[str, typer.Option(metavar="NAME", help="Check only this config or implementation.")]
Timeout = Annotated[float, typer.Option(metavar="TIME", parser=duration, help="For each test, as in 90, 20m or 2h.")]
Allow = Annotated[Texts, typer.Option(metavar="unsupported|oom", help="An outcome that does not fail the run.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on each line.")]
Includes = Annotated[list[Path] | None, typer.Option("-I", metavar="DIR", help="Look for included files there too.")]
Rules = Annotated[
    list[Path] | None, typer.Option("--rules", metavar="FILE", help="Skips, xfails, flaky tests and overrides.")
]
ChipFiles = Annotated[list[Path] | None, typer.Option("--chips", metavar="FILE", help="Chips of your own.")]
Versions = Annotated[
    list[str] | None, typer.Option("--version-of", metavar="NAME=VERSION", help="A library's version, for rules.")
]
Targets = Annotated[
    list[str] | None,
    typer.Option("--target", metavar="NAME", help="A chip, each of a family, or all. Default: the main AMD chips."),
]
Compare = Annotated[str, typer.Option(metavar="device|host", help="host copies all back to compare it.")]
Reference = Annotated[str, typer.Option(metavar="expanded|full", help="full makes every row distinct.")]
Solutions = Annotated[str, typer.Option(metavar="all|N", help="Check so many of a library's kernels for a case.")]
Declare = Annotated[Texts, typer.Option(metavar="NAME", help="Allow cheaper arithmetic: partials, tf32, ...")]
Require = Annotated[
    Texts,
    typer.Option(
        metavar="NAME", help="Also check graph, deterministic, batch-invariant or address-carry; or no-bounds."
    ),
]
Variables = Annotated[Texts, typer.Option(metavar="NAME=VALUE", help="A variable for the workers.")]
Runners = Annotated[int, typer.Option(metavar="N", min=1, help="Jobs that share this host's CPUs.")]
NoPin = Annotated[bool, typer.Option("--no-pin", help="Let every worker see every visible GPU.")]
GpuLock = Annotated[Path | None, typer.Option(metavar="DIR", help="Take turns on each GPU, by locks there.")]
StartupTimeout = Annotated[float, typer.Option(metavar="TIME", parser=duration, help="Until a first test.")]
RuleBackend = Annotated[str | None, typer.Option("--backend", metavar="NAME", help="The backend that rules see.")]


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
