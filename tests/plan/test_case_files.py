"""Our own case lists."""

import pytest

from kernelproof import InputError, KernelproofError
from kernelproof.plan.inputs import make_plan

YAML = """\
cases:
  - matmul:m=1,n=2,k=3
  - &base
    op: matmul
    m: [1, 0100]
    n: 2
    k: 3
    dtype: [f16, bf16]
  - {<<: *base, m: 5, dtype: f32, alpha: 1e-3, lda: +1}
"""
IDS = [
    "matmul:m=1,n=2,k=3,dtype=f32",
    "matmul:m=1,n=2,k=3,dtype=f16",
    "matmul:m=1,n=2,k=3,dtype=bf16",
    "matmul:m=100,n=2,k=3,dtype=f16",
    "matmul:m=100,n=2,k=3,dtype=bf16",
    "matmul:m=5,n=2,k=3,dtype=f32,alpha=0.001,lda=4",
]
AS_SAVED = {
    "plain": lambda text: text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "upper case": lambda text: text.upper().encode(),
    "blank lines and comments": lambda text: (
        "# From a rocblas-bench -f gemm run.\n\n" + text.replace("\n", "\n\n")
    ).encode(),
    "no final newline": lambda text: text.rstrip().encode(),
}


@pytest.fixture
def cases_of(tmp_path):
    def read(content):
        (tmp_path / "cases").write_bytes(content if isinstance(content, bytes) else content.encode())
        return make_plan([str(tmp_path / "cases")]).cases

    return read


@pytest.mark.parametrize("save", AS_SAVED.values(), ids=AS_SAVED)
@pytest.mark.parametrize(
    "text", [YAML, YAML.removeprefix("cases:"), "\n".join(IDS)], ids=["yaml", "bare list", "lines"]
)
def test_lists_multiply_out_however_the_file_was_saved(cases_of, text, save):
    assert [case.id for case in cases_of(save(text))] == IDS


def test_a_case_knows_its_line(cases_of):
    assert [case.source.rpartition(":")[2] for case in cases_of(YAML)] == ["2", "3", "3", "3", "3", "9"]


BOMB = "- &a0 [x, x]\n" + "".join(f"- &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
THOUSAND = str(list(range(1, 1001)))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (YAML.replace("bf16]", "bf61]"), "cases:8: dtype=bf61: unknown type 'bf61'; did you mean 'bf16'"),
        (YAML.replace("k: 3", "k: 3\n    N: 9"), "cases:8: N is given twice, first on line 6"),
        (YAML.replace("n: 2", "n: []"), "cases:6: n needs a value"),
        (YAML.replace("n: 2", "n:"), "cases:6: n needs a value"),
        (YAML.replace("lda: +1", "lda: 1"), "cases:9: .*lda=1 is shorter"),
        (YAML.replace("op: matmul", "opp: matmul"), "cases:3: a case is a problem, or a mapping with an op"),
        (YAML.replace("cases", "case"), "did you mean 'cases'"),
        (YAML.replace("[1, 0100]", "[1, 0100"), "cases:6: this is not valid YAML"),
        (YAML + "---\n" + YAML, "cases:11: a second YAML document"),
        ("- {op: matmul, m: !!python/object/apply:os.getpid [], n: 1, k: 1}", "m needs a value"),
        ("- &a [*a]", r"\*a has no anchor"),
        ("My cases\n" + IDS[0], "cases:1: My cases: expected OPERATION"),
        ("", "found no cases"),
        ("cases: []", "found no cases"),
        (YAML.encode("utf-16"), "save it as UTF-8"),
        ("[" * 40 + "]" * 40, "deeper than the limit of 32"),
        ("[" * 100000, "nesting"),
        (BOMB, "more than the limit of 5,000,000 values"),
        (f"- {{op: matmul, m: {THOUSAND}, n: {THOUSAND}, k: {THOUSAND}}}", "1,000,000,000 cases, and the limit is"),
    ],
    ids=lambda value: repr(value[-24:]),
)
def test_a_bad_file_is_refused_with_its_line(cases_of, content, message):
    with pytest.raises(InputError, match=message):
        cases_of(content)


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "log").open("wb") as file:
        file.truncate(1 << 30)
    with pytest.raises(InputError, match="limit of 256 MiB"):
        make_plan([str(tmp_path / "log")])


@pytest.mark.parametrize(
    "command", ["hipblaslt-bench -m 4 -n 4 -k 4", "MIOpenDriver conv -n 1 -c 1 -H 4 -W 4 -k 1 -F 1"]
)
def test_no_problem_line_vanishes_among_commands(command, tmp_path):
    (path := tmp_path / "mixed.txt").write_text(f"{command}\ninfo: size=3\ntrain.py:12\nmatmul : m=2,n=2,k=2\n")
    assert make_plan([str(path)]).cases[1].id == "matmul:m=2,n=2,k=2,dtype=f32"
    for line, said in (
        ("matmull:m=2,n=2,k=2", "did you mean 'matmul'"),
        ("gone.py:swiglu", "no file gone.py|needs torch"),
    ):
        path.write_text(f"{command}\n{line}\n")
        with pytest.raises(KernelproofError, match=said):
            make_plan([str(path)])


def test_a_folder_gives_a_bare_list_of_problems(tmp_path):
    (tmp_path / "cases.yml").write_text("- matmul:m=1,n=2,k=3\n")
    assert [case.id for case in make_plan([str(tmp_path)]).cases] == IDS[:1]
