"""The cuSPARSELt backend. How it puts a problem is tested anywhere, and the calls on an NVIDIA GPU."""

import ctypes
import os
from pathlib import Path

import numpy as np
import pytest
from support import EXAMPLES, by_id, not_passed, why_no_gpu

import kernelproof
from kernelproof import SetupError, Unsupported
from kernelproof.backends import load_backend, search_hints
from kernelproof.backends.blaslt.api import LibraryError
from kernelproof.backends.sparselt.library import Library, Structure
from kernelproof.backends.sparselt.spmm import spmm_of
from kernelproof.ops import parse_problem
from kernelproof.plan.search.budget import Machine
from kernelproof.plan.search.explorer import Ending, Observation
from kernelproof.plan.search.search import Search
from kernelproof.plan.search.space import spaces_of

SHAPE = "matmul:m=64,n=96,k=160"
RULES = EXAMPLES.parent / "rules/cusparselt.yaml"
PLAIN = [
    *(f"dtype=f16,layout={layout},lda=+16,ldb=+32,ldd=+24" for layout in ("nn", "nt", "tnt", "ttt")),
    "dtype=bf16,batch=3,view_b=broadcast_batch,stride_a=+64,alpha=-2,beta=3",
    "dtype=f16,layout=ttt,beta=2,c=inplace,offset_a=8",
    *(f"dtype=f16,layout={layout},bias=f16,bias_axis={axis}" for layout in ("nn", "ntt") for axis in "mn"),
    "dtype=bf16,alpha_vector=1,bias=bf16,bias_axis=m",
]
FURTHER = [
    *("dtype=f16,acc=f16", "dtype=bf16,act=clamp,clamp=0..3", "dtype=f8e5m2,out=f16,layout=nt"),
    *(f"dtype=i8,layout=nt,{keys}" for keys in ("alpha=3,beta=2", "out=bf16,batch=3", "out=i8,act=relu")),
    "dtype=i8,layout=ntt,out=i8,bias=f32,act=gelu_tanh",
    "dtype=i8,layout=nt,out=f16,alpha_vector=1,alpha=0.5,beta=3",
    *(f"dtype=f8e4m3,layout=nt,{keys}" for keys in ("out=f32", "bias=f16", "out=bf16,act=gelu_tanh")),
    "dtype=f8e5m2,out=f32,layout=nt,act=relu",
]


def as_the_library_would(spmm):
    """It knows each matrix only by its first address, and by what the library is told."""
    gemm = spmm.gemm

    def matrix(spec, arrays):
        start, size = arrays[spec.name], arrays[spec.name].itemsize
        steps = (spec.batch_stride, spec.ld, 1) if spmm.by_rows else (spec.batch_stride, 1, spec.ld)
        shape = (gemm.batch, spec.rows, spec.cols)
        stored = np.lib.stride_tricks.as_strided(start.view(f"i{size}"), shape, [step * size for step in steps])
        return (stored.swapaxes(1, 2) if spec.transposed else stored).view(start.dtype)

    @np.errstate(all="ignore")
    def kernel(a, b, *, out, **given):
        arrays = {"a": a, "b": b, "out": out, **given}
        x, y, c = (matrix(spec, arrays).astype("f4") for spec in (gemm.a, gemm.b, gemm.c))
        pruned = x if spmm.sparse is gemm.a else y.swapaxes(1, 2)
        assert np.count_nonzero(pruned.reshape(-1, 4), axis=1).max() <= 2
        alpha, bias = (
            np.float32(given.get(*each)).reshape(-1, 1) for each in (("alpha_vector", gemm.alpha), ("bias", 0))
        )
        matrix(gemm.d, arrays)[...] = alpha * (x @ y) + (gemm.beta * c if gemm.beta else 0) + bias

    return kernel


@pytest.mark.parametrize("side", "ab")
@pytest.mark.parametrize("keys", PLAIN)
def test_what_the_library_is_told_is_the_problem(keys, side):
    line = f"matmul:m=16,n=24,k=32,{keys},sparse={side}"
    kernelproof.assert_correct(as_the_library_would(spmm_of(parse_problem(line))), line)


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ("dtype=f16", "only matmuls with sparse"),
        ("sparse=a", "1:2"),
        ("dtype=f16,sparse=a,view_b=step", "leading dimension"),
        ("dtype=f16,sparse=a,bias=f32", "reads the bias of this output as f16"),
        ("dtype=i8,out=i8,sparse=a,bias=f16", "reads the bias of this output as f32"),
        ("dtype=f16,sparse=a,bias=f16,alpha_vector=1", "along one axis"),
        ("dtype=f16,sparse=b,beta=1,layout=nntn", "C only in the output's memory order"),
        ("dtype=f16,sparse=b,act=swish", "no swish"),
        ("dtype=f16,sparse=b,amax=1", "amax"),
        ("dtype=f8e4m3,sparse=b,beta=1", "no C in FP8"),
        ("dtype=f8e4m3,sparse=b,scale=tensor", "scales only with blocks"),
        ("dtype=f16,sparse=b,act=clamp", "clamps only with a lower limit of 0"),
        ("dtype=f8e4m3fnuz,sparse=b", "no f8e4m3fnuz"),
    ],
)
def test_what_the_library_cannot_be_told_is_unsupported(keys, reason):
    with pytest.raises(Unsupported, match=reason):
        spmm_of(parse_problem(f"{SHAPE},{keys}"))


