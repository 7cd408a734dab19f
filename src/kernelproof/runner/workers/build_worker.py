"""Build a batch of recipes: `python -m ... JOB.json`."""

import os
import sys
from pathlib import Path

import msgspec

from kernelproof.binaries.build import build
from kernelproof.binaries.recipe import Recipe
from kernelproof.results.outcome import Outcome
from kernelproof.runner.workers.link import Link
from kernelproof.targets.chip import chip_files_in
from kernelproof.targets.chips import Chips


class _Job(msgspec.Struct):
    fd: int
    cases: list[tuple[Recipe, str]]  # With where each object goes.
    cache: str | None


def main() -> None:
    job = msgspec.json.decode(Path(sys.argv[1]).read_bytes(), type=_Job)
    chips = Chips(chip_files_in(os.environ))
    link = Link(job.fd, len(job.cases))
    link.send("ready")
    for number, (recipe, out) in enumerate(job.cases):
        if number >= link.count():
            break
        link.start(recipe.id)
        try:
            built = build(recipe, Path(out), chips, Path(job.cache) if job.cache else None)
            link.end(recipe.id, built.outcome, built.reason, built.detail, clean=True)
        except OSError as error:
            link.end(recipe.id, Outcome.NOT_RUN, f"{error.filename}: {error.strerror}")
    link.send("done")


if __name__ == "__main__":
    main()
