"""`kernelproof doctor`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from kernelproof.cli.options import ChipFiles, Json
from kernelproof.errors import ExitCode


def doctor(
    targets: Annotated[
        list[str] | None,
        Option(
            "--target",
            metavar="NAME",
            help="Exit with 3 unless the machine has this chip, or a chip of this family. `all` accepts any chip, "
            "even the CPU.",
        ),
    ] = None,
    one_gpu: Annotated[
        bool, Option("--one-gpu", help="Exit with 3 unless the environment selects exactly one GPU.")
    ] = False,
    captures: Annotated[
        list[Path] | None,
        Option(
            "--from",
            metavar="PATH",
            help="Examine another machine, from its saved rocminfo output or a copy of its KFD topology.",
        ),
    ] = None,
    chips: ChipFiles = None,
    as_json: Json = False,
) -> None:
    """Say which chip this machine has, what it can do, and what could make a test on it mislead.

    See docs/reference/targets.md.
    """
    from kernelproof.plan.setting import Setting
    from kernelproof.report import doctor as report
    from kernelproof.targets.doctor import examine

    table = Setting(chips or []).chips
    found = examine(os.environ, table, wanted=targets or [], one_gpu=one_gpu, captures=captures or [])
    print(report.as_json(found) if as_json else "\n".join(report.as_lines(found)))
    raise typer.Exit(ExitCode.NOTHING_RUN if found.refusals else ExitCode.GOOD)
