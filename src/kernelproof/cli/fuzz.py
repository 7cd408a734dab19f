"""`kernelproof fuzz`."""

import dataclasses
import math
import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from kernelproof.cli.options import (
    BACKENDS,
    Allow,
    Arrays,
    ChipFiles,
    Compare,
    Csv,
    Declare,
    Device,
    GpuLock,
    Json,
    NoPin,
    Reference,
    Repeat,
    Require,
    Rules,
    Runners,
    Solutions,
    StartupTimeout,
    Texts,
    Timeout,
    Variables,
    Variant,
    Versions,
    allowed_outcomes,
    budget,
    duration,
    parse_variables,
)
from kernelproof.errors import InputError


def fuzz(
    names: Annotated[
        Texts,
        Argument(
            metavar="OPERATION",
            show_default=False,
            help="An operation to search, or `FILE.py:NAME` for a defined problem. Keys that you add stay fixed, as "
            "in `attention:dtype=bf16`. Default: all built-in operations.",
        ),
    ] = None,
    seconds: Annotated[
        float | None,
        Option(
            "--for",
            metavar="TIME",
            parser=duration,
            help="Stop searching after this long, as in `90` (seconds), `20m` or `2h`.",
        ),
    ] = None,
    count: Annotated[int | None, Option(metavar="N", min=1, help="Stop searching after this many problems.")] = None,
    memory: Annotated[
        int | None, Option(metavar="MIB", min=1, help="Draw only problems whose check fits in this many MiB.")
    ] = None,
    backend: Annotated[Texts, Option(metavar="NAME", help=BACKENDS)] = None,
    device: Device = None,
    arrays: Arrays = None,
    repeat: Repeat = 1,
    seed: Annotated[
        int, Option(metavar="N", help="The seed of the search. The same seed gives the same problems and data.")
    ] = 0,
    compare: Compare = "device",
    reference: Reference = "expanded",
    variant: Variant = "",
    solutions: Solutions = "",
    declare: Declare = None,
    require: Require = None,
    python: Annotated[
        str | None, Option(metavar="PATH", help="The Python interpreter that runs the checks, with its own torch.")
    ] = None,
    env: Variables = None,
    rules: Rules = None,
    versions: Versions = None,
    chips: ChipFiles = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Write the run folder and the scripts here. Default: a new folder `fuzz-N`."),
    ] = None,
    csv: Csv = None,
    jobs: Annotated[
        int | None,
        Option(
            "-j",
            "--workers",
            metavar="N",
            min=1,
            max=1024,
            help="The number of worker processes. Default: one for each CPU, or up to 8 on a GPU. Your own kernel "
            "gets a GPU to itself.",
        ),
    ] = None,
    runners: Runners = 1,
    no_pin: NoPin = False,
    gpu_lock: GpuLock = None,
    timeout: Timeout = 120,
    startup_timeout: StartupTimeout = 600,
    max_failures: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Stop searching a backend once this many of its problems have failed."),
    ] = None,
    triage: Annotated[int, Option(metavar="N", min=0, help="With 0, report the findings without shrinking them.")] = 1,
    triage_budget: Annotated[
        float,
        Option(
            metavar="TIME", parser=budget, help="After the search, start no more shrinking once it has taken this long."
        ),
    ] = 120,
    allow: Allow = None,
    as_json: Json = False,
) -> None:
    """Search for faults: draw problems of every kind, check them, and shrink each kind of failure to a script.

    Give --for, --count or both. See docs/guides/fuzzing.md.
    """
    if seconds is None and count is None:
        raise InputError("say how long to search, as in --for 10m, or give --count")
    from kernelproof.plan.setting import Setting
    from kernelproof.runner.batch import Limits
    from kernelproof.runner.fuzz.command import fuzz as search
    from kernelproof.runner.fuzz.hunt import Extent
    from kernelproof.runner.rerun import RerunSetting
    from kernelproof.runner.run_suites import Request
    from kernelproof.runner.sharing import Sharing, without_selections
    from kernelproof.runner.suites import cases_drivers

    variables = parse_variables(env)
    request = Request(
        out=out,
        csv=csv,
        max_failures=max_failures,
        as_json=as_json,
        allowed=allowed_outcomes(allow),
        seed=seed,
        environment=variables,
        sharing=Sharing(jobs or 1, runners, not no_pin, gpu_lock),
        limits=Limits(timeout, startup_timeout),
        rerun=RerunSetting(list(variables.items())),
        triage_runs=triage,
        triage_budget_s=triage_budget,
        setting=Setting(chips or [], rules or [], versions or [], without_selections(os.environ) | variables),
    )
    options: dict[str, str | int] = {
        "repeat": repeat,
        "seed": seed,
        "compare": compare,
        "reference": reference,
        "variant": variant,
        "solutions": solutions.lower(),
        "require": " ".join(require or ()),
    }
    drivers = cases_drivers(
        [], backends=backend or [], device=device, arrays=arrays, options=options, declare=declare or []
    )
    drivers = [dataclasses.replace(each, python=python or each.python, chip_files=chips or ()) for each in drivers]
    extent = Extent(math.inf if seconds is None else seconds, count or math.inf, (memory or math.inf) * 2**20)
    raise typer.Exit(search(names or [], drivers, extent, request, chooses_workers=jobs is None))
