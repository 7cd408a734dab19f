"""A 16-bit A times integer weights. Their ids are a matmul's, with an integer `dtype_b`."""

from kernelproof.ops.base import MATMUL_OPERATORS, Lazy, Op
from kernelproof.ops.schema import Schema
from kernelproof.ops.weight_only_matmul.problem import WeightOnlyMatmul, has_integer_weights
from kernelproof.ops.weight_only_matmul.suites import SUITES

WEIGHT_ONLY_MATMUL = Op(
    "matmul",
    WeightOnlyMatmul,
    Schema.of(WeightOnlyMatmul, "integer weights need m, n, k and both types, as in dtype=bf16,dtype_b=i4"),
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    main_operators=MATMUL_OPERATORS,
    torch_reference=Lazy(f"{__name__}.torch_call:reference"),
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    explain=Lazy(f"{__name__}.causes:explain"),
    hints=Lazy(f"{__name__}.hints:hints"),
    suites=SUITES,
    is_selected=has_integer_weights,
    batch_keys=("m",),
    probe="m=9,n=16,k=64,dtype=bf16,dtype_b=u4,scale_b=1x32,zeros_b=1,pack=1",
)