def test_the_alignment_that_the_library_is_told_holds_for_every_batch():
    gemm = spmm_of(parse_problem(f"{SHAPE},dtype=f16,sparse=a,batch=2,stride_a=+4,offset_b=16")).gemm
    assert [each.alignment_bytes for each in (gemm.a, gemm.b, gemm.d)] == [8, 32, 256]


def test_an_opaque_structure_has_the_size_and_alignment_of_every_version():
    memories = [Structure()._as_parameter_ for _ in range(20)]
    assert {(ctypes.sizeof(each), ctypes.addressof(each) % 16) for each in memories} == {(1024, 0)}


class Logging:
    """It opens its log at the first call, and writes there as version 0.8 does."""

    def __init__(self, minor):
        self.version, self.log = (0, minor, 1), None

    def cusparseLtGetProperty(self, number, value):
        self.log = self.log or Path(os.environ["CUSPARSELT_LOG_FILE"])
        value._obj.value = self.version[number]

    def cusparseLtMatmulPlanInit(self, status):
        self.log.write_text(
            "[2026-01-31 22:58:12][CUSPARSELT][1][Error][cusparseLtMatmulPlanInit] K is not in [1, 8]\n"
        )
        return status


@pytest.mark.parametrize(("status", "error"), [(3, Unsupported), (10, Unsupported), (7, LibraryError)])
def test_an_error_has_the_reason_that_the_library_logs(status, error):
    library = Library(Logging(minor=8))
    assert (library.version, "CUSPARSELT_LOG_FILE" in os.environ) == ("0.8.1", False)
    with pytest.raises(error, match=r"cusparseLtMatmulPlanInit gives [A-Z_]+: K is not in \[1, 8\]$"):
        library.call("MatmulPlanInit", status)


def test_a_version_with_larger_structures_is_refused():
    with pytest.raises(SetupError, match=r"0\.6\.1; install"):
        Library(Logging(minor=6))


def test_a_search_draws_sparse_problems_of_aligned_sizes():
    narrowed = search_hints("cusparselt:threads=2")
    search, problems = Search(spaces_of(narrowed, narrowed=narrowed), Machine(True, 80 << 30), 0), []
    for number in range(150):
        problems.append(search.next_problem())
        search.observe(number, Observation(Ending.PASSED))
    assert {each.sparse for each in problems} == {"a", "b"}
    assert {size % 8 for each in problems for size in (each.m, each.n, each.k)} == {0}
    assert len({each.dtype for each in problems}) == 5


@pytest.mark.torch
def test_with_no_gpu_the_backend_does_not_load():
    if not why_no_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(SetupError, match="cuSPARSELt needs an NVIDIA GPU"):
        load_backend("cusparselt")


@pytest.mark.gpu
def test_every_feature_passes_or_has_a_known_fault(cli, tmp_path):
    lines = [f"{SHAPE},{keys},sparse={side}" for keys in PLAIN[:-1] + FURTHER for side in "ab"]
    done = cli("run", *lines, "--backend", "cusparselt", "--rules", RULES, "--triage", 0, "--out", "run")
    assert set(not_passed(tmp_path / "run").values()) <= {"xfailed"}, done.stdout
    assert len(lines) - len(not_passed(tmp_path / "run")) >= len(FURTHER), done.stdout


@pytest.mark.gpu
def test_problems_that_share_their_descriptors_pass_on_several_threads_and_in_a_graph(cli):
    lines = [f"{SHAPE},dtype=i8,out=f16,layout=nt,sparse=b,bias=f16,alpha={alpha}" for alpha in (1, -2)]
    for flags in (["--backend", "cusparselt:threads=3"], ["--backend", "cusparselt", "--require", "graph"]):
        done = cli("run", *lines, *flags, "-j", 1, "--triage", 0)
        assert done.returncode == 0, done.stdout


@pytest.mark.gpu
def test_a_size_that_the_library_refuses_is_unsupported_with_its_reason():
    with pytest.raises(Unsupported, match=r"NOT_SUPPORTED: .* multiple of 16"):
        load_backend("cusparselt").variant_for(parse_problem("matmul:m=24,n=32,k=32,dtype=f16,sparse=a"), True)


@pytest.mark.gpu
def test_configs_and_splits_are_variants(cli, tmp_path):
    line = "matmul:m=64,n=96,k=4096,dtype=i8,out=f16,layout=nt,sparse=b,bias=f16"
    done = cli("run", line, "--backend", "cusparselt", "--solutions", "all", "--out", "run")
    assert done.returncode == 0, done.stdout
    (result,) = by_id(tmp_path / "run").values()
    configs, splits = zip(*(name.split(",", 1) for name in result["variants"]), strict=True)
    assert min(len(set(configs)), len(set(splits))) > 1


@pytest.mark.gpu
def test_torchs_sparse_tensors_pass_or_have_a_known_fault(cli, tmp_path):
    types = ("f16", "bf16,layout=nt", "i8", "i8,out=i8,layout=nt", "f8e4m3,out=bf16,layout=nt")
    lines = [f"{SHAPE},dtype={keys},sparse={side}" for keys in types for side in "ab"]
    misaligned = f"{SHAPE},dtype=f16,sparse=a,offset_b=1"
    done = cli(
        "run", *lines, misaligned, "--backend", "torch", "--rules", RULES.with_name("torch.yaml"), "--out", "run"
    )
    outcomes = not_passed(tmp_path / "run")
    assert outcomes.pop(misaligned) == "unsupported", done.stdout
    assert set(outcomes.values()) <= {"xfailed"}, done.stdout
    assert not any("dtype=i8" in name or "dtype=f8" in name for name in outcomes), done.stdout
