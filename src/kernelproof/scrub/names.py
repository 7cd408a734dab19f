"""Tests' names, with their verdicts. They may hold any word or number, and stay."""

import re

from kernelproof.scrub.identities import EVERYWHERE
from kernelproof.scrub.rules import Rules
from kernelproof.scrub.words import WORD

# What a CI service, CTest, pytest, a launcher or our own console puts before a line.
PREFIX = (
    r"(?:[^\t]{1,200}+\t[^\t]{1,200}+\t(?=\d{4}-|<redacted>))?[ \t]*+"
    r"(?>(?:\[?\d{4}-\d\d-\d\dT[\d:.]++Z\]? |<redacted>:? |\d{1,4}: |\[\w{1,16}\][: ]|[|>E] ++){0,5})[ \t]*+"
)
START = f"^{PREFIX}"

GTEST_TAG = r"\[(?: RUN      |       OK |  FAILED  |  SKIPPED | DISABLED )\] "
GTEST_NAME = rf"\d*+[A-Za-z_][{WORD}/-]*+\.[{WORD}/-]++"
# Where pytest has shortened a text with `...`, what follows is no longer the name.
_PARAMETERS = r"\[[^][.\r\n]*+(?:\]|(?>(?:[^][.\r\n]++|\.(?!\.\.)|\[[^][\r\n]*+\]){1,499})\])"
PYTEST_VERDICT = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_PATH = rf"(?:[A-Za-z_.]|\d{{1,3}}_)[{WORD}/.-]{{0,200}}+"
PYTHON_FILE = rf"{_PATH}(?<=\.py)"
_PYTEST_FILE = rf"{_PATH}(?:(?<=\.py)|(?<=\.yaml)|(?<=\.rst)|(?<=\.txt))"
_PYTEST_NAME = rf"{_PYTEST_FILE}::[{WORD}:]++(?:{_PARAMETERS}|)(?:@[A-Za-z_]\w*+|)"  # `|)` is faster than `)?`.
_CTEST_VERDICT = "failed|timeout|segfault|aborted|killed|illegal|numerical|run|skipped|disabled"
_RUST_NAME = r"[A-Za-z_]\w*+(?>(?:::\w++)*)"
_OUR_LABEL = "FAILED|CRASHED|TIMEOUT|XPASSED|NOT-RUN|FLAKY|UNSUPPORTED|OOM|TRIAGE"
PROBLEM_KEYS = r":[a-z]\w*+=[\w.+-]++(?>(?:,[a-z]\w*+=[\w.+-]++)*)(?:#[\w/.+-]++)?"

# Nearly every line of a test log has one of these, and the names are all that sets most lines apart.
_IN_A_GTEST_LINE = re.compile(rf"({GTEST_TAG})({GTEST_NAME})(?=[ \r\n]|, where)".encode())
# Two patterns that each start with a fixed character are faster than one that starts with either.
_IN_A_PYTEST_LINE = [re.compile(rf"({lead})({_PYTEST_NAME})(?=[ \r\n])".encode()) for lead in " \n"]
_SIGN_OF_PYTEST = re.compile(rb"\.(?:py|yaml|rst|txt)::")
_NAMES_IN_A_BATCH = 128

TESTS = Rules(
    ("RUN OK FAILED SKIPPED DISABLED", rf"{GTEST_TAG}{GTEST_NAME}(?=$| |, where)"),
    ("setuptestsuite", rf"{GTEST_TAG}[\w/]++: SetUpTestSuite"),
    ("::", rf"(?<![\w/.-]){_PYTEST_NAME}(?: (?:{PYTEST_VERDICT}))?"),
    (r"\.py(?!::)", rf"(?<![\w/.-]){PYTHON_FILE} [.FEsxX]++(?=$| )|ERROR (?:collecting )?{PYTHON_FILE}(?=$| )"),
    (
        "_$",
        rf"{START}_++ (?:ERROR at \w++ of )?(?P<it>(?>(?:\w++\.)*)test\w*+(?:{_PARAMETERS})?) _++$",
    ),  # pytest's titles.
    ("#0", r"\bTest ++#\d++: \S++ \.*+(?:\*\*\*| ++|(?=Subprocess |Child ))[A-Za-z]++"),  # CTest.
    ("start", rf"{START}(?P<it>Start ++\d++: [A-Za-z_]\S*+)$"),
    (
        r"0\x20-\x20",  # CTest's list, where labels may follow.
        rf"{START}(?P<it>\d++ - [A-Za-z_]\S*+ \((?=[A-Za-z ]*?\b(?i:{_CTEST_VERDICT})\b)[A-Za-z ]++\))(?=$|  )",
    ),
    (r"\.\.\.", rf"{START}(?P<it>[A-Za-z_]\w*+ \([A-Za-z_][\w.]*+\) \.\.\. [A-Za-z]++)"),  # unittest.
    (r"\.\.\.", rf"{START}(?P<it>test {_RUST_NAME} \.\.\. (?:ok|FAILED|ignored|bench))"),  # cargo.
    ("panicked", rf"(?<=thread '){_RUST_NAME}(?=' (?:\(\d++\) )?panicked)"),
    ("stdout", rf"{START}---- (?P<it>{_RUST_NAME}) stdout ----$"),
    ("occurred", rf"{START}(?P<it>[A-Za-z_][\w/:<>,]*+) ++ERROR OCCURRED: '"),  # Google Benchmark.
    ("FAIL ERROR", rf"{START}(?P<it>(?:FAIL|ERROR): test\w*+ \([A-Za-z_][\w.]*+\))"),
    (
        "FAILED CRASHED TIMEOUT XPASSED RUN FLAKY UNSUPPORTED OOM TRIAGE",  # Our own console.
        rf"{START}(?P<it>(?:{_OUR_LABEL}) (?:{GTEST_NAME}|(?:{PYTHON_FILE}:)?[A-Za-z_]\w*+{PROBLEM_KEYS}))(?=$| \[|: )",
    ),
    ("had", rf"\bafter (?P<it>{GTEST_NAME}) had failed"),
)


def with_blank_names(shapes: bytes) -> bytes:
    """Return the shapes of whole lines, with a blank name of the same length for each harmless name of a test.

    The same spans go from a line either way, and a log has few such shapes however many names it has.
    """
    shapes = _blanked(shapes, _IN_A_GTEST_LINE, b"z.z")
    if b":" in shapes and _SIGN_OF_PYTEST.search(shapes):
        for pattern in _IN_A_PYTEST_LINE:
            shapes = _blanked(b"\n" + shapes, pattern, b"z.py::z")[1:]
    return shapes


def _blanked(shapes: bytes, pattern: re.Pattern[bytes], blank: bytes) -> bytes:
    pieces = pattern.split(shapes)  # In threes: other text, what leads up to a name, and the name.
    names = pieces[2::3]
    lengths = list(map(len, names))
    blanks = {length: blank.ljust(length, b"z") for length in set(lengths)}
    pieces[2::3] = map(blanks.__getitem__, lengths)
    if suspects := _suspects(list(set(names))):
        pieces[2::3] = [name if name in suspects else blanks[len(name)] for name in names]
    return b"".join(pieces)


def _suspects(names: list[bytes]) -> set[bytes]:
    """Return the names that may hold an identity. Few do, so they are first tried in batches."""
    suspects: set[bytes] = set()
    for first in range(0, len(names), _NAMES_IN_A_BATCH):
        batch = names[first : first + _NAMES_IN_A_BATCH]
        if EVERYWHERE.cues.has_a_sign(b"\n".join(batch)):
            suspects.update(filter(EVERYWHERE.cues.has_a_sign, batch))
    return suspects
