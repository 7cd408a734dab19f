"""Scaled dot-product attention, forward and backward."""

from kernelproof.ops.attention.problem import SERVING_KEYS, Attention
from kernelproof.ops.attention.serving import SERVING
from kernelproof.ops.attention.suites import SUITES
from kernelproof.ops.base import Lazy, Op
from kernelproof.ops.layers import keys_advice
from kernelproof.ops.schema import Schema

# The implementations of torch's `scaled_dot_product_attention`: our name for each, and its name in `SDPBackend`.
SDPA_BACKENDS = {
    "flash": "FLASH_ATTENTION",
    "efficient": "EFFICIENT_ATTENTION",
    "cudnn": "CUDNN_ATTENTION",
    "math": "MATH",
}

ATTENTION = Op(
    "attention",
    Attention,
    Schema.of(Attention, keys_advice("attention")),
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    main_operators=SERVING.main_operators,
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    hints=Lazy(f"{__name__}.hints:hints"),
    suites=SUITES,
    specialised_by=dict.fromkeys(SERVING_KEYS, SERVING),
    probe="heads=2,len=9,dim=8,dtype=bf16,causal=1",
    batch_keys=("batch",),
    free_axis="batch",
)
