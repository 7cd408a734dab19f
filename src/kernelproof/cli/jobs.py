"""`kernelproof bisect`, `kernelproof gate` and `kernelproof init`."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import ChipFiles, Json, Texts
from kernelproof.config.text import read_text
from kernelproof.errors import InputError

JobFile = Annotated[
    Path | None, typer.Argument(metavar="JOB_FILE", help="The path of the job file. Default: `kernelproof.yaml`.")
]


def bisect(
    job_file: JobFile = None,
    *,
    good: Annotated[str, typer.Option(metavar="REV", help="A commit at which the step passes.")],
    bad: Annotated[str, typer.Option(metavar="REV", help="A later commit at which the step fails.")] = "HEAD",
    step: Annotated[str, typer.Option(metavar="NAME", help="The job's step that fails.")],
    keyword: Annotated[
        str | None,
        typer.Option("-k", metavar="TEXT", help="Run only the step's tests whose id contains this text."),
    ] = None,
    confidence: Annotated[
        float,
        typer.Option(
            metavar="SHARE",
            help="How sure the answer must be, from 0 to below 1. With 0, a single pass makes a commit good.",
        ),
    ] = 0.99,
    tries: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=100_000, help="Give up if the failure does not show in this many runs at --bad."
        ),
    ] = 30,
    incremental: Annotated[
        bool,
        typer.Option(
            "--incremental",
            help="Build each commit on top of the previous build. This is faster, but relies on your build's "
            "dependency tracking.",
        ),
    ] = False,
    verbose: Annotated[bool, typer.Option("--verbose", help="Show what the steps print.")] = False,
    as_json: Json = False,
) -> None:
    """Find the commit at which a job's step began to fail. Your checkout stays as it is.

    The last line of stdout starts with that commit's full hash. See docs/guides/blame.md.
    """
    from kernelproof.config.job import DEFAULT_FILE
    from kernelproof.jobs import bisection

    if not 0 <= confidence < 1:
        raise InputError(f"--confidence {confidence:g} must be at least 0 and less than 1; write 99% as 0.99")
    options = bisection.BisectOptions(
        good=good,
        bad=bad,
        step=step,
        keyword=keyword,
        confidence=confidence,
        tries=tries,
        incremental=incremental,
        verbose=verbose,
        as_json=as_json,
    )
    raise typer.Exit(bisection.bisect(job_file or Path(DEFAULT_FILE), options))


def gate(
    job_file: JobFile = None,
    changed: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(
            metavar="FILE",
            help="Read the names of the changed files from this file, or with `-` from stdin. Newlines or NULs "
            "separate them. Default: ask git.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether the job should run for this CI event, and why.

    The exit code is 0 for both answers. See docs/guides/github.md.
    """
    from kernelproof.config.event import read_event
    from kernelproof.config.git import listed_files
    from kernelproof.config.job import DEFAULT_FILE
    from kernelproof.config.job_file import read_job
    from kernelproof.jobs.gate import append_outputs, decide
    from kernelproof.report.escaping import in_a_log, json_line

    changes = partial(listed_files, changed.read(), "--changed") if changed else None
    try:
        decision = decide(read_job(job_file or Path(DEFAULT_FILE)), read_event(os.environ), changes)
    except InputError as error:  # It may quote the pull request's own job file.
        raise InputError(in_a_log(str(error))) from None
    if outputs := os.environ.get("GITHUB_OUTPUT"):
        append_outputs(decision, Path(outputs))
    for path in decision.idle_paths:
        print(in_a_log(f"warning: {path!r} of gate.paths matches no file in the repository"), file=sys.stderr)
    print(json_line(decision) if as_json else in_a_log(f"{'run' if decision.run else 'skip'}: {decision.reason}"))


def init(
    job_file: JobFile = None,
    target: Annotated[
        Texts, typer.Option(metavar="NAME", help="The chip, or the family of chips, that the runner has.")
    ] = None,
    chips: ChipFiles = None,
    runs_on: Annotated[
        Texts, typer.Option(metavar="LABEL", help="A label of the GPU runner. Default: `self-hosted` and `gpu`.")
    ] = None,
    image: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The container image in which the job runs. Default: the repository variable `KERNELPROOF_IMAGE`.",
        ),
    ] = None,
    install: Annotated[
        str | None,
        typer.Option(
            metavar="URL",
            help="The wheel or git URL from which pip installs kernelproof. Default: the repository variable "
            "`KERNELPROOF_INSTALL`.",
        ),
    ] = None,
    shards: Annotated[int, typer.Option(metavar="N", min=1, max=256, help="Split the job over this many runners.")] = 1,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema of job files, and write nothing.")
    ] = False,
) -> None:
    """Write a job file, and a GitHub workflow that runs it.

    Files that already exist stay as they are. See docs/guides/github.md.
    """
    from kernelproof.config.job import DEFAULT_FILE
    from kernelproof.jobs.starter import WORKFLOW, Runner, schema_text, starter_files, write_new

    if schema:
        print(schema_text(), end="")
        return
    runner = Runner(labels=runs_on or ("self-hosted", "gpu"), image=image, install=install, shards=shards)
    files = starter_files(job_file or Path(DEFAULT_FILE), runner, targets=target or (), chips=chips or ())
    for path, text in files.items():
        new = write_new(path, text)
        print(f"wrote {os.path.relpath(path)}" if new else f"kept {os.path.relpath(path)}, which was there already")
        if not path.match(WORKFLOW):
            continue
        if new:
            for name, given in (("INSTALL", install), ("IMAGE", image)):
                if given is None:
                    print(f"set the repository variable KERNELPROOF_{name} before the first run", file=sys.stderr)
        elif (job_file or Path(DEFAULT_FILE)).name not in read_text(path):
            print(
                "the existing workflow runs another job file; rename that workflow, and run init again", file=sys.stderr
            )
        elif shards > 1:
            print(
                "--shards does not change an existing workflow; delete the workflow, and run init again",
                file=sys.stderr,
            )
