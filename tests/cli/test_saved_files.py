"""Every reader, with a file as people save it, gives the clean file's result or names the cause."""

import json
import re
import sys
import textwrap

import pytest
from logged_calls import hipblaslt_trace
from support import EXAMPLES, rocminfo

from kernelproof.cli import main

CASE = "matmul:m=3,n=4,k=5,dtype=f32"
LIST = "list FILE"
REPORT = "report FILE --format csv"
HEADER = "transA,transB,m,n,k,a_type,b_type,c_type,d_type,compute_type,hipblaslt-Gflops"
SHAPES = {"Input Dims": [[4, 8], [8, 3]], "Input type": ["float"] * 2, "Input Strides": [[8, 1], [3, 1]]}
MM = {"name": "aten::mm", "ts": 1, "dur": 1, "args": SHAPES | {"Concrete Inputs": ["", ""]}}
READERS = {  # The text, the command, and a word to put in another letter case, unless only a program writes it.
    "problems": (f"{CASE}\nlayer_norm:rows=3,cols=8,dtype=bf16\n", LIST, "layer_norm"),
    "cases": ("cases:\n  - {op: matmul, m: [1, 2], n: 3, k: 4, dtype: bf16}\n", LIST, "bf16"),
    "bench commands": (
        "hipblaslt-bench -m 3 -n 4 -k 5 --transA T -r f16_r\nrocblas-bench -f gemm -m 6\n",
        LIST,
        "f16_r",
    ),
    "bench table": (f"{HEADER}\nN,T,3,4,5,f16_r,f16_r,f16_r,f16_r,f32_r,1.5\n", LIST, "transA"),
    "bench profile": (
        "- { function: matmul, M: 3, N: 4, K: 5, transA: T, alpha: -1, call_count: 2 }\n",
        LIST,
        "transA",
    ),
    "tunableop": (
        "Validator,PT_VERSION,2.9.0\nGemmTunableOp_Half_TN,tn_30_40_50_ld_64_64_32,Gemm_Rocblas_-624,0.01\n",
        LIST,
        "GemmTunableOp_Half",
    ),
    "hipblaslt trace": (hipblaslt_trace(tail="alpha=-1 beta=0"), LIST, "Adesc"),
    "boo": ("convbfp16 -n 2 -c 3 -H 8 -W 8 -k 4 -y 3 -x 3 -F 1\ngemm -m 3 -n 4 -k 5\n", LIST, "convbfp16"),
    "miopen": ("MIOpenDriver convfp16 -n 2 -c 3 -H 8 -W 8 -k 4 -y 3 -x 3 -F 1\n", LIST, "MIOpenDriver"),
    "trace": (json.dumps({"traceEvents": [MM]}, indent=1) + "\n", LIST, "traceEvents"),
    "hipblaslt": ((EXAMPLES / "suite/matmul.yaml").read_text(), f"{LIST} -I {EXAMPLES}/suite", "Tests"),
    "tensile": (
        "BenchmarkProblems:\n- - {OperationType: GEMM, DataType: half}\n"
        "  - BenchmarkFinalParameters:\n    - ProblemSizes: [{Exact: [3, 4, 5]}]\n",
        LIST,
        "half",
    ),
    "rules": (
        "expect:\n  - {when: {target: gfx942}, skip: x}\n",
        f"list {CASE} --target gfx942 --rules FILE",
        "gfx942",
    ),
    "chips": ("chips:\n  - {name: gfx1260, like: gfx1250}\n", f"list {CASE} --target gfx1260 --chips FILE", "gfx1260"),
    "job": ("version: 1\nsteps:\n  - {name: a, run: make}\n", "run FILE --dry-run", "steps"),
    "gtest log": ((EXAMPLES / "logs/tonight.log").read_text(), REPORT, None),
    "pytest log": (
        "=== test session starts ===\ncollected 2 items\nt.py::a PASSED [ 50%]\nt.py::b FAILED [100%]\n"
        "=== 1 failed, 1 passed in 0.01s ===\n",
        REPORT,
        None,
    ),
    "xml": ('<testsuite>\n<testcase classname="A" name="b"><failure/></testcase>\n</testsuite>\n', REPORT, "failure"),
    "rocminfo": (rocminfo(("gfx942", 1)), "doctor --json --from FILE", None),
    "changed files": ("examples/lane/a.cc\na.md\n", f"gate {EXAMPLES}/lane/kernelproof.yaml --changed FILE", "md"),
}
FORMS = {
    "crlf": lambda text, word: text.replace("\n", "\r\n"),
    "bom": lambda text, word: "\ufeff" + text,
    "blank lines": lambda text, word: "\n" + text.replace("\n", "\n\n"),
    "letter case": lambda text, word: text.replace(word, word.swapcase()),
    "title": lambda text, word: "Nightly shapes\n" + text,
}
OF_CASES = [name for name, (_, command, _) in READERS.items() if command.startswith(LIST)]
WRITTEN = ["rules", "chips", "job"]


