"""The torch backend runs the kernel that a problem names, and takes only a refusal for `unsupported`."""

import contextlib
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import kernelproof
from kernelproof.backends import load_backend
from kernelproof.errors import SetupError
from kernelproof.ops import parse_problem

torch = pytest.importorskip("torch")
FP8 = "matmul:m=32,n=32,k=32,dtype=f8e4m3,out=bf16,layout=nt,scale=tensor"


def outcome_of(problem):
    kernel = load_backend("torch").variant_for(parse_problem(problem), False)
    return kernelproof.check(kernel, problem, arrays="torch").outcome


@pytest.mark.parametrize(
    ("good_calls", "message", "outcome"),
    [
        (0, "mat2 must be col_major", "unsupported"),
        (0, "scaled_gemm doesn't support fast accum with 128x128 blockwise scaling", "unsupported"),
        (1, "mat2 must be col_major", "failed"),
        (1, "No available kernel", "failed"),
        (0, "HIP error: operation not supported", "failed"),
        (0, "HIPBLAS_STATUS_INTERNAL_ERROR: the workspace must be larger", "failed"),
        (0, "INTERNAL ASSERT FAILED at Blas.cpp:12. Expected a result", "failed"),
    ],
)
def test_only_torchs_check_of_the_arguments_is_a_refusal(monkeypatch, good_calls, message, outcome):
    real, calls = torch._scaled_mm, []

    def scaled_mm(*arguments, **keywords):
        calls.append(True)
        if len(calls) > good_calls:
            raise RuntimeError(message)
        return real(*arguments, **keywords)

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    assert outcome_of(FP8) == outcome


@pytest.mark.parametrize("keys", ["out=f64,scale=tensor", "amax=1"])
def test_saturation_takes_an_output_wider_than_the_sums_and_spares_amax(keys):
    assert outcome_of(f"matmul:m=3,n=32,k=9,dtype=f32,saturate=1,{keys}") == "passed"


def test_a_type_that_torch_lacks_is_a_refusal_in_a_defined_problem_too(monkeypatch):
    def lacking(x):
        raise NotImplementedError("\"exp_cuda\" not implemented for 'Half'")

    problem = kernelproof.define(lambda x: torch.exp(x), inputs={"x": "f16[n]"}, sizes={"n": 9}, free=["n"])
    kernel = load_backend("torch").variant_for(problem, False).kernel

    def on_a_device_without_it(x):
        with monkeypatch.context() as patch:
            patch.setattr(torch, "exp", lacking)
            return kernel(x)

    assert kernelproof.check(on_a_device_without_it, problem).outcome == "unsupported"


def test_an_error_after_the_product_is_no_refusal(monkeypatch):
    assert outcome_of(f"{FP8},bias=f32") == "passed"
    # Adding the bias then raises that a tensor "is not on the expected device".
    monkeypatch.setattr(torch, "_scaled_mm", lambda *arguments: torch.zeros(32, 32, device="meta"))
    assert outcome_of(f"{FP8},bias=f32") == "failed"


