"""`kernelproof selftest`."""

from typing import Annotated

import typer

from kernelproof.cli.options import Json, Seed


def selftest(
    device: Annotated[
        str,
        typer.Option(
            metavar="cpu|cuda",
            help="With `cuda`, plant the faults that exist only on a GPU, in place of the others. Each has a "
            "correct twin, and counts as caught only if its cause is named correctly.",
        ),
    ] = "cpu",
    seed: Seed = 0,
    as_json: Json = False,
) -> None:
    """Plant faults in correct kernels, and show which ones kernelproof and four common tolerance rules catch.

    The faults are planted in NumPy kernels for every operation and narrow format. Correct kernels are checked too, some
    of which add in other orders or declare cheaper arithmetic. The exit code is 1 if kernelproof misjudges any kernel.
    With --json, each line also has the problem and the diagnosis. See docs/explanation/blind-spots.md for the kinds of
    fault.

    The four rules get the same sizes, layouts and repeats, on normally distributed data, and see every output.
    `assert_close` requires each element to be within PyTorch's default tolerance for its type, and `allclose 1e-2`
    within `0.01 + 0.01*abs(reference)`. `2x baseline` allows twice the largest error of a plain kernel that adds in
    f32. `calc_diff` requires `sum((x-y)^2) / sum(x^2+y^2)` to be at most 1e-5.
    """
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
