"""Secrets that a name gives away: labelled values, product codes, hosts and PCI addresses."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass

from kernelproof.scrub.names import is_in_a_name
from kernelproof.scrub.words import MARK, fold

_LABELS = """time timestamp duration duration_s elapsed latency throughput bandwidth efficiency speedup gflops tflops
    ns us ms per_second host hostname host_name serial"""


@dataclass(frozen=True, slots=True)
class _Rule:
    """Python finds a pattern quickly only by its first character, so each begins with a rare one or has a gate."""

    pattern: re.Pattern[bytes]
    leaves: bytes | Callable[[re.Match[bytes]], bytes] = MARK
    word: bytes = b""  # It cannot match a text that lacks this word,
    hint: re.Pattern[bytes] | None = None  # or, in lower case, this quicker pattern,
    byte: int = 0  # or this byte.


def _label_alone(found: re.Match[bytes]) -> bytes:
    return found[0] if is_in_a_name(found.string, found.start()) else found[1] + MARK


def _labelled(label: bytes) -> _Rule:
    """`time="0.1"`, `"time": 0.1` and `Time: 0.1`."""
    name = rb"[%s%s](?<![A-Za-z\d].)(?i:%s)" % (label[:1], label[:1].upper(), label[1:])
    pattern = rb"""(%s["']?(?: ?\([\w/]++\))? ?[:=](?![:=])[ \t]*+["']?)[^]\s"',;)}]++""" % name
    return _Rule(re.compile(pattern), _label_alone, fold(label).split()[-1], re.compile(rb"%s[\"' (:=]" % label))


_NUMBER = rb"\d[\d.]*+(?:e[-+]?\d++)?"
_ANY_NUMBER = re.compile(rb"(?<![\w.])%s" % _NUMBER)
_AFTER_A_NAME = rb" [^\r\n]{1,300}?(?: -|:\d++:) "
_BARE_NUMBER = rb"[-+.:e]{0,2}\d[-+.:e\d ]{0,40}+(?=[\r\n])"
_NO_CLOCK = rb"(?<![ T]\d\d:)"  # 12:34:56.7 ends as an address does.
_PCI_TAIL = rb":[0-9A-Fa-f]{2}\.[0-7](?!\d)"
_DOMAIN = rb"\.(?:com|net|org|lan|corp|local|internal|io|edu|gov|cloud)(?![\w-])"
_PCI = _Rule(re.compile(_NO_CLOCK + rb"(?:[0-9A-Fa-f]{4,8}:)?[0-9A-Fa-f]{2}" + _PCI_TAIL), hint=re.compile(_PCI_TAIL))
_LABELLED = (
    *map(_labelled, _LABELS.encode().split()),
    _Rule(re.compile(rb"((?i:flops) ++)\d[\d.]*+"), _label_alone, hint=re.compile(rb"flops +\d")),
    _Rule(re.compile(rb"(_Final\b[^\r\n\d]{0,80}+)[\d.]++"), rb"\1" + MARK),  # TensileLite's stages.
    # A test's message that is only a number may be a row's last field.
    *(
        _Rule(re.compile(rb"(%s%s)%s" % (word, before, _BARE_NUMBER)), rb"\1" + MARK)
        for words, before in ((b"Failed Skipped Error", b": "), (b"FAILED XFAIL SKIPPED", _AFTER_A_NAME))
        for word in words.split()
    ),
    # A speed is tested by an inequality, whose failure shows the value without its name. The line may be cut.
    _Rule(re.compile(rb"(assert )%s(?= [<>]| [^\r\n]{0,80}\.\.\.[\r\n])" % _NUMBER), rb"\1" + MARK, b"assert"),
    _Rule(re.compile(rb"(assert \S{1,80} [<>]=? )%s" % _NUMBER), rb"\1" + MARK, b"assert"),
    _Rule(re.compile(rb"(where )%s(?= = )" % _NUMBER), rb"\1" + MARK, b"where"),
    _Rule(re.compile(rb"(actual: )%s vs %s" % (_NUMBER, _NUMBER)), rb"\1%s vs %s" % (MARK, MARK), b"actual"),
    # Or by pytest.approx, which shows a ± beside each expected value, and a list's values in a table.
    _Rule(
        re.compile(rb"(?:assert|\|) [^\r\n]{0,300}?\xc2\xb1[^\r\n]*+|%s \xc2\xb1 [\d.e+-]++" % _ANY_NUMBER.pattern),
        lambda found: _ANY_NUMBER.sub(MARK, found[0]),
        byte=0xB1,
    ),
    _Rule(re.compile(rb"(Obtained: )%s" % _NUMBER), rb"\1" + MARK, b"obtained"),
    _Rule(re.compile(rb"(Max (?:absolute|relative) difference: )%s" % _NUMBER), rb"\1" + MARK, b"difference"),
    _Rule(re.compile(rb"(End - [^\r\n]{0,80}?)\d++\.\d++"), rb"\1" + MARK),
)
_HOST = _Rule(
    re.compile(rb"(?<![\w-])[\w-]{1,63}+(?:(?:\.[\w-]{1,63}+){1,8}%s|\.com(?![\w-]))" % _DOMAIN),
    hint=re.compile(_DOMAIN),
)
_PRODUCT_CODES = (
    # MI128x16 is the shape of a matrix instruction, and N1_H100 that of an image.
    _Rule(
        re.compile(rb"[Mm][Ii](?<![A-Za-z]..)[ _-]?\d{3}(?!x?\d)[A-Za-z]{0,2}+(?![A-Za-z])"),
        hint=re.compile(rb"mi[ _-]?\d{3}(?!x?\d)"),
    ),
    _Rule(
        re.compile(rb"[ABGHLV](?<!\w.)[BH]?(?:[1-38]00|40S|(?<=GB)10)(?:\b|(?=_[SPN][XCV]))"),
        hint=re.compile(rb"0(?:0(?<=[abhlv].00)|s|(?<=gb10))(?![^\W_])"),
    ),
)


@functools.cache
def _own_host(name: bytes) -> tuple[_Rule, ...]:
    pattern = re.compile(rb"(?<!\w)%s(?!\w)(?:\.[\w-]++)*+" % re.escape(name), re.IGNORECASE)
    return (_Rule(pattern, hint=re.compile(re.escape(name))),) if name else ()


def scrub_values(text: bytes, words: set[bytes], host: bytes, *, labelled: bool = True) -> bytes:
    """Hosts go before product codes, which their names may hold."""
    lower_case = text.lower()
    for rule in (_PCI, *_LABELLED * labelled, _HOST, *_own_host(host), *_PRODUCT_CODES):
        may_match = (not rule.word or rule.word in words) and (not rule.byte or rule.byte in text)
        if may_match and (not rule.hint or rule.hint.search(lower_case)):
            text = rule.pattern.sub(rule.leaves, text)
    return text
