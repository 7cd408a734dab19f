"""`kernelproof report`."""

import gc
import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import Texts, own_patterns
from kernelproof.errors import InputError, unknown


def report(
    inputs: Annotated[
        list[str],
        typer.Argument(
            metavar="INPUT",
            show_default=False,
            help="A run folder, an XML file, or a log of gtest, pytest or a bench program. `LABEL=PATH` gives the "
            "suite a name. The path may be a quoted glob, and may end in `#N` for the Nth pytest run in a log.",
        ),
    ],
    previous: Annotated[
        Texts,
        typer.Option(
            metavar="INPUT", help="Compare with this earlier run. Repeat the flag if that run has several inputs."
        ),
    ] = None,
    history: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="Compare with the latest run of the last 7 days in this folder of run folders."
        ),
    ] = None,
    format: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The format of the report: `text` (the default), `json`, `markdown`, `html`, `junit`, `csv` or "
            "`mail`.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Short for `--format json`.")] = False,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Save the inputs as a run folder, which later reports can use as history."),
    ] = None,
    send: Annotated[
        bool, typer.Option("--send", help="POST the JSON report to the URL in the environment variable `WEBHOOK_URL`.")
    ] = False,
    scrub: Annotated[
        bool, typer.Option("--scrub", help="Remove from the report what `kernelproof scrub` removes from a log.")
    ] = False,
    pattern: Annotated[
        Texts,
        typer.Option(
            metavar="REGEX", help="Scrub the report, and also remove whatever matches this regular expression."
        ),
    ] = None,
    pattern_file: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", help="Scrub the report, and also remove the patterns in this file, one on each line."
        ),
    ] = None,
) -> None:
    """Say how a run ended, and what has changed since an earlier run.

    See docs/reference/reports.md.
    """
    from kernelproof.report import reporting
    from kernelproof.report.escaping import in_a_log, on_one_line
    from kernelproof.scrub.fields import Secrets

    if as_json and format not in (None, "json"):
        raise InputError(f"--json and --format {format} ask for two formats; give one")
    if format is None:
        format = "json" if as_json else "text"
    if format not in reporting.FORMATS:
        raise unknown("format", format, reporting.FORMATS)
    own = own_patterns(pattern, pattern_file)
    gc.disable()  # It would walk every test again and again, and nothing here is a cycle.
    made = reporting.report_on(
        inputs,
        previous=previous or [],
        history=history,
        out=out,
        secrets=Secrets(own, host=socket.gethostname()) if scrub or own else None,
        environment=os.environ,
        with_timeline=format == "html",
    )
    warnings = list(made.warnings) if format != "text" else []
    if send:  # Before the output, whose reader may go away.
        url = os.environ.get("WEBHOOK_URL", "")
        warnings += filter(None, [reporting.send(made, url) if url else "the report was not sent: set WEBHOOK_URL"])
    for warning in warnings:
        print(in_a_log(f"kernelproof: warning: {on_one_line(warning)}"), file=sys.stderr)
    # A file says that it is UTF-8, whatever the locale.
    encoding = sys.stdout.encoding if format == "text" else "utf-8"
    content = reporting.render(made, format).encode(encoding, "backslashreplace")
    with open(1, "wb", closefd=False) as stdout:
        stdout.write(content)
    raise typer.Exit(made.outcome.exit_code)
