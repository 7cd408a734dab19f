"""Arguments in, exit code out. Commands import their work late, so that `--help` needs no NumPy."""

import io
import sys
from typing import Annotated

import typer

import kernelproof
from kernelproof.cli import binaries, build, ci, doctor, listing, report, run, scrub, selftest, shrink
from kernelproof.errors import InputError, KernelproofError
from kernelproof.results.outcome import ExitCode

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="Example: kernelproof run matmul:m=4095,n=4095,k=1024,dtype=bf16",
)
app.command("run", epilog="Example: kernelproof run smoke --backend my_kernels.py:matmul --out results")(run.run)
app.command("merge", epilog="Example: kernelproof merge shard-1 shard-2 --out results")(run.merge)
app.command("list", epilog="Example: kernelproof list edges -k dtype=bf16")(listing.list_cases)
app.command("coverage", epilog="Example: kernelproof coverage tests/data --target gfx1250 --against gfx942")(
    listing.coverage
)
app.command("lint", epilog="Example: kernelproof lint tests/data rules.yaml")(listing.lint)
app.command("audit", epilog="Example: kernelproof audit install/ --target 'gfx942;gfx1250-strict'")(binaries.audit)
app.command("diff", epilog="Example: kernelproof diff before/lib after/lib")(binaries.diff)
app.command("build", epilog="Example: kernelproof build gemm.hip --target 'gfx942;gfx950' --require fp8")(build.build)
app.command("doctor", epilog="Example: kernelproof doctor --target gfx1250-strict --one-gpu")(doctor.doctor)
app.command("shrink", epilog="Example: kernelproof shrink matmul:m=4095,n=4095,k=1000 --backend kernels.py:mine")(
    shrink.shrink
)
app.command("scrub", epilog="Example: ./hipblaslt-test 2>&1 | kernelproof scrub --pattern 'project-\\w+'")(scrub.scrub)
app.command("gate", epilog="Example: KERNELPROOF_EVENT=pull_request kernelproof gate --changed files.txt")(ci.gate)
app.command("init", epilog="Example: kernelproof init --target gfx942 --runs-on linux-gfx942")(ci.init)
app.command("report", epilog="Example: kernelproof report 'blas=shard-*.log' --history nightlies")(report.report)
app.command("selftest", epilog="Example: kernelproof selftest --json")(selftest.selftest)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"kernelproof {kernelproof.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Show that GPU kernels give the right numbers.

    Exit codes: 0 all good, 1 findings, 2 bad usage or input, 3 set-up failed or nothing was run.
    """


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Names may hold what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="kernelproof")
    except KernelproofError as error:
        print(f"kernelproof: {error}", file=sys.stderr)
        sys.exit(ExitCode.BAD_INPUT if isinstance(error, InputError) else ExitCode.NOTHING_RUN)
