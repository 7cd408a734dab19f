"""Shrink one problem, beside others: `python -m ... JOB.pickle ANSWER.json`. If it cannot, its last line says why."""

import pickle
import sys
from pathlib import Path

import msgspec

from kernelproof.errors import KernelproofError
from kernelproof.runner.shrink import ShrinkJob, shrink


def main() -> None:
    job: ShrinkJob = pickle.loads(Path(sys.argv[1]).read_bytes())
    try:
        Path(sys.argv[2]).write_bytes(msgspec.json.encode(shrink(job)))
    except KernelproofError as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main()
