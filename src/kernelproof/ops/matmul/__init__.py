"""Matrix multiplication, with scales and epilogues."""

from kernelproof.ops.base import MATMUL_OPERATORS, Lazy, Op
from kernelproof.ops.grouped_matmul import GROUPED_MATMUL
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.ops.matmul.suites import SUITES
from kernelproof.ops.schema import Schema
from kernelproof.ops.weight_only_matmul import WEIGHT_ONLY_MATMUL

MATMUL = Op(
    "matmul",
    Matmul,
    Schema.of(Matmul, "a matmul needs m, n and k, as in m=128,n=128,k=128"),
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    main_operators=MATMUL_OPERATORS,
    torch_reference=Lazy(f"{__name__}.torch_call:reference"),
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    hints=Lazy(f"{__name__}.hints:hints"),
    explain=Lazy(f"{__name__}.causes:explain"),
    suites=SUITES,
    specialised_by={"groups": GROUPED_MATMUL, "dtype_b": WEIGHT_ONLY_MATMUL, "zeros_b": WEIGHT_ONLY_MATMUL},
    batch_keys=("m", "batch"),
    probe="m=9,n=11,k=40,dtype=bf16",
)
