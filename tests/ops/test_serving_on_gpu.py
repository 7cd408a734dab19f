"""Serving attention against torch's GPU kernels. These skip without a GPU."""

import pytest

import kernelproof
from kernelproof import check
from kernelproof.ops import parse_problem
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
EXTEND = "attention:batch=7,heads=4,kv_heads=2,len=40,kv_len=200,dim=64,dtype=bf16,causal=end"


def flash(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, window=-1):
    sequences = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return torch.ops.aten._flash_attention_forward(
        q, k, v, *sequences, 0.0, bool(causal), False, window_size_left=window, window_size_right=0
    )[0]


def paged_flash(q, k, v, cu_seqlens_q, seqused_k, block_table, max_seqlen_q, max_seqlen_k, causal):
    is_used = torch.arange(block_table.shape[1] * k.shape[1], device=q.device) < seqused_k[:, None]
    sequence, position = is_used.nonzero().T
    pages, slots = block_table[sequence, position // k.shape[1]], position % k.shape[1]
    starts = torch.nn.functional.pad(seqused_k.cumsum(0), (1, 0)).int()
    return flash(q, k[pages, slots], v[pages, slots], cu_seqlens_q, starts, max_seqlen_q, max_seqlen_k, causal)


@pytest.mark.parametrize(
    ("backend", "keys"),
    [
        ("torch:flash", "window=33,lse=1"),
        ("torch:flash", "varlen=1,window=33,lse=1"),
        ("torch:flash", "varlen=1,masked_rows=1"),
        ("torch", "window=100,softcap=50,sinks=1,lse=1,varlen=1,page=32,kv_dtype=f8e4m3"),
    ],
)
def test_torch_passes(backend, keys):
    verdict = BoundBackend.choose(backend, "cuda", None).check(parse_problem(f"{EXTEND},{keys}"), Options())
    assert verdict.passed, verdict
    assert not verdict.findings.slow_path


def test_flash_attention_with_a_window_one_key_too_long_fails():
    def longer(*operands, cu_seqlens_q, cu_seqlens_k, causal, window):
        return flash(*operands, cu_seqlens_q, cu_seqlens_k, 40, 200, causal, window + 1)

    kernelproof.assert_correct(flash, f"{EXTEND},varlen=1,window=33", device="cuda")
    assert "in the exact pass" in check(longer, f"{EXTEND},varlen=1,window=33", device="cuda").reason


def test_pages_past_2_to_the_31_elements_pass_and_an_offset_of_32_bits_fails():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")
    problem = parse_problem("attention:batch=1101,heads=8,len=1,kv_len=4096,dim=128,dtype=bf16,varlen=1,page=16")
    assert problem.operands["k"].size > 2**31

    def wrapping(q, k, v, cu_seqlens_q, seqused_k, block_table):
        return paged_flash(q, k, v, cu_seqlens_q, seqused_k, block_table % (2**31 // k[0].numel()), 1, 4096, False)

    def right(q, k, v, cu_seqlens_q, seqused_k, block_table):
        return paged_flash(q, k, v, cu_seqlens_q, seqused_k, block_table, 1, 4096, False)

    kernelproof.assert_correct(right, problem, device="cuda")
    assert "in the exact pass" in check(wrapping, problem, device="cuda").reason
