"""`kernelproof scrub`."""

import gc
import os
import socket
from pathlib import Path
from typing import Annotated

import typer

from kernelproof.cli.options import Texts, own_patterns
from kernelproof.errors import InputError
from kernelproof.report.escaping import without_commands

_PIECE_BYTES = 256 << 10
_COMPRESSED = (b"\x1f\x8b", b"\x28\xb5\x2f\xfd", b"\xfd7zXZ", b"BZh9", b"PK\x03\x04")  # gzip, zstd, xz, bzip2, zip.


def scrub(
    stray: Annotated[Texts, typer.Argument(metavar="< LOG", hidden=True)] = None,
    pattern: Annotated[
        Texts,
        typer.Option(metavar="REGEX", help="Also remove whatever matches this regular expression, in any letter case."),
    ] = None,
    pattern_file: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="Read patterns from this file, one on each line, so that they do not appear in a logged command.",
        ),
    ] = None,
) -> None:
    """Copy a log from stdin to stdout, without device names, addresses and every number that is not known to be safe.

    See docs/guides/scrubbing.md.
    """
    from kernelproof.scrub.stream import Scrubber

    if stray:  # Not shown, since it may be the second word of a secret pattern.
        raise InputError("scrub takes no argument, and reads stdin; write: kernelproof scrub < FILE")
    scrubber = Scrubber(own_patterns(pattern, pattern_file), host=socket.gethostname())
    gc.freeze()  # Or the collector would walk all that is imported, again and again, and for 30 ms at the end.
    piece = os.read(0, _PIECE_BYTES)
    if piece.startswith(_COMPRESSED):
        raise InputError("stdin is compressed, so nothing in it can be scrubbed; unpack it first, as with zcat")
    with open(1, "wb", closefd=False) as out:
        while piece:
            out.write(_inert(scrubber.feed(piece)))
            out.flush()
            piece = os.read(0, _PIECE_BYTES)
        out.write(_inert(scrubber.close()))


def _inert(lines: bytes) -> bytes:
    """Disarm the commands of CI services, and leave every other byte as it is."""
    return without_commands(lines.decode(errors="surrogateescape")).encode(errors="surrogateescape")
