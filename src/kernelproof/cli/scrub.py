"""`kernelproof scrub`."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import Texts
from kernelproof.config.text import read_text

_PIECE_BYTES = 256 << 10


def scrub(
    pattern: Annotated[Texts, typer.Option(metavar="REGEX", help="Remove this too, in any letter case.")] = None,
    patterns: Annotated[
        Path | None, typer.Option(metavar="FILE", help="One REGEX on each line, so that no command shows them.")
    ] = None,
) -> None:
    """Copy stdin to stdout, without device details, product names, hosts, times and performance."""
    from kernelproof.scrub.stream import Scrubber

    listed = filter(None, map(str.strip, read_text(patterns).splitlines())) if patterns else ()
    scrubber = Scrubber([*(pattern or ()), *listed], host=socket.gethostname())
    while piece := os.read(sys.stdin.fileno(), _PIECE_BYTES):
        sys.stdout.buffer.write(scrubber.feed(piece))
        sys.stdout.buffer.flush()
    sys.stdout.buffer.write(scrubber.close())
