"""The lines in which CMake's builds name each file that they make.

Every such line has a new path, and so a new shape. The parts between a path's slashes and underscores do repeat, so
each part is decided once. The line loses just what the rules for whole lines would take from it.
"""

import re
from collections.abc import Callable, Iterable

from kernelproof.scrub.devices import TELLING_WORDS
from kernelproof.scrub.identities import EVERYWHERE, OUTSIDE_NAMES
from kernelproof.scrub.lines import for_numbers, shape_of
from kernelproof.scrub.safe import PROGRESS, TYPE_WIDTHS
from kernelproof.scrub.words import MARK, Line, around

_LANGUAGE = "(?:CXX|C|HIP|CUDA|ASM|Fortran)"
_ACTIONS = (
    f"Building {_LANGUAGE} object",
    f"Linking {_LANGUAGE} (?:executable|shared library|static library)",
    "Built target",
    "Generating",
)
STEP = re.compile(f"({PROGRESS} (?:{'|'.join(_ACTIONS)}) )(.*/|)(.*+)".encode(), re.DOTALL)  # Action, folder, file.

# A digit after a dot may belong to a version, which only the rules for whole lines know.
_PLAIN_PART = re.compile(rb"/|(?>(?:[a-z0+-]|\.(?!0)){0,200})[\r\n]*+")
# Those rules also see across the underscore in sm_90, x86_64, MI_300, _ID75ff and a token such as hf_abc.
_TIED_TO_A_NEIGHBOUR = re.compile(
    rb"(?<![a-z0])(?:sm|compute|x00|gh[pousr]|github|hf)$|(?<![a-z])mi$|^id[0a-f]{4}|glpat-"
)
_JOINED_MARKS = re.compile(rb"%s(?>(?:_%s)+)" % (MARK, MARK))  # Numbers that an underscore joins are one.
_NEEDS_THE_LINE = 0  # A byte that no log has by now.
_MOST_REMEMBERED_BYTES = 1 << 20


class _Remembered(dict[bytes, bytes]):
    """The latest answers of a function. A look-up takes half the time of one through `functools.lru_cache`."""

    def __init__(self, scrub: Callable[[bytes], bytes]) -> None:
        self._scrub = scrub
        self._size_bytes = 0

    def __missing__(self, text: bytes) -> bytes:
        if self._size_bytes > _MOST_REMEMBERED_BYTES:
            self.clear()
            self._size_bytes = 0
        scrubbed = self[text] = self._scrub(text)
        self._size_bytes += len(text) + len(scrubbed) + 100
        return scrubbed


def scrubbed_steps(lines: list[bytes]) -> dict[int, bytes]:
    """Return each step among the lines, by its index, without the numbers in its path.

    At least one line must be a step. A step is left out if the rules for whole lines have to see it.
    """
    steps = {index: step.groups() for index, step in enumerate(map(STEP.match, lines)) if step}
    actions, folders, files = zip(*steps.values(), strict=True)
    scrubbed = map(b"".join, zip(actions, map(_FOLDERS.__getitem__, folders), _scrubbed_names(files), strict=True))
    return {index: step for index, step in zip(steps, scrubbed, strict=True) if _NEEDS_THE_LINE not in step}


def _scrubbed_folder(folder: bytes) -> bytes:
    return b"/".join(_scrubbed_names(folder.split(b"/")))


def _scrubbed_names(names: Iterable[bytes]) -> list[bytes]:
    """Scrub names of files or folders as one text, in which a slash between each two is a part of its own."""
    parts = b"_/_".join(names).split(b"_")
    scrubbed = b"_".join(map(_PARTS.__getitem__, parts))
    return _JOINED_MARKS.sub(MARK, scrubbed).split(b"_/_")


def _scrubbed_part(part: bytes) -> bytes:
    shape = Line.of(shape_of(part))
    if (
        not _PLAIN_PART.fullmatch(shape.lower)
        or _TIED_TO_A_NEIGHBOUR.search(shape.lower)
        or TELLING_WORDS.intersection(shape.words)
        or EVERYWHERE.cues.has_a_sign(shape.lower)
        or OUTSIDE_NAMES.spans(shape)
    ):
        return bytes([_NEEDS_THE_LINE])
    hidden, widths = for_numbers(shape.text)
    has_an_odd_width = any(part[start:end] not in TYPE_WIDTHS for start, end in widths)
    if has_an_odd_width or (hidden and b"-" in part):  # How far such a number reaches depends on its neighbours.
        return bytes([_NEEDS_THE_LINE])
    return MARK.join(part[stretch] for stretch in around(hidden))


_FOLDERS, _PARTS = _Remembered(_scrubbed_folder), _Remembered(_scrubbed_part)
