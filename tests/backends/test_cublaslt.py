"""The cuBLASLt backend. How it puts a problem is tested anywhere, and the calls on an NVIDIA GPU."""

import ctypes

import numpy as np
import pytest
from support import EXAMPLES, by_id, not_passed, why_no_gpu

import kernelproof
from kernelproof import Unsupported
from kernelproof.backends.blaslt.api import Library, Plan
from kernelproof.backends.blaslt.cublas import CUBLAS
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.activations import SMOOTH
from kernelproof.ops import parse_problem

SHAPE = "matmul:m=48,n=80,k=64"
PLAIN = [
    *(f"layout={layout},lda=+8,ldb=+16,ldd=+24" for layout in ("nn", "nt", "tn", "tt", "nnt", "ntt", "tnt", "ttt")),
    "batch=3,view_b=broadcast_batch,view_a=batch_middle,alpha=-2,beta=3",
    "layout=ttt,beta=2,c=inplace,offset_a=1",
    "dtype=f16,bias=f16,act=relu",
    "dtype=bf16,layout=ntt,bias=bf16,bias_axis=m,act=gelu_tanh,aux=bf16",
    "dtype=f16,act=gelu_tanh,aux=f16,backward=1,bias=f16,dbias=d",
    "dtype=f16,layout=tnt,bias=f16,dbias=a",
    "dtype=f16,layout=tn,bias=f16,dbias=a",
    "dtype=f8e4m3,dtype_b=f8e5m2,out=bf16,layout=nt,scale=tensor",
    "dtype=f8e4m3,out=bf16,layout=ntt,scale=row",
]
FURTHER = [
    *("dtype=f64", "tf32=1", "dtype=f16,acc=f16", "dtype=i8,layout=nt", "dtype=bf16,out=f32,beta=1,layout=nntn"),
    "dtype=i8,out=i8,layout=ntt,alpha_vector=1",
    "dtype=f8e4m3,layout=nt,scale=tensor,scale_d=1,amax=1,fast_acc=1",
    "dtype=f8e4m3,out=bf16,layout=nt,scale=1x128,scale_b=128x128",
    "dtype=f4e2m1,layout=nt,scale=nvfp4,swizzle=128x4,pack=1",
]


def as_blas_would(gemm):
    """It knows each matrix only by its first address, and by what the library is told."""

    def matrix(spec, arrays):
        start, size = arrays[spec.name], arrays[spec.name].itemsize
        strides = (spec.batch_stride * size, size, spec.ld * size)
        stored = np.lib.stride_tricks.as_strided(start.view(f"i{size}"), (gemm.batch, spec.rows, spec.cols), strides)
        return (stored.swapaxes(1, 2) if spec.transposed else stored).view(start.dtype)

    @np.errstate(all="ignore")
    def kernel(a, b, *, out, aux=None, dbias=None, **given):
        arrays = {"a": a, "b": b, "out": out, **given}
        x, y, c = (matrix(spec, arrays).astype("f4") for spec in (gemm.a, gemm.b, gemm.c))
        first, second = (np.ravel(given.get(spec.scale, 1)) for spec in (gemm.a, gemm.b))
        d = gemm.alpha * (x @ y) * first[:, None] * second + (gemm.beta * c if gemm.beta else 0)
        d += given["bias"].astype("f4")[:, None] if "bias" in gemm.epilogue else 0
        if "aux" in gemm.epilogue:
            aux = np.lib.stride_tricks.as_strided(aux.view("i2"), d.shape[1:], (2, 2 * gemm.d.rows)).view(aux.dtype)
        function, slope = SMOOTH["gelu_tanh"]
        if "dgelu" in gemm.epilogue:
            d = d * slope(HOST, aux.astype("f8"))
        elif "gelu" in gemm.epilogue:
            aux[...], d = d[0], function(HOST, d.astype("f8"))
        for step, sums in (("bgrad", d.sum(2)), ("bgrada", x.sum(2)), ("bgradb", y.sum(1))):
            if step in gemm.epilogue:
                dbias[...] = sums[0]
        matrix(gemm.d, arrays)[...] = np.maximum(d, 0) if "relu" in gemm.epilogue else d

    return kernel


@pytest.mark.parametrize("keys", PLAIN)
def test_what_the_library_is_told_is_the_problem(keys):
    line = f"{SHAPE},{keys}"
    kernelproof.assert_correct(as_blas_would(CUBLAS.gemm_of(parse_problem(line))), line)


@pytest.mark.parametrize("keys", ["view_a=step", "act=swish", "bias=f32,bias_axis=m", "acc=f64", "act=relu,aux=f32"])
def test_what_the_library_cannot_be_told_is_unsupported(keys):
    with pytest.raises(Unsupported, match="the library"):
        CUBLAS.gemm_of(parse_problem(f"{SHAPE},{keys}"))


@pytest.mark.parametrize("keys", PLAIN + FURTHER)
def test_the_real_library_takes_our_descriptors(keys):
    """It checks each attribute's number and size, and needs no GPU for that."""
    try:
        library = Library(CUBLAS, ctypes.CDLL(CUBLAS.files[0]))
    except OSError:
        pytest.skip(f"{CUBLAS.files[0]} cannot be loaded")
    plan = Plan(library, CUBLAS.gemm_of(parse_problem(f"{SHAPE},{keys}")), 0)
    ld, size = ctypes.c_int64(), ctypes.c_size_t(8)
    library.call("MatrixLayoutGetAttribute", plan.layouts[3], 4, ctypes.byref(ld), size, ctypes.byref(size))
    assert ld.value == plan.gemm.d.ld


@pytest.mark.torch
@pytest.mark.skipif(not why_no_gpu(), reason="there is a GPU")
def test_with_no_gpu_nothing_is_run(cli):
    done = cli("run", SHAPE, "--backend", "cublaslt")
    assert (done.returncode, "needs an NVIDIA GPU" in done.stderr) == (3, True)
    assert cli("run", SHAPE, "--backend", "cublaslt:threads=0").returncode == 2


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cublaslt", "cublaslt:workspace=0,threads=3"])
def test_every_feature_passes_or_has_no_kernel(backend, cli, tmp_path):
    lines, rules = [f"{SHAPE},{keys}" for keys in PLAIN + FURTHER], EXAMPLES.parent / "rules/cublaslt.yaml"
    done = cli("run", *lines, "--backend", backend, "--rules", rules, "--triage", 0, "--out", "run")
    assert set(not_passed(tmp_path / "run").values()) <= {"unsupported", "xfailed"}, done.stdout
    assert len(not_passed(tmp_path / "run")) < 8, done.stdout


@pytest.mark.gpu
def test_batches_beyond_2_to_the_32(cli):
    line = "matmul:m=64,n=64,k=64,dtype=f16,batch=3,stride_a=2^31+4096,stride_d=2^31+8192"
    assert cli("run", line, "--backend", "cublaslt").returncode == 0


@pytest.mark.gpu
def test_solutions_are_variants(cli, tmp_path):
    done = cli("run", "matmul:m=64,n=64,k=4096,dtype=f16", "--backend", "cublaslt", "--solutions", 50, "--out", "run")
    assert done.returncode == 0, done.stdout
    assert [line["reason"] for line in by_id(tmp_path / "run").values()] == ["variants checked: 50"]
    assert [len(line["variants"]) for line in by_id(tmp_path / "run").values()] == [50]
