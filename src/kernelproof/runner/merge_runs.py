"""`kernelproof merge`."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from kernelproof.errors import ExitCode, InputError
from kernelproof.report.console import LiveReport
from kernelproof.results.journal import Journal, Run, read_run, refuse_if_occupied
from kernelproof.results.merge import merge
from kernelproof.results.outcome import exit_code


def read_shards(folders: Sequence[Path], out: Path) -> Run:
    """Join the shards in these folders, if `out` is free to take them."""
    refuse_if_occupied(out)
    if len(set(folders)) < len(folders):
        raise InputError(
            f"{max(folders, key=folders.count)} is given twice, which would be a duplicate shard; give it once"
        )
    return merge({str(folder): read_run(folder) for folder in folders})


def write_merged(run: Run, out: Path, *, as_json: bool) -> ExitCode:
    with contextlib.closing(Journal(out)) as journal:
        journal.write(run)
    code = exit_code(run.results, run.incidents, run.header.allowed)
    with LiveReport(run, as_json=as_json) as report:
        report.add_backends()
        report.finish(code)
    return code
