"""`kernelproof run` and `kernelproof merge`."""

import os
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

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
    Includes,
    Inputs,
    Json,
    Keyword,
    NoPin,
    Reference,
    Repeat,
    Require,
    Rules,
    Runners,
    Seed,
    Solutions,
    StartupTimeout,
    Texts,
    Timeout,
    Variables,
    Variant,
    Versions,
    allowed_outcomes,
    budget,
    parse_variables,
)
from kernelproof.config.text import read_log
from kernelproof.errors import InputError

_FOR_JOBS = {"inputs", "out", "step", "keyword", "base", "shard", "resume", "dry_run", "cancel", "as_json"}
_FOR_CASES = (
    "includes",
    "backend",
    "device",
    "arrays",
    "seed",
    "compare",
    "reference",
    "variant",
    "solutions",
    "declare",
    "require",
    "time",
    "csv",
)


def run(
    context: typer.Context,
    inputs: Inputs = None,
    includes: Includes = None,
    backend: Annotated[Texts, Option(metavar="NAME", help=BACKENDS)] = None,
    device: Device = None,
    arrays: Arrays = None,
    repeat: Repeat = 1,
    seed: Seed = 0,
    compare: Compare = "device",
    reference: Reference = "expanded",
    variant: Variant = "",
    solutions: Solutions = "",
    declare: Declare = None,
    require: Require = None,
    time: Annotated[
        bool,
        Option(
            "--time", help="Also time each kernel that passes: the median of up to 25 calls of its fastest variant."
        ),
    ] = False,
    csv: Csv = None,
    gtest: Annotated[
        Texts,
        Option(
            metavar="PROGRAM", help="Run this GoogleTest program, or every program that matches this quoted pattern."
        ),
    ] = None,
    gtest_filter: Annotated[
        str | None,
        Option(
            metavar="PATTERNS",
            help="Select gtest tests as `--gtest_filter` does, or by a category, as in `test_categories.yaml:quick`.",
        ),
    ] = None,
    gtest_args: Annotated[
        str, Option(metavar="ARGS", help="Further arguments for the gtest programs, as one string.")
    ] = "",
    ctest: Annotated[
        list[Path] | None, Option(metavar="DIR", help="Run the CTest tests of this CMake build folder.")
    ] = None,
    ctest_args: Annotated[
        str, Option(metavar="ARGS", help="CTest's own flags for selecting tests, as one string, such as `'-L quick'`.")
    ] = "",
    pytest: Annotated[
        Texts, Option(metavar="ARGS", help="Run a pytest suite. Give pytest's arguments as one string.")
    ] = None,
    python: Annotated[
        str | None,
        Option(
            metavar="PATH",
            help="The Python interpreter that runs pytest. In a run without --pytest, it runs the kernel cases.",
        ),
    ] = None,
    cwd: Annotated[
        Path | None, Option(metavar="DIR", help="Run the gtest programs and pytest suites in this folder.")
    ] = None,
    env: Variables = None,
    loads: Annotated[
        Path | None,
        Option(
            metavar="PREFIX",
            help="Fail the run unless each gtest, CTest and pytest suite loads its libraries and kernels from this "
            "install prefix, and not from another copy. See docs/guides/binaries.md.",
        ),
    ] = None,
    needs_no_kernels: Annotated[
        bool,
        Option(
            "--needs-no-kernels",
            help="With --loads, accept a suite that loads the prefix's libraries but reads none of its kernel files.",
        ),
    ] = False,
    keyword: Keyword = None,
    rules: Rules = None,
    versions: Versions = None,
    chips: ChipFiles = None,
    shard: Annotated[
        str,
        Option(
            metavar="I/N",
            help="Split the tests into N parts, and run only part I, counted from 1. `merge` joins the parts.",
        ),
    ] = "1/1",
    rerun_failed: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Run only the tests that failed, or were never reached, in the run that wrote this folder.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="DIR",
            help="Write the run folder here. A folder that already holds a run is refused without --resume. A job's "
            "default is `.kernelproof/NAME`, beside its file `NAME.yaml`.",
        ),
    ] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the stopped run whose folder --out names.")] = False,
    jobs: Annotated[
        int | None,
        Option(
            "-j",
            "--workers",
            metavar="N",
            min=1,
            max=1024,
            help="The number of worker processes. Default: 1, or up to 8 for a large suite of kernel cases on a GPU.",
        ),
    ] = None,
    runners: Runners = 1,
    no_pin: NoPin = False,
    no_takeover: Annotated[
        bool,
        Option(
            "--no-takeover",
            help="Do not let an idle worker take over tests from a busy worker's batch. A gtest batch is never split.",
        ),
    ] = False,
    gpu_lock: GpuLock = None,
    timeout: Timeout = 600,
    startup_timeout: StartupTimeout = 600,
    max_failures: Annotated[
        int | None,
        Option(metavar="N", min=1, help="Stop once this many tests have failed. The remaining tests are `not-run`."),
    ] = None,
    triage: Annotated[
        int,
        Option(
            metavar="N",
            min=0,
            max=1000,
            help="After the run, rerun each failed test alone this many times, to see whether it always fails. 0 "
            "turns this off.",
        ),
    ] = 3,
    triage_budget: Annotated[
        float,
        Option(metavar="TIME", parser=budget, help="Start no more reruns once a suite's triage has taken this long."),
    ] = 120,
    base: Annotated[
        Texts,
        Option(
            metavar="BUILD",
            help="Rerun failures on this older build, to say whether they are new. Give one for each suite: a "
            "backend, a gtest program or a folder. For a job, give a git revision. See docs/guides/blame.md.",
        ),
    ] = None,
    allow: Allow = None,
    harmless_exit: Annotated[
        list[int] | None,
        Option(
            metavar="CODE", help="Do not fail the run when a test process ends with this exit code outside any test."
        ),
    ] = None,
    step: Annotated[
        Texts, Option(metavar="NAME", help="For a job: run only this step, and the steps that it needs.")
    ] = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="For a job: check its file and show its plan, without running anything.")
    ] = False,
    cancel: Annotated[
        bool,
        Option(
            "--cancel", help="For a job: cancel the run that is writing to the --out folder, and wait for its report."
        ),
    ] = False,
    as_json: Json = False,
) -> None:
    """Check kernel cases, and run gtest programs, CTest projects and pytest suites.

    Every test gets one outcome, and those that do not pass are printed. See docs/guides/running.md.

    If the input is a job file, run that job. With no input and no suite, run the job in `kernelproof.yaml`. See
    docs/reference/jobs.md.
    """
    given, has_programs = _given(context), bool(gtest or ctest or pytest)
    not_for_jobs = [flag for name, flag in given.items() if name not in _FOR_JOBS]
    if not (not_for_jobs or out or dry_run or cancel or resume) and len(inputs or []) <= 1:
        from kernelproof.jobs.folder import supersede_last_run

        # Before the file is read, since a typo can keep it from being recognised as a job.
        supersede_last_run(inputs[0] if inputs else None)
    if job := None if has_programs else _job_file(inputs or []):
        from kernelproof.jobs.execution import JobOptions, cancel_job, run_job
        from kernelproof.plan.shards import parse_shard

        if not_for_jobs:
            raise InputError(
                f"{not_for_jobs[0]} cannot be used with the job file {job}; set the matching key in that file (see "
                "docs/reference/jobs.md), or give an input to run instead of the job"
            )
        if as_json and (dry_run or cancel):
            raise InputError("--dry-run and --cancel have no JSON output; leave --json out")
        if cancel:
            cancel_job(job, out)
            raise typer.Exit
        if len(base or []) > 1:
            raise InputError(
                "a job takes one --base, which is a revision; to give a step another base, set that step's `base` key"
            )
        options = JobOptions(
            out=out,
            steps=step or [],
            keyword=keyword,
            base=base[0] if base else None,
            shard=parse_shard(shard),
            resume=resume,
            dry_run=dry_run,
            as_json=as_json,
        )
        raise typer.Exit(run_job(job, options))
    if step or dry_run or cancel:
        way_out = "give its file, or write one with `kernelproof init`"
        if inputs and len(inputs) == 1 and not has_programs and os.path.isfile(inputs[0]):  # noqa: PTH113
            way_out = f"{inputs[0]} is no job file, since none of its lines starts with `steps:`"
        raise InputError(f"--step, --dry-run and --cancel are for a job; {way_out}")
    for names, is_there, what in (
        (_FOR_CASES, inputs or not has_programs, "kernel cases"),
        (("gtest_filter", "gtest_args"), gtest, "--gtest"),
        (("ctest_args",), ctest, "--ctest"),
        (("cwd",), gtest or pytest, "--gtest or --pytest"),
        (("python",), pytest or inputs, "--pytest or kernel cases"),
        (("needs_no_kernels",), loads, "--loads"),
    ):
        if not is_there and (idle := [given[name] for name in names if name in given]):
            raise InputError(f"{idle[0]} is for {what}, and this run has none; leave it out")
    from kernelproof.errors import note
    from kernelproof.plan.setting import Setting
    from kernelproof.plan.shards import parse_shard
    from kernelproof.runner.batch import Limits
    from kernelproof.runner.rerun import RerunSetting
    from kernelproof.runner.run_named import run_named
    from kernelproof.runner.run_suites import Request
    from kernelproof.runner.sharing import Sharing, selections_in, without_selections
    from kernelproof.runner.suites import Suites

    variables = parse_variables(env)
    if pytest and os.environ.get("PYTEST_ADDOPTS") and "PYTEST_ADDOPTS" not in variables:
        note("the inherited PYTEST_ADDOPTS is ignored; put its options into --pytest, or give it with --env")
    choices = (inputs, backend, [Path(each).name for each in gtest or []], gtest_filter, gtest_args, pytest, keyword)
    selection = [repr((*choices, selections_in(variables), bool(rerun_failed)))]
    if ctest:
        selection.append(f"ctest {len(ctest)} {ctest_args}")
    request = Request(
        selection=selection,
        needs_kernels=not needs_no_kernels,
        keyword=keyword,
        shard=parse_shard(shard),
        rerun_failed=rerun_failed,
        out=out,
        csv=csv,
        loads=loads,
        resume=resume,
        as_json=as_json,
        allowed=allowed_outcomes(allow),
        seed=seed,
        repeat=repeat,
        environment=variables,
        sharing=Sharing(jobs or 1, runners, not no_pin, gpu_lock),
        limits=Limits(timeout, startup_timeout, harmless_exit or ()),
        takeover=not no_takeover,
        max_failures=max_failures,
        rerun=RerunSetting(list(variables.items())),
        triage_runs=triage,
        triage_budget_s=triage_budget,
        bases=base or [],
        setting=Setting(chips or [], rules or [], versions or [], without_selections(os.environ) | variables),
    )
    suites = Suites(
        inputs=inputs or [],
        includes=includes or [],
        backends=backend or [],
        device=device,
        arrays=arrays,
        options={
            "repeat": repeat,
            "seed": seed,
            "compare": compare,
            "reference": reference,
            "variant": variant,
            "solutions": solutions.lower(),
            "require": " ".join(require or ()),
            "time": time,
        },
        declare=declare or [],
        gtests=gtest or [],
        gtest_filter=gtest_filter,
        gtest_arguments=gtest_args,
        ctests=ctest or [],
        ctest_arguments=ctest_args,
        pytests=pytest or [],
        python=python,
        cwd=cwd,
    )
    raise typer.Exit(run_named(suites, request, chooses_workers=jobs is None))


