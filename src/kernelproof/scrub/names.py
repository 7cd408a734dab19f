"""Tests' names, with their verdicts. They may hold any word or number, and stay."""

import re

from kernelproof.scrub.words import Rules, Span

# What a CI service, CTest, pytest, a launcher or our own console puts before a line.
PREFIX = (
    r"(?:[^\t]{1,200}+\t[^\t]{1,200}+\t(?=\d{4}-|<redacted>))?[ \t]*+"
    r"(?:\[?\d{4}-\d\d-\d\dT[\d:.]++Z\]? |<redacted>:? |\d{1,4}: |\[\w{1,16}\][: ]|[|>E] ++){0,5}+[ \t]*+"
)
START = f"^{PREFIX}"

GTEST_TAG = r"\[(?: RUN      |       OK |  FAILED  |  SKIPPED | DISABLED )\] "
GTEST_NAME = r"\d*+[A-Za-z_][\w/-]*+\.[\w/-]++"
# Where pytest has shortened a text with `...`, what follows is no longer the name.
_PARAMETERS = r"\[(?:[^][.]++|\.(?!\.\.)|\[[^][]*+\]){0,500}+\]"
PYTEST_VERDICT = "PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS"
_PATH = r"(?:[A-Za-z_.]|\d{1,3}_)[\w/.-]{0,200}+"
PYTHON_FILE = rf"{_PATH}(?<=\.py)"
_PYTEST_FILE = rf"{_PATH}(?:(?<=\.py)|(?<=\.yaml)|(?<=\.rst)|(?<=\.txt))"
_PYTEST_NAME = rf"{_PYTEST_FILE}::[\w:]++(?:{_PARAMETERS})?(?:@[A-Za-z_]\w*+)?"
_OUR_LABEL = "FAILED|CRASHED|TIMEOUT|XPASSED|NOT-RUN|FLAKY|UNSUPPORTED|OOM|TRIAGE"
PROBLEM_KEYS = r":[a-z]\w*+=[\w.+-]++(?:,[a-z]\w*+=[\w.+-]++)*+(?:#[\w/.+-]++)?"

# Nearly every line of a test log has one of these, and the names are all that sets most lines apart.
_IN_A_GTEST_LINE = re.compile(rf"{GTEST_TAG}(?P<name>{GTEST_NAME})(?=$| |, where)", re.ASCII)
_IN_A_PYTEST_LINE = re.compile(rf"(?P<name>{_PYTEST_NAME})(?=$| )", re.ASCII)

TESTS = Rules(
    ("run ok failed skipped disabled", rf"{GTEST_TAG}{GTEST_NAME}(?=$| |, where)"),
    ("setuptestsuite", rf"{GTEST_TAG}[\w/]++: SetUpTestSuite"),
    ("::", rf"(?<![\w/.-]){_PYTEST_NAME}(?: (?:{PYTEST_VERDICT}))?"),
    (r"\.py(?!::)", rf"(?<![\w/.-]){PYTHON_FILE} [.FEsxX]++(?=$| )|ERROR (?:collecting )?{PYTHON_FILE}(?=$| )"),
    (
        "_$",
        rf"{START}_++ (?:ERROR at \w++ of )?(?P<it>(?:\w++\.)*+test\w*+(?:{_PARAMETERS})?) _++$",
    ),  # pytest's titles.
    ("test", r"\bTest ++#\d++: \S++ \.*+(?:\*\*\*| ++)[A-Za-z]++"),  # CTest.
    ("start", rf"{START}(?P<it>Start ++\d++: [A-Za-z_]\S*+)$"),
    (
        "failed timeout segfault aborted killed illegal numerical run skipped disabled",
        rf"{START}(?P<it>\d++ - [A-Za-z_]\S*+ \([A-Za-z ]++\))$",
    ),
    (r"\.\.\.", rf"{START}(?P<it>[A-Za-z_]\w*+ \([A-Za-z_][\w.]*+\) \.\.\. [A-Za-z]++)"),  # unittest.
    ("fail error", rf"{START}(?P<it>(?:FAIL|ERROR): test\w*+ \([A-Za-z_][\w.]*+\))"),
    (
        "failed crashed timeout xpassed run flaky unsupported oom triage",  # Our own console.
        rf"{START}(?P<it>(?:{_OUR_LABEL}) (?:{GTEST_NAME}|(?:{PYTHON_FILE}:)?[A-Za-z_]\w*+{PROBLEM_KEYS}))(?=$| \[|: )",
    ),
    ("had", rf"\bafter (?P<it>{GTEST_NAME}) had failed"),
)


def common_name(line: str) -> tuple[Span, bytes] | None:
    """Return the place of a gtest's or pytest's name in a line, and a plain name of the same form."""
    if found := _IN_A_GTEST_LINE.search(line):
        return found.span("name"), b"a.b"
    if "::" in line and (found := _IN_A_PYTEST_LINE.match(line, line.rfind(" ", 0, line.index("::")) + 1)):
        return found.span("name"), b"a.py::b"
    return None
