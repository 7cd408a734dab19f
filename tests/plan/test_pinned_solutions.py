"""A line that names a library's solution gives a case for that solution, in that build."""

import pytest
from logged_calls import BENCH, CONV, GEMM, ROCBLAS_SUITE
from support import by_id

from kernelproof.plan.inputs import make_plan


def test_a_solution_is_part_of_its_case(read):
    lines = [f"{BENCH} --algo_method index --solution_index {index}" for index in (7, 0, -1)]
    lines += [f"rocblas-bench -f gemm_ex -m 1 -n 1 -k 1 --algo 1 --solution_index {index}" for index in (7, 0)]
    ids = read("\n".join([*lines, f"MIOpenDriver {CONV} -F 1 -S 85"]))
    tags = ["hipblaslt:7", "hipblaslt:0", "", "rocblas:7", "", "miopen:85"]
    assert [each.partition("#solution=")[2] for each in ids] == tags
    assert read("\n".join(ids)) == [case.id for case in make_plan(ids).cases] == ids
    solution = make_plan(ids).cases[0].solution
    assert (solution.library, solution.index) == ("hipblaslt", "7")
    (in_yaml,) = read(f"{ROCBLAS_SUITE}- {{algo: 1, solution_index: 4}}")
    assert make_plan([in_yaml]).cases[0].solution.tag == "solution=rocblas:4"


def test_a_backend_never_passes_for_a_solution_that_it_did_not_run(cli, tmp_path):
    (tmp_path / "calls.log").write_text(f"{BENCH} --solution_index 7\n{BENCH}\n{GEMM}#solution=numpy:9\n")
    done = cli("run", "calls.log", "--backend", "numpy", "--out", "out")
    results = {name: (line["outcome"], line.get("reason", "")) for name, line in by_id(tmp_path / "out").items()}
    assert results == {
        f"{GEMM}#solution=hipblaslt:7": ("passed", "another kernel was checked, not hipblaslt's solution 7"),
        GEMM: ("passed", ""),
        f"{GEMM}#solution=numpy:9": ("unsupported", "this backend cannot select numpy's solution 9"),
    }
    assert done.returncode == 1
    assert "another kernel was checked" in done.stdout


@pytest.mark.parametrize(
    ("options", "tag"),
    [
        ("--algo_method all --solution_index 7", "#solutions=all"),
        ("--algo_method heuristic --solution_index 7", ""),
        ("--algo_method index --solution_index 7 --splitk 0 --wgm 0", "#solution=hipblaslt:7"),
        ("--algo_method index --solution_index 7 --splitk 4", "#solution=hipblaslt:7+splitk"),
        ("--algo_method index --solution_index 7 --wgm 2", "#solution=hipblaslt:7+wgm"),
    ],
)
def test_an_index_stands_for_its_solution_only_if_the_client_would_run_just_that(read, options, tag):
    assert read(f"{BENCH} {options}") == [GEMM + tag]


@pytest.mark.parametrize(
    ("header", "same", "others"),
    [
        ("Validator,HIPBLASLT_VERSION,100201-5b515cf1bc", "1.2.1+5b515cf1bc", ["1.2.1+dabb6df2b9", "1.2.1"]),
        ('"Validator";"HIPBLASLT_VERSION";"100100-"', "1.1.0", ["1.2.2"]),
        ("hipBLASLt version: 100500\nhipBLASLt git version: 0f1f8be-dirty", "1.5.0+0f1f8be-dirty", ["1.5.0+0f1f8be"]),
        ("hipBLASLt git version: 0f1f8be\nhipBLASLt version: 100100\nhipBLASLt git version: ", "1.1.0", ["1.0.0"]),
        ("Git Version: 5b515cf1bc", "1.2.1+5b515cf1bc", ["1.2.1+dabb6df2b9"]),
        ("Git Version: 2.39.5", "1.1.0", []),
    ],
)
def test_an_index_holds_only_for_the_build_that_its_file_names(tmp_path, header, same, others):
    rows = [
        f"GemmTunableOp_Half_TN,tn_24_8_16,{name},0.1" for name in ("Gemm_Hipblaslt_7", "Gemm_Rocblas_7", "Default")
    ]
    (tmp_path / "tuned.csv").write_text("\n".join([header, *rows]))
    pinned, *unaffected = make_plan([str(tmp_path / "tuned.csv")]).cases
    assert not pinned.other_build(same)
    for version in others:
        assert f"and this is {version};" in pinned.other_build(version)
        assert [case.other_build(version) for case in unaffected] == ["", ""]
