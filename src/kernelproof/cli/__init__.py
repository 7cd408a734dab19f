"""Arguments in, exit code out. Commands import their work late, so that `--help` needs no NumPy."""

import gc
import os
import sys
from typing import Annotated

import typer

import kernelproof
from kernelproof.cli import binaries, build, doctor, fuzz, jobs, listing, report, run, scrub, selftest, shrink, streams
from kernelproof.errors import ExitCode, InputError, KernelproofError
from kernelproof.report.escaping import printable

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    # Typer imports pydantic to validate a flag that has no default, which would double the time of `COMMAND --help`.
    context_settings={"help_option_names": ["-h", "--help"], "default_map": {"help": False}},
    epilog="Example: kernelproof run matmul:m=4095,n=4095,k=1024,dtype=bf16",
)
_COMMANDS = (  # The name, the function, its line in the list of commands, and an example.
    (
        "run",
        run.run,
        "Check kernels, or run test suites or a whole job.",
        "smoke --backend kernels.py:mine --out results",
    ),
    ("fuzz", fuzz.fuzz, "Search for faults that no list of cases holds.", "attention:dtype=bf16 conv --for 10m"),
    (
        "shrink",
        shrink.shrink,
        "Reduce a failing problem to a bug report.",
        "matmul:m=99,n=99,k=99 --backend kernels.py:mine",
    ),
    ("merge", run.merge, "Join the shards of one run.", "shard-1 shard-2 --out results"),
    ("list", listing.list_cases, "Print the kernel cases of an input.", "edges -k dtype=bf16"),
    (
        "coverage",
        listing.coverage,
        "Show which cases run on which chip.",
        "tests/data --target gfx1250 --against gfx942",
    ),
    ("lint", listing.lint, "Find marks and rules that miss their chip.", "tests/data rules.yaml"),
    ("doctor", doctor.doctor, "Say which chip this machine has.", "--target gfx1250-strict --one-gpu"),
    (
        "audit",
        binaries.audit,
        "Check that a library holds the right code.",
        "install/ --target 'gfx942;gfx1250-strict'",
    ),
    ("diff", binaries.diff, "Compare two builds kernel by kernel.", "before/lib after/lib"),
    (
        "build",
        build.build,
        "Compile kernels for any chip, as tests.",
        "gemm.hip --target 'gfx942;gfx950' --require fp8",
    ),
    ("report", report.report, "Say how a run ended, and what changed.", "'blas=shard-*.log' --history nightlies"),
    ("scrub", scrub.scrub, "Remove unreleased hardware's details from a log.", "--pattern 'project-\\w+' < test.log"),
    ("bisect", jobs.bisect, "Find the commit that broke a job's step.", "--good v1.2 --step unit -k SplitK"),
    ("gate", jobs.gate, "Say whether a job runs for this CI event.", "--changed files.txt"),
    ("init", jobs.init, "Write a job file and a GitHub workflow.", "--target gfx942 --runs-on linux-gfx942"),
    ("selftest", selftest.selftest, "Plant faults, and show which are caught.", "--json"),
)
_GC_THRESHOLD = 100_000  # At Python's own, collections take a tenth of our time in a run of many short tests.
_WITH_COLOURS = ("run", "fuzz", "merge", "build", "selftest")
for name, function, line, example in _COMMANDS:
    app.command(name, short_help=line, epilog=f"\b\nExample: kernelproof {name} {example}")(function)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernelproof {kernelproof.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Show that GPU kernels give the right numbers.

    The exit code is 0 if all is well, 1 if a test failed or something was found, 2 for bad usage or input, and 3 if
    the set-up failed or nothing was checked.
    """
    if context.invoked_subcommand in _WITH_COLOURS:
        streams.allow_styles()


def main() -> None:
    if sys.stdout is None:
        print("kernelproof: stdout is closed; the output is not whole", file=sys.stderr)
        sys.exit(ExitCode.NOTHING_RUN)
    streams.make_inert()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        try:
            app(prog_name="kernelproof")
        finally:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Or Python would flush again as it ends, and complain.
        if not isinstance(error, BrokenPipeError):
            print(f"kernelproof: {error}; the output is not whole", file=sys.stderr)
        sys.exit(ExitCode.FINDINGS if isinstance(error, BrokenPipeError) else ExitCode.NOTHING_RUN)
    except KernelproofError as error:
        print(f"kernelproof: {printable(str(error))}", file=sys.stderr)
        sys.exit(ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.NOTHING_RUN)
