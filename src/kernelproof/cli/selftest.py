"""`kernelproof selftest`."""

from typing import Annotated

import typer

from kernelproof.cli.options import Json, Seed


def selftest(
    device: Annotated[
        str,
        typer.Option(
            metavar="cpu|cuda", help="cuda plants the faults that exist only on a GPU, in place of the others."
        ),
    ] = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Plant a fault of each kind in a correct kernel, and show who catches it."""
    from kernelproof.report.console import print_tables, with_progress
    from kernelproof.report.escaping import json_line
    from kernelproof.verify import gpu_selftest as on_gpu
    from kernelproof.verify import selftest as work

    rows = list(with_progress(work.selftest(seed) if device == "cpu" else on_gpu.gpu_selftest(device, seed)))
    if as_json:
        print("\n".join(map(json_line, rows)))
    else:
        print_tables(work.tables(rows) if device == "cpu" else [on_gpu.table(rows)])
    raise typer.Exit(0 if all(row.verdicts[work.OURS].is_right for row in rows) else 1)
