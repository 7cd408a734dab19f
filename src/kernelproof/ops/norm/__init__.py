"""Layer, RMS, group and batch norms, forward and backward."""

from collections.abc import Mapping

from kernelproof.ops.base import Lazy, Op
from kernelproof.ops.layers import keys_advice
from kernelproof.ops.norm import suites
from kernelproof.ops.norm.problem import BatchNorm, GroupNorm, LayerNorm, Norm, RmsNorm
from kernelproof.ops.schema import Schema
from kernelproof.ops.suite_parts import Suite


def _norm(name: str, problem_class: type[Norm], cases: Mapping[str, Suite], free_axis: str, probe: str) -> Op:
    return Op(
        name,
        problem_class,
        Schema.of(problem_class, keys_advice(name), problem_class.leading_keys),
        samples=Lazy(f"{__name__}.samples:samples"),
        torch_call=Lazy(f"{__name__}.torch_call:{name}"),
        main_operators=r"\w*(layer|group|batch|rms)_norm\w*",
        numpy_kernel=Lazy(f"{__name__}.numpy_kernel:kernel"),
        mutants=Lazy(f"{__name__}.mutants:mutants"),
        hints=Lazy(f"{__name__}.hints:hints"),
        suites=cases,
        probe=f"{probe},dtype=bf16",
        batch_keys={"row": ("rows",), "n": ("n",)}.get(free_axis, ()),
        free_axis=free_axis,
    )


NORMS = (
    _norm("layer_norm", LayerNorm, suites.LAYERS, "row", probe="rows=70,cols=9"),
    _norm("rms_norm", RmsNorm, suites.RMS, "row", probe="rows=70,cols=9"),
    _norm("group_norm", GroupNorm, suites.GROUPS, "n", probe="n=3,c=4,size=5,groups=2"),
    _norm("batch_norm", BatchNorm, suites.BATCHES, "c", probe="n=3,c=4,size=5"),
)
