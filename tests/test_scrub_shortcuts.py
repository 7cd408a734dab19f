"""The filter's shortcuts for ever new names take from a line just what its rules for whole lines do."""

import random
import re

import pytest
from test_scrub import scrubbed

from kernelproof.scrub import identities, names, safe, stream

PLAIN = "gemm bias device core src dir cpp o f16 bf16 f75 gfx942 conv2d 128 64x64 v2 NT sm 90a x86 64 so 1 rocm 6"
SECRET = """MI 300 MI300X CU288 320cu xcd8 ID IDbeef GPU deadbeefcafe com corp lab H100 box7 falcon firmware serial
    number query hf ghp github pat glpat abcdefghijklmnopqrs aa-bb-cc-dd-ee-ff 10.1.2.3 ca:fe.0 fdab::beef
    abcdefab-abcd-abcd-abcd-abcdefabcdef https://wheels é"""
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
    monkeypatch.setattr(stream, "with_blank_names", lambda shapes: shapes)
    monkeypatch.setattr(stream, "BEFORE_A_PATH", re.compile(b"(?!)"))
    assert with_shortcuts == scrubbed(log, "falcon_[0-9]+", host="box7").splitlines()


@pytest.mark.parametrize("rules", [identities.EVERYWHERE, identities.OUTSIDE_NAMES, names.TESTS, safe.NUMBERS])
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