def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR", help="The run folder of each shard.")],
    out: Annotated[Path, Option(metavar="DIR", help="Write the merged run folder here.")],
    job: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="For shards of a job: the job file. The report then uses that job's history and webhook.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Join the run folders of all shards of one run or job, and exit as the whole run would have.

    See docs/guides/running.md.
    """
    from kernelproof.runner.shards import read_shards, write_merged

    merged = read_shards(folders, out)
    if merged.header.job and merged.header.job.digest:
        from kernelproof.jobs.publishing import publish_merged

        raise typer.Exit(publish_merged(merged, folders, out, job, as_json=as_json))
    if job:
        raise InputError(f"{folders[0]} was not written by a job; leave --job out")
    raise typer.Exit(write_merged(merged, out, as_json=as_json))


def _given(context: typer.Context) -> dict[str, str]:
    """The flags of the command line, by their parameters' names."""
    flags = {flag.name or "": flag.opts[0] for flag in context.command.params}
    return {
        name: flag
        for name, flag in flags.items()
        if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT"
    }


def _job_file(inputs: list[str]) -> Path | None:
    from kernelproof.config import job, job_file

    path = Path(inputs[0] if inputs else job.DEFAULT_FILE)
    # Reading a pipe would use it up.
    if len(inputs) > 1 or not os.path.isfile(path):  # noqa: PTH113  Path.is_file raises on a long problem.
        return None
    return path if not inputs or path.name == job.DEFAULT_FILE or job_file.recognise(read_log(path)) else None
