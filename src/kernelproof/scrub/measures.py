"""Numbers that show by their form what they are: amounts with a unit, clock times and IP addresses."""

import re
import string

from kernelproof.scrub.names import is_in_a_name
from kernelproof.scrub.words import MARK

_UNITS = rb"""
    [nmu]?s | [mu]?secs? | (?:nano|micro|milli)?seconds? | min(?:ute)?s? | hours? | \xc2\xb5s | it/s
    | [gtp]?flops? | tops | [kmgt]i?b | gbps | [kmg]?hz | watts? | cus | \xc2\xb0c
    | [gtp](?:f|op)(?=/s) | (?-i: [GTP]F | k?W(?!:) )
"""
_MEASURE = re.compile(
    rb"""(?:
        \d[\d.,]{0,24}+ (?:e[-+]?\d++)? [ ]? (?:%s) (?![\w=-])
        | \d++[hm] [ ]? (?:\d++m[ ]?)? [\d.]++s\b | \d++h [ ]? \d++m\b
        | (?:\d{4}[-/]\d\d[-/]\d\d[T ])? \d{1,3}:\d\d:\d\d (?:[.,]\d++)? (?:Z|[-+]\d\d:?\d\d)?
        | (?<=[\[<]) \d\d:\d\d (?=[<,\]])  # In a progress bar.
        | (?<!version:[ ])(?<!version[ ]) \d{1,3} (?:\.\d{1,3}){3} (?!\w|\.\d)
    )"""
    % _UNITS,
    re.VERBOSE | re.IGNORECASE,
)

# Python finds a pattern quickly only by a fixed start. So the places to try are found in an outline of the text, where
# each sign that may come before a measure is a blank, each digit 0 and each letter a. `_` is none: test_wait_5s stays.
_BEFORE, _LETTERS = b"\t\r\n([<=:\"'~@/|*>`-", string.ascii_letters.encode() + b"\xc2"
_OUTLINE = bytes.maketrans(_BEFORE + _LETTERS + b"123456789", b" " * len(_BEFORE) + b"a" * len(_LETTERS) + b"0" * 9)
_PLACE = re.compile(rb" 0(?=[0.,]{0,24}+(?: ?a| 00[ ,\]])|0{0,2}\.0++\.)")


_CUT = re.compile(rb"\.\.\.(?<=[\w>]\.\.\.)")
_NUMBER_AT_THE_END = re.compile(rb"(?<![\w.])[\w.]*?\d[\d.]*+ ?[A-Za-z]*+\Z")
_NUMBER_AT_THE_START = re.compile(rb"""\A(?:\w*+["']?[:=] ?["']?|[\w.]{0,64}?)\d[\w.]*+""")
_REACH = 64


def _without_cut_numbers(text: bytes) -> bytes:
    """Where pytest shortens a line, a number may have lost its unit, its label or its row."""
    parts = _CUT.split(text)
    for number in range(len(parts) - 1):
        parts[number] = parts[number][:-_REACH] + _NUMBER_AT_THE_END.sub(MARK, parts[number][-_REACH:])
        after = parts[number + 1]
        parts[number + 1] = _NUMBER_AT_THE_START.sub(MARK, after[: 2 * _REACH]) + after[2 * _REACH :]
    return b"...".join(parts)


def scrub_measures(text: bytes) -> bytes:
    text = _without_cut_numbers(text)
    kept, end = [], 0
    for place in _PLACE.finditer((b" " + text).translate(_OUTLINE)):
        start = place.start()
        if start >= end and (measure := _MEASURE.match(text, start)) and not is_in_a_name(text, start):
            kept.append(text[end:start])
            end = measure.end()
    return MARK.join([*kept, text[end:]])
