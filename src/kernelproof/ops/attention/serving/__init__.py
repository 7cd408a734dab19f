"""Attention as a server runs it: windows, caps, sinks, packed sequences, and a cache of pages or of FP8."""

from kernelproof.ops.attention.serving.problem import SCHEMA, Serving
from kernelproof.ops.attention.serving.suites import SUITES
from kernelproof.ops.base import MATMUL_OPERATORS, Lazy, Op

SERVING = Op(
    "attention",
    Serving,
    SCHEMA,
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    main_operators=rf"\w*attention\w*|{MATMUL_OPERATORS}",
    torch_reference=Lazy(f"{__name__}.torch_call:reference"),
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    explain=Lazy(f"{__name__}.causes:explain"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    hints=Lazy(f"{__name__}.hints:hints"),
    suites=SUITES,
    probe="batch=3,heads=2,len=3,kv_len=9,dim=8,dtype=bf16,causal=end,window=5,sinks=1,lse=1,varlen=1,page=4",
    batch_keys=("batch",),
    free_axis="batch",
)
