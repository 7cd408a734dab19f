"""The filter's shortcuts for ever new names and for prose take from a line just what its rules for whole lines do."""

import math
import random
import re

import pytest
from test_scrub import scrubbed

from kernelproof.scrub import identities, names, safe, stream
from kernelproof.scrub.prose import scrubbed_prose

PLAIN = "gemm bias device core src dir cpp o f16 bf16 f75 gfx942 conv2d 128 64x64 v2 NT sm 90a x86 64 so 1 rocm 6"
SECRET = """MI 300 MI300X CU288 320cu xcd8 ID IDbeef GPU deadbeefcafe com corp lab H100 box7 falcon firmware serial
    number query hf ghp github pat glpat abcdefghijklmnopqrs aa-bb-cc-dd-ee-ff 10.1.2.3 ca:fe.0 fdab::beef
    abcdefab-abcd-abcd-abcd-abcdefabcdef https://wheels é"""
PROSE = "the|error|failed|from|file|took|ms|GB|12|3.5|1,024|-7|(40)|2026-01-02 03:04:05|٣|µs|\x01"
TELLING = """2 failed|3 tests|exit code 2|make: *** [all] Error 2|a.cc:40|version 6.4.1|m=12|and 3 more|MI 300|utf-8|\
sm_90|"(1, 2)"|FAILED Gemm.Run/3|[ RUN      ] A.b1|host: quiet|Device Name|me@quiet|quiet,3,word|1 - gemm (Failed)"""
RULES = [identities.EVERYWHERE, identities.OUTSIDE_NAMES, names.TESTS, safe.NUMBERS]
FRAMES = [
    "[12/340] Building CXX object {0}/{1}.cpp.o",
    "[ 42%] Built target {0}",
    "[ RUN      ] {0}.{1}",
    "12: [  FAILED  ] Gemm.{0}, where GetParam() = 7 at 3 ms {1}",
    "[gw1] [ 42%] PASSED tests/a.py::test_b[{0}] {1}",
    "{0}.py::test_b[{1}] FAILED in 3 s",
]


def random_name(draw):
    words = draw.choices(PLAIN.split() * 6 + SECRET.split(), k=draw.randint(1, 5))
    return words[0] + "".join(draw.choice("______-./+ ") + word for word in words[1:])


@pytest.mark.parametrize("frame", FRAMES)
def test_a_shortcut_changes_nothing(frame, monkeypatch):
    draw = random.Random(0)
    log = "".join(frame.format(random_name(draw), random_name(draw)) + "\n" for _ in range(1500))
    with_shortcuts = scrubbed(log, "falcon_[0-9]+", host="box7").splitlines()
    monkeypatch.setattr(stream, "_LEAST_PROSE_BYTES", math.inf)
    monkeypatch.setattr(stream, "with_blank_names", lambda shapes: shapes)
    monkeypatch.setattr(stream, "STEP", re.compile(b"(?!)"))
    assert with_shortcuts == scrubbed(log, "falcon_[0-9]+", host="box7").splitlines()


def random_sentence(draw):
    phrases = draw.choices(PROSE.split("|") * 12 + TELLING.split("|") + SECRET.split(), k=draw.randint(1, 6))
    return "".join(phrase + draw.choice([" "] * 9 + [", ", ": ", "-", "\t", ""]) for phrase in phrases).rstrip()


@pytest.mark.parametrize("patterns", [[], ["falcon"]])
@pytest.mark.parametrize("host", ["box7", "lab"])
def test_prose_in_bulk_loses_what_it_does_line_by_line(patterns, host, monkeypatch):
    draw = random.Random(0)
    log = "".join(random_sentence(draw) + draw.choice(["\n", "\n", "\r\n", "\r"]) for _ in range(2000))
    log += "function, m, us\nmatmul, 12, quick\n"
    in_bulk = []
    monkeypatch.setattr(stream, "scrubbed_prose", lambda shapes: in_bulk.append(shapes) or scrubbed_prose(shapes))
    with_shortcut = scrubbed(log, *patterns, host=host).splitlines(keepends=True)
    assert sum(map(len, in_bulk)) > len(log) / 10
    assert with_shortcut[-1] == "matmul, 12,<redacted>\n"
    monkeypatch.setattr(stream, "_LEAST_PROSE_BYTES", math.inf)
    assert with_shortcut == scrubbed(log, *patterns, host=host).splitlines(keepends=True)


def test_a_cue_is_found_in_a_block_that_has_no_other(monkeypatch):
    draw = random.Random(1)
    lines = [random_sentence(draw) + "\n" for _ in range(1500)]
    line_by_line = [scrubbed(line, host="lab") for line in lines]
    monkeypatch.setattr(stream, "_LEAST_PROSE_BYTES", 0)
    assert [scrubbed(line, host="lab") for line in lines] == line_by_line


@pytest.mark.parametrize("rules", RULES)
def test_each_sign_starts_with_a_fixed_character(rules):
    """A line that lacks that character is not searched for the sign."""
    for sign in (cue for cue in rules.cues if not cue.isalpha()):
        assert re.match(r"(?:\\\W|[^\\[(.^$A-Z])(?![?*{])", sign), sign


@pytest.mark.parametrize("rules", RULES)
def test_each_rule_compiles_though_no_log_may_cue_it(rules):
    assert all(re.compile(pattern, re.ASCII) for pattern in rules.patterns)


@pytest.mark.parametrize(
    ("path", "left"),
    [
        ("blas2/gemm_f16_128_64_f75.cpp.o", "#/gemm_f16_#_f#.cpp.o"),
        ("x86_64/gemm_sm_90a.cu.o", "x86_64/gemm_sm_90a.cu.o"),
        ("gemm_MI_300_IDbeef.cpp.o", "gemm_#_#.cpp.o"),
    ],
)
def test_a_built_files_path_loses_its_numbers(path, left):
    step = "[12/340] Building CXX object "
    assert scrubbed(step + path).replace("<redacted>", "#") == step + left
