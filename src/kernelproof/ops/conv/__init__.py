"""Convolutions in one to three dimensions, plain or transposed, forward and backward."""

from kernelproof.ops.base import MATMUL_OPERATORS, Lazy, Op
from kernelproof.ops.conv.problem import Conv
from kernelproof.ops.conv.suites import SUITES
from kernelproof.ops.layers import keys_advice
from kernelproof.ops.schema import Schema

CONV = Op(
    "conv",
    Conv,
    Schema.of(Conv, keys_advice("conv")),
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    main_operators=rf"convolution\w*|{MATMUL_OPERATORS}",
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    hints=Lazy(f"{__name__}.hints:hints"),
    suites=SUITES,
    probe="n=5,c=3,k=4,size=6x5,filter=3,dtype=bf16,padding=1",
    batch_keys=("n",),
    free_axis="n",
)
