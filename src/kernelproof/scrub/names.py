"""Tests' names, with their verdicts. They may hold any word or number, and stay."""

import re

_REACH = 1000  # How far from a place a name's ends are looked for.

TEST = re.compile(
    rb"""
    \[(?:[ ]RUN[ ]{6} | [ ]{7}OK[ ] | [ ][ ]FAILED[ ][ ] | [ ][ ]SKIPPED[ ] | [ ]DISABLED[ ])\][ ]
        [\w/.-]++ (?=$|[ ]|,[ ]where)
    | (?<![\w/.-]) [A-Za-z_.] [\w/.-]{0,200}+ (?<=\.py)  # pytest
        (?: ::[\w:]++ (?:\[ (?:[^][]|\[[^][]*+\]){0,500}+ \])? (?:[ ](?:PASSED|FAILED|ERROR|SKIPPED|XFAIL|XPASS))?
          | [ ][.FEsxX]++ (?=$|[ ]) )
    | \bTest[ ]++\#\d++:[ ] \S++ [ ]\.*+ (?:\*\*\*|[ ]++) \w++  # ctest
    | ^\s*+ \d++[ ]-[ ] \S++ [ ]\([A-Za-z ]++\)$
    | ^\w++ [ ]\([\w.]++\) [ ]\.\.\.[ ] [A-Za-z]++  # unittest
    """,
    re.VERBOSE,
)


def is_in_a_name(text: bytes, place: int) -> bool:
    before = (text[max(place - _REACH, 0) : place] + b"-").splitlines()[-1][:-1]
    line = before + text[place : place + _REACH].splitlines()[0]
    may_have_one = b"] " in before or b"::" in before or b"#" in before
    return bool(may_have_one and (test := TEST.search(line)) and test.start() <= len(before) < test.end())
