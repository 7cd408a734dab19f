"""The adapters of docs/reference/weights.md, each with a small kernel that reads its library's format."""

import re
from pathlib import Path

import pytest

import kernelproof

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch

PAGE = Path(__file__).parents[2] / "docs/reference/weights.md"
U4 = "matmul:m=5,n=24,k=256,dtype=bf16,dtype_b=u4,scale_b=1x64,zeros_b=1"
GROUPS = "matmul:n=144,k=384,dtype=f8e4m3,groups=128+0+256,layout=nt"


def adapter(name, **library):
    scope = {"torch": torch, **library}
    (code,) = (code for code in re.findall(r"```py\n(.*?)```", PAGE.read_text(), re.DOTALL) if f"def {name}(" in code)
    exec(code, scope)
    return scope[name]


def nibbles(words, places=range(8)):
    """Unpack each int32 along the last axis. Value i lies in nibble `places[i]`, counted from the lowest."""
    assert words.dtype == torch.int32
    return torch.stack([words >> 4 * place & 15 for place in places], -1).flatten(-2)


def test_gptq():
    def quant_matmul_248(a, qweight, scales, qzeros, g_idx, bits, maxq):
        assert (qweight.shape, qzeros.shape, bits, maxq) == ((256 // 8, 24), (4, 24 // 8), 4, 15)
        zeros = (nibbles(qzeros) + 1) & maxq
        weights = (nibbles(qweight.T).T - zeros[g_idx]) * scales[g_idx].float()
        return (a.float() @ weights).to(a.dtype)

    kernelproof.assert_correct(adapter("gptq", quant_matmul_248=quant_matmul_248), U4, arrays="torch")


def test_awq():
    def awq_gemm_triton(a, qweight, scales, qzeros, split_k_iters):
        assert (qweight.shape, qzeros.shape) == ((256, 24 // 8), (4, 24 // 8))
        assert qweight.is_contiguous()
        weights, zeros = (nibbles(words, [0, 4, 1, 5, 2, 6, 3, 7]) for words in (qweight, qzeros))
        weights = (weights.view(4, 64, 24) - zeros[:, None]) * scales[:, None].float()
        return (a.float() @ weights.flatten(0, 1)).to(a.dtype)

    kernelproof.assert_correct(adapter("awq", awq_gemm_triton=awq_gemm_triton), U4, arrays="torch")


def test_deep_gemm():
    def contiguous(left, right, out, group_of_row):
        (a, scale_a), (b, scale_b) = left, right
        assert (b.shape, scale_a.shape, scale_b.shape) == ((3, 144, 384), (384, 3), (3, 2, 3))
        assert all(each.is_contiguous() for each in (a, b, scale_b, group_of_row))
        assert group_of_row.dtype == torch.int32
        a = a.float() * scale_a.repeat_interleave(128, 1)
        b = b.float() * scale_b.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, :144]
        for start in range(0, len(a), 128):
            out[start : start + 128] = a[start : start + 128] @ b[group_of_row[start]].T

    kernel = adapter("deep_gemm", m_grouped_fp8_gemm_nt_contiguous=contiguous)
    kernelproof.assert_correct(kernel, f"{GROUPS},scale=1x128,scale_b=128x128", arrays="torch")


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "problem"), [("tinygemm", U4), ("rowwise", f"{GROUPS},scale=row")])
def test_torchs_kernels_for_a_gpu(name, problem):
    kernelproof.assert_correct(adapter(name), problem, device="cuda")
