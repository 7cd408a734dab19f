"""Record what a shard runs, so that `merge` can refuse shards of different code."""

import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path

from kernelproof.config.git import checked_out_commit
from kernelproof.errors import SetupError
from kernelproof.results.journal import Origin, digest
from kernelproof.runner.driver import Listing

# Ours, then those of GitHub Actions, GitLab, Buildkite and Jenkins.
_COMMIT_VARIABLES = ("KERNELPROOF_COMMIT", "GITHUB_SHA", "CI_COMMIT_SHA", "BUILDKITE_COMMIT", "GIT_COMMIT")


def origin_of(listings: Iterable[Listing], environment: Mapping[str, str]) -> Origin:
    """Describe the commit and the programs that a shard runs.

    Only the contents of files count, since each host may keep them in a folder of its own.
    """
    parts: list[str] = []
    for listing in listings:
        parts += map(_content_digest, listing.files)
        parts += (f"{name} {version}" for name, version in listing.versions.items())
    stated = (environment.get(name, "") for name in _COMMIT_VARIABLES)
    return Origin(
        commit=next((commit for commit in stated if commit not in ("", "HEAD")), ""),
        checkout=checked_out_commit(Path.cwd()),
        programs_digest=digest(parts),
    )


def _content_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise SetupError(f"{path}: {error.strerror}; a shard must be able to read what it runs") from error