SWITCHING = """
import torch
from torch import backends
from kernelproof.backends.pytorch.switches import switched
from kernelproof.errors import SetupError
from kernelproof.ops import parse_problem

twins = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn

def state():
    found = [each.fp32_precision for each in twins]
    for owner in (backends.cuda.matmul, backends.cudnn):
        try:
            found.append(owner.allow_tf32)
        except RuntimeError:
            found.append("mixed")
    return found

for owner, precision in [(backends, "none"), (twins[0], "tf32"), (twins[1], "ieee"), (backends, "tf32")]:
    owner.fp32_precision = precision
    before = state()
    for tf32 in (False, True):
        problem = parse_problem(f"matmul:m=8,n=8,k=8,tf32={tf32:d}")
        with switched(problem.op.torch_call(problem, True).allowed, on_gpu=True):
            assert state() == ["tf32" if tf32 else "ieee"] * 3 + [tf32] * 2, state()
        assert state() == before, (before, state())
"""


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="torch has fp32_precision from 2.9")
@pytest.mark.slow
def test_tf32_is_switched_and_restored_after_the_caller_has_set_fp32_precision():
    done = subprocess.run([sys.executable, "-c", SWITCHING], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_on_rocm_the_variables_for_nhwc_and_tf32_are_set_for_the_call_and_in_its_script(monkeypatch):
    from kernelproof.backends.pytorch.switches import switched

    names = "PYTORCH_MIOPEN_SUGGEST_NHWC", "HIPBLASLT_ALLOW_TF32"
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setenv(names[0], "0")
    monkeypatch.delenv(names[1], raising=False)
    problem = parse_problem("conv:c=2,k=2,size=6x6,filter=3,layout=nhwc")
    with switched(problem.op.torch_call(problem, True).allowed, on_gpu=True):
        assert list(map(os.getenv, names)) == ["1", "1"]
        assert os.getenv("MIOPEN_DEBUG_CONVOLUTION_ATTRIB_FP16_ALT_IMPL") == "0"
    assert list(map(os.getenv, names)) == ["0", None]
    assert f"os.environ.update({dict.fromkeys(names, '1')}"[:-1] in load_backend("torch").source(
        problem, True, "out", ""
    )


def test_on_rocm_a_tf32_convolution_is_not_passed_by_the_f32_kernel(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(kernelproof.Unsupported, match="MIOpen"):
        load_backend("torch").variant_for(parse_problem("conv:c=2,k=2,size=6x6,filter=3,tf32=1"), True)


def scaled_mm_of_rocm(is_swizzled):
    """As torch's source has it: only the scales' count and contiguity are checked."""

    def spread(scales, rows, blocks):
        height, width = (-(-rows // 32) * 32, -(-blocks // 8) * 8) if is_swizzled else (-(-rows // 128) * 128, blocks)
        if scales.numel() != height * width or not scales.is_contiguous():
            raise RuntimeError("Invalid scaling configuration.")
        if is_swizzled:
            scales = scales.float().view(height // 32, width // 8, 4, 16, 2, 2).permute(0, 5, 3, 1, 4, 2)
        return scales.double().reshape(height, width)[:rows, :blocks].repeat_interleave(32, 1)

    def scaled_mm(a, b, scale_a, scale_b, bias, scale_result, out_dtype, fast, out):
        (m, k), n = a.shape, b.shape[1]
        return out.copy_((a.double() * spread(scale_a, m, k // 32)) @ (b.double() * spread(scale_b, n, k // 32).T))

    return scaled_mm


@pytest.mark.parametrize(("hip", "order"), [("7.2.1", "none"), ("7.13.0", "none"), ("7.14.6", "32x8"), (None, "128x4")])
def test_mx_scales_reach_torch_only_in_the_order_that_its_build_reads(monkeypatch, hip, order):
    monkeypatch.setattr(torch.version, "hip", hip)
    backend = load_backend("torch")
    for swizzle in ("none", "32x8", "128x4"):
        problem = parse_problem(f"matmul:m=48,n=16,k=128,dtype=f8e4m3,out=bf16,layout=nt,scale=mx,swizzle={swizzle}")
        if swizzle != order:
            with pytest.raises(kernelproof.Unsupported, match=f"only with swizzle={order}"):
                backend.variant_for(problem, True)
        elif hip:
            compile(backend.source(problem, True, "out", ""), "script", "exec")
            monkeypatch.setattr(torch, "_scaled_mm", scaled_mm_of_rocm(order == "32x8"))
            assert kernelproof.check(backend.variant_for(problem, True), problem, arrays="torch")


def test_mx_scales_are_unsupported_on_nvidias_chips_before_blackwell(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    backend = load_backend("torch")
    problem = parse_problem("matmul:m=48,n=16,k=128,dtype=f8e4m3,out=bf16,layout=nt,scale=mx,swizzle=128x4")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (10, 0))
    assert problem.op.torch_call(problem, True).checks_arguments
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))
    with pytest.raises(kernelproof.Unsupported, match="only from sm_100 on"):
        backend.variant_for(problem, True)


@pytest.mark.triton
@pytest.mark.parametrize(("chip", "has_it"), [("gfx942", True), ("gfx950", False), ("gfx90a", False), (90, True)])
def test_our_triton_matmul_has_tf32_only_where_the_compiler_does(monkeypatch, chip, has_it):
    from triton.backends.compiler import GPUTarget

    from kernelproof.backends import triton_matmul

    target = GPUTarget("cuda", chip, 32) if chip == 90 else GPUTarget("hip", chip, 64)
    driver = SimpleNamespace(active=SimpleNamespace(get_current_target=lambda: target))
    monkeypatch.setattr(triton_matmul.triton.runtime, "driver", driver)
    problem = parse_problem("matmul:m=8,n=8,k=8,tf32=1")
    with contextlib.nullcontext() if has_it else pytest.raises(kernelproof.Unsupported, match="no TF32"):
        assert triton_matmul.variant_for(problem, True).kernel


def test_a_gpu_with_no_room_for_another_process_is_a_failed_setup(monkeypatch):
    from kernelproof.devices.torch_device import TorchDevice

    def full(device):
        raise RuntimeError("CUDA error: out of memory\nSearch for `cudaErrorMemoryAllocation'")

    device = TorchDevice("cpu", None)
    device.name, device._is_exclusive = "cuda", lambda: False
    monkeypatch.setattr(torch.cuda, "mem_get_info", full)
    with pytest.raises(SetupError, match=r"takes no further process \(CUDA error: out of memory\); wait"):
        device.most_workers()