def wrapped(text, width, *, within_words):
    if within_words:
        return re.sub(f"(.{{{width}}})(?=.)", "\\1\n", text)
    options = {"break_long_words": False, "break_on_hyphens": False}
    return "".join(textwrap.fill(line, width, **options) + "\n" for line in text.splitlines())


@pytest.fixture
def read(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERNELPROOF_EVENT", "pull_request")

    def run(text, command, encoding="utf-8"):
        (tmp_path / "given.yaml").write_bytes(text.encode(encoding))
        monkeypatch.setattr(sys, "argv", ["kernelproof", *command.replace("FILE", "given.yaml").split()])
        with pytest.raises(SystemExit) as end:
            main()
        out, err = capfd.readouterr()
        return end.value.code, re.sub(r"given.yaml:\d+", "", out), err

    return run


@pytest.mark.parametrize(
    ("reader", "form"),
    [(name, form) for name in READERS for form in FORMS if READERS[name][2] or form != "letter case"],
)
@pytest.mark.slow
def test_a_file_as_it_is_saved(reader, form, read):
    text, command, word = READERS[reader]
    clean, saved = read(text, command), FORMS[form](text, word)
    assert (clean[0] in (0, 1), bool(clean[1]), "unsupported" in clean[1]) == (True, True, False), clean
    assert saved != text
    code, out, err = read(saved, command)
    if code == 2 and form in ("letter case", "title"):
        assert re.search(r"given.yaml.*(:1: |line 1)" if form == "title" else "given.yaml", err), err
    else:
        assert (code, out) == clean[:2], err


@pytest.mark.parametrize("reader", ["problems", "cases", "hipblaslt", "tensile", "rules", "chips", "job"])
def test_a_written_file_that_is_not_utf8_is_refused_at_its_line(reader, read):
    text, command, _ = READERS[reader]
    code, _, err = read(f"# Shapes\r\n# für gfx942\r\n{text}", command, "cp1252")
    assert (code, "given.yaml:2: the byte 0xfc is not UTF-8; save the file as UTF-8" in err) == (2, True), err


def test_a_pattern_file_that_is_not_utf8_is_refused(read):
    code, out, err = read("Zürich\n", "scrub --pattern-file FILE", "cp1252")
    assert (code, out, "given.yaml:1: the byte 0xfc" in err) == (2, "", True), err


@pytest.mark.parametrize("reader", ["bench commands", "miopen", "gtest log", "pytest log", "rocminfo"])
def test_a_stray_byte_in_a_log_changes_nothing(reader, read):
    text, command, _ = READERS[reader]
    assert read(f"{text}[worker 0] done \xff\n", command, "latin-1")[:2] == read(text, command)[:2]


@pytest.mark.parametrize("reader", READERS)
def test_utf16_is_refused_by_name(reader, read):
    text, command, _ = READERS[reader]
    code, out, err = read(text, command, "utf-16")
    assert (code, out) == read(text, command)[:2] or (code == 2 and "UTF-16" in err), err


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("reader", [name for name in OF_CASES + WRITTEN if "-" in READERS[name][0]])
@pytest.mark.slow
def test_an_en_dash_is_a_hyphen_or_is_named(reader, encoding, read):
    text, command, _ = READERS[reader]
    clean = read(text, command)[:2]
    dashes = [found.span() for found in re.finditer(r"(?<![-\w])--?(?!-)|(?<=_)-|-(?=bench|Gflops)", text)]
    assert dashes
    for start, end in dashes[:8]:
        code, out, err = read(f"{text[:start]}\u2013{text[end:]}", command, encoding)
        cause = "en dash" if encoding == "utf-8" else "not UTF-8"
        assert (code, out) == clean or (code == 2 and re.search(rf"given.yaml:\d+: .*{cause}", err)), (start, out, err)


@pytest.mark.parametrize("within_words", [False, True])
@pytest.mark.parametrize("reader", OF_CASES)
@pytest.mark.slow
def test_wrapped_lines_give_the_same_cases_or_an_error_at_a_line(reader, within_words, read):
    text, command, _ = READERS[reader]
    clean = read(text, command)[:2]
    for saved in {wrapped(text, width, within_words=within_words) for width in (16, 25, 32, 40, 60, 72)}:
        code, out, err = read(saved, command)
        assert (code, out) == clean or (code == 2 and re.search(r"given.yaml:\d+: ", err)), (saved, out, err)
