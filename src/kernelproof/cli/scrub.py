"""`kernelproof scrub`."""

import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import Texts, own_patterns
from kernelproof.errors import SetupError

_PIECE_BYTES = 256 << 10


def scrub(
    pattern: Annotated[Texts, typer.Option(metavar="REGEX", help="Remove this too, in any letter case.")] = None,
    patterns: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="One REGEX on each line, so that no command shows them.")
    ] = None,
) -> None:
    """Copy stdin to stdout, without device details, product names, hosts, times and performance."""
    from kernelproof.scrub.stream import Scrubber

    own = own_patterns(pattern, patterns)
    scrubber = Scrubber(own, host=socket.gethostname())
    try:
        with open(1, "wb", closefd=False) as out:
            while piece := os.read(0, _PIECE_BYTES):
                out.write(scrubber.feed(piece))
                out.flush()
            out.write(scrubber.close())
    except BrokenPipeError:
        raise  # Typer ends quietly on it.
    except OSError as error:
        raise SetupError(f"cannot copy stdin to stdout: {error.strerror}; the scrubbed log is not whole") from error
