"""`kernelproof audit` and `kernelproof diff`."""

import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kernelproof.cli.options import ChipFiles, Json
from kernelproof.errors import ExitCode


def audit(
    path: Annotated[
        Path,
        Argument(metavar="PATH", help="What to audit: a code object, a host library, a folder or an install prefix."),
    ],
    targets: Annotated[
        list[str] | None,
        Option(
            "--target",
            metavar="NAME",
            help="Require code for this chip, or for at least one chip of this family. Semicolons join several names. "
            "With `all`, or by default, the targets that are present are audited.",
        ),
    ] = None,
    types: Annotated[bool, Option("--types", help="List the problem types that each target has kernels for.")] = False,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Open every code object of a build, and check that its names, labels, indexes and machine code agree.

    See docs/guides/binaries.md.
    """
    from kernelproof.binaries import audit as work
    from kernelproof.plan.setting import Setting
    from kernelproof.report import binaries as report

    table = Setting(chips or []).chips
    found = work.audit(path, table, work.wanted_targets(targets or [], table))
    for text in found.notes:
        print(text, file=sys.stderr)
    print(report.audit_json(found) if as_json else "\n".join(report.audit_lines(found, types=types)))
    raise typer.Exit(ExitCode.FINDINGS if found.findings else ExitCode.GOOD)


def diff(
    old: Annotated[Path, Argument(metavar="OLD", help="A file, a folder or an install prefix of the old build.")],
    new: Annotated[Path, Argument(metavar="NEW", help="The corresponding path in the new build.")],
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Compare two builds kernel by kernel.

    The exit code is 0 only if no kernel or index differs. See docs/guides/binaries.md.
    """
    from kernelproof.binaries import diff as work
    from kernelproof.plan.setting import Setting
    from kernelproof.report import diff as report

    found = work.diff(old, new, Setting(chips or []).chips.machines)
    print(report.diff_json(found) if as_json else "\n".join(report.diff_lines(found)))
    raise typer.Exit(ExitCode.FINDINGS if found.differences else ExitCode.GOOD)
