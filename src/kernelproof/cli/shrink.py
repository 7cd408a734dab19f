"""`kernelproof shrink`."""

import dataclasses
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kernelproof.cli.options import (
    BACKENDS,
    Arrays,
    Device,
    Json,
    Repeat,
    Seed,
    Texts,
    Timeout,
    Variant,
)
from kernelproof.cli.options import budget as parse_budget


def shrink(
    problem: Annotated[str, Argument(metavar="PROBLEM", help="A problem on which the backend fails.")],
    backend: Annotated[str | None, Option(metavar="NAME", help=BACKENDS)] = None,
    device: Device = None,
    arrays: Arrays = None,
    repeat: Repeat = 1,
    seed: Seed = 0,
    variant: Variant = "",
    keep: Annotated[
        Texts,
        Option(metavar="KEY", help="Leave this key as it is, such as `dtype` for a kernel that takes only one type."),
    ] = None,
    script: Annotated[
        Path, Option(metavar="FILE.py", help="Write the script to this file, which must not exist yet.")
    ] = Path("repro.py"),
    timeout: Timeout = 120,
    budget: Annotated[
        float,
        Option(
            metavar="TIME", parser=parse_budget, help="Start no more checks once the shrinking has taken this long."
        ),
    ] = 600,
    as_json: Json = False,
) -> None:
    """Reduce a failing problem, say which of its keys matter, and write a script for a bug report.

    The exit code is 0 once the script is written, and 3 if the problem does not fail. See docs/guides/shrinking.md.
    """
    from kernelproof.report.escaping import json_line
    from kernelproof.report.shrunk import shrunk_lines
    from kernelproof.runner import shrink as work
    from kernelproof.runner.standby import Choice
    from kernelproof.verify.options import Options

    options = dataclasses.asdict(Options(repeat, seed, variant=variant))
    choice, kept = Choice(backend, device, arrays), tuple(keep or ())
    shrunk = work.shrink(work.ShrinkJob(problem, choice, options, str(script), timeout, budget, kept))
    print(json_line(shrunk) if as_json else "\n".join(shrunk_lines(shrunk)))
