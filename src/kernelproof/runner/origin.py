"""Record what code a run tests: for its report, and so that `merge` can refuse shards of different code."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from kernelproof.config.event import stated_commit
from kernelproof.config.git import checked_out_commit
from kernelproof.errors import SetupError
from kernelproof.results.journal import Origin, digest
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
