"""Record what code a run tests, and join the shards that have tested the same (`kernelproof merge`)."""

import contextlib
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from kernelproof.config.event import stated_commit
from kernelproof.config.git import checked_out_commit
from kernelproof.errors import ExitCode, InputError, SetupError
from kernelproof.report.console import LiveReport
from kernelproof.results.journal import Journal, Origin, Run, digest, read_run, refuse_if_occupied
from kernelproof.results.merge import merge
from kernelproof.results.outcome import exit_code
from kernelproof.runner.driver import Listing


def origin_of(environment: Mapping[str, str], folder: Path, listings: Iterable[Listing] = ()) -> Origin:
    """Describe the commit that is checked out in a folder, and the programs of these listings.

    Only the contents of files count, since each host may keep them in a folder of its own.
    """
    parts: list[str] = []
    for listing in listings:
        parts += map(_content_digest, listing.files)
        parts += (f"{name} {version}" for name, version in listing.versions.items())
    return Origin(commit=stated_commit(environment), checkout=checked_out_commit(folder), programs_digest=digest(parts))


def _content_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}; a shard must be able to read what it runs") from error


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
