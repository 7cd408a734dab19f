"""What a chip's matrix unit is documented to do, and so no kernel on it can be blamed for."""

import functools

from kernelproof.numerics.dot_products import MatrixUnits
from kernelproof.numerics.formats import F32
from kernelproof.ops.base import Problem
from kernelproof.targets.chip import InputType, UnitArithmetic
from kernelproof.targets.chips import Chips


def matrix_units(target: str) -> MatrixUnits:
    if target == "cpu":
        return MatrixUnits()
    unit = _arithmetic(target).get("f8")
    fp8_bits = min(unit.fraction_bits + 1, F32.precision) if unit and unit.fraction_bits else F32.precision
    flushes = tuple(kind for kind, unit in _arithmetic(target).items() if unit.flushes)
    return MatrixUnits(truncate=True, fp8_bits=fp8_bits, flushes=flushes)


def declared_for(target: str, problem: Problem) -> tuple[Problem, str]:
    """The problem with the chip's own arithmetic declared, and a note that says so if that has changed it."""
    flushed = matrix_units(target).flushes
    if problem.op.has_torch_reference:  # It has no such key. Its bound allows for the unit in each product.
        for kind in (spec.format.kind for spec in problem.inputs if spec.format.kind in flushed):
            return problem, f"a product may flush the subnormals of {kind}, as the matrix unit of {target} does"
        return problem, ""
    formats = [problem.operands[name].format for name in problem.positional]
    kinds = [fmt.kind for fmt in formats if fmt.kind in flushed]
    if not kinds or (declared := problem.declaring(["subnormals"])) == problem:
        return problem, ""
    return declared, f"subnormals=flush is declared for {target}, whose matrix unit flushes those of {kinds[0]}"


@functools.cache
def _arithmetic(target: str) -> dict[InputType, UnitArithmetic]:
    return Chips().detected(target).chip.arithmetic or {}
