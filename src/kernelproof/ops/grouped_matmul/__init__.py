"""Several matmuls in one call. Their ids are a matmul's, with the key `groups`."""

from kernelproof.ops.base import MATMUL_OPERATORS, Lazy, Op
from kernelproof.ops.grouped_matmul.problem import GroupedMatmul
from kernelproof.ops.grouped_matmul.suites import SUITES
from kernelproof.ops.layers import keys_advice
from kernelproof.ops.schema import Schema

GROUPED_MATMUL = Op(
    "matmul",
    GroupedMatmul,
    Schema.of(GroupedMatmul, keys_advice("matmul")),
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    main_operators=MATMUL_OPERATORS,
    torch_reference=Lazy(f"{__name__}.torch_call:reference"),
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    explain=Lazy(f"{__name__}.causes:explain"),
    hints=Lazy(f"{__name__}.hints:hints"),
    suites=SUITES,
    probe="n=9,k=24,dtype=bf16,groups=3+0+5",
)
