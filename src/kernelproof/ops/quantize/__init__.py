"""Quantisation to FP8, int8 and the MX formats, with scales that the kernel finds."""

from kernelproof.ops.base import Lazy, Op
from kernelproof.ops.layers import keys_advice
from kernelproof.ops.quantize.problem import Quantize
from kernelproof.ops.quantize.suites import SUITES
from kernelproof.ops.schema import Schema

QUANTIZE = Op(
    "quantize",
    Quantize,
    Schema.of(Quantize, keys_advice("quantize")),
    samples=Lazy(f"{__name__}.samples:samples"),
    torch_call=Lazy(f"{__name__}.torch_call:torch_call"),
    torch_reference=Lazy(f"{__name__}.torch_call:reference"),
    numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
    mutants=Lazy(f"{__name__}.mutants:mutants"),
    explain=Lazy(f"{__name__}.causes:explain"),
    hints=Lazy(f"{__name__}.hints:hints"),
    suites=SUITES,
    probe="rows=5,cols=70,dtype=bf16,out=f8e4m3,scale=1x32",
    batch_keys=("rows",),
)
