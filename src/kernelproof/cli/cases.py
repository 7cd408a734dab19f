"""`kernelproof run` and `kernelproof list`."""

import enum
import json
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import Inputs, Json, Keyword, Seed


class Allowed(enum.StrEnum):
    UNSUPPORTED = "unsupported"
    OOM = "oom"


def run(
    inputs: Inputs = None,
    backend: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="numpy, torch or FILE.py:FUNC; may be repeated. Default: torch on a GPU, else numpy."
        ),
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="ROCm is cuda too. Default: the GPU if there is one.")
    ] = None,
    arrays: Annotated[
        str | None, typer.Option(metavar="numpy|torch", help="What FILE.py:FUNC gets on the CPU. Default: numpy.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write run.json and results.jsonl there.")] = None,
    keyword: Keyword = None,
    repeat: Annotated[int, typer.Option(metavar="N", help="Run the exact pass N times, to find races.")] = 1,
    seed: Seed = 0,
    compare: Annotated[
        str, typer.Option(metavar="device|host", help="host copies everything back to compare it.")
    ] = "device",
    reference: Annotated[
        str, typer.Option(metavar="expanded|full", help="full makes every row distinct, and is slow.")
    ] = "expanded",
    allow: Annotated[
        list[Allowed] | None, typer.Option(help="An outcome that does not fail the run; may be repeated.")
    ] = None,
) -> None:
    """Check every output element of a kernel on each case."""
    from kernelproof.results.outcome import Outcome
    from kernelproof.verify.calling import Options
    from kernelproof.workflows import run_cases

    options = Options(repeat, seed, compare, reference)
    cases = run_cases.select_cases(inputs or [], keyword)
    lanes = run_cases.choose_lanes(backend or [], device, arrays, options)
    raise typer.Exit(run_cases.run_cases(cases, lanes, out, [Outcome(name) for name in allow or []]))


def list_cases(inputs: Inputs = None, keyword: Keyword = None, as_json: Json = False) -> None:
    """Print the cases that `run` would check, one on each line."""
    from kernelproof.workflows.run_cases import select_cases

    for case in select_cases(inputs or [], keyword):
        if as_json:
            print(json.dumps({"id": case.id, "source": case.source, "unsupported": case.unsupported or None}))
        else:
            print(f"{case.id}  # unsupported: {case.unsupported}" if case.unsupported else case.id)
