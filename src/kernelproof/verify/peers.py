"""How kernels are usually judged: one call on normal data, and a rule with a fixed tolerance.

The rules are written from their definitions, so that `selftest` needs nothing but NumPy.
"""

from collections.abc import Mapping

import numpy as np

from kernelproof.devices import open_device
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.eager import EagerExecutor
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.tasks import Write
from kernelproof.errors import InputError
from kernelproof.numerics.arrays import Array
from kernelproof.numerics.formats import Floats
from kernelproof.ops.base import Kernel, Pass, Problem
from kernelproof.ops.calling import Caller, match_results
from kernelproof.ops.sample import Sampling
from kernelproof.verify.sample_stream import SampleStream

PEERS = ("assert_close", "allclose 1e-2", "2x baseline", "calc_diff")
_TORCH_TOLERANCES = {"f64": (1e-7, 1e-7), "f32": (1.3e-6, 1e-5), "f16": (1e-3, 1e-5), "bf16": (1.6e-2, 1e-5)}
_CALC_DIFF_LIMIT = 1e-5  # DeepGEMM's, for bf16.


def numpy_kernel(problem: Problem) -> Kernel:
    assert problem.op.numpy_kernel is not None
    kernel: Kernel = problem.op.numpy_kernel(problem)
    return kernel


def peers_accept(kernel: Kernel, problem: Problem, repeat: int, seed: int) -> dict[str, bool]:
    """Each rule's verdict on every output. It gets the problem's sizes, layouts and repeats, on zeroed memory."""
    inputs, wide = _inputs(problem, seed), _widened(problem)
    formats = {each.name: each.format for each in wide.inputs} | dict.fromkeys(wide.in_place, wide.output.format)
    widened = {name: array.astype(formats[name].dtype) for name, array in inputs.items()}
    exact = _outputs(numpy_kernel(wide), wide, widened)
    baseline = _outputs(numpy_kernel(problem), problem, inputs)
    accepted = np.ones(len(PEERS), np.bool_)
    for found in (_outputs(kernel, problem, inputs) for _ in range(repeat)):
        for output in problem.outputs:
            got, true, fmt = found[output.name], exact[output.name], output.format
            expected = fmt.round(true.clip(-fmt.largest, fmt.largest))
            rtol, atol = _TORCH_TOLERANCES.get(fmt.name, (0, 0))
            error, energy = got - expected, np.vdot(got, got) + np.vdot(expected, expected)
            accepted &= [
                (abs(error) <= atol + rtol * abs(expected)).all(),
                (abs(error) <= 1e-2 + 1e-2 * abs(expected)).all(),
                abs(got - true).max() <= 2 * abs(baseline[output.name] - true).max(),
                np.vdot(error, error) <= _CALC_DIFF_LIMIT * energy,
            ]
    return dict(zip(PEERS, map(bool, accepted), strict=True))


def _widened(problem: Problem) -> Problem:
    fields = {
        key: value
        for key, value in problem.fields().items()
        if key not in ("tf32", "partials", "logits", "fast_acc", "saturate", "infinities", "rounding", "stream")
    }
    keys = ("acc", "out") if "acc" in problem.fields(defaults=True) else ("dtype",)
    try:
        return problem.from_fields(fields | dict.fromkeys(keys, "f64"))
    except InputError:  # Integer weights and scaled groups keep their narrow inputs.
        return problem.from_fields(fields | {"out": "f32"})


def _zeroed(problem: Problem, name: str) -> Buffer:
    buffer = Buffer(open_device(), problem.operands[name])
    EagerExecutor(open_device()).write(Write(part, 0) for part in (buffer.bits, *buffer.surroundings))
    return buffer


def _inputs(problem: Problem, seed: int) -> dict[str, Array]:
    """The inputs of the accuracy pass, which are normal, with no row repeated. No operand holds NaN."""
    samples = SampleStream(problem, HOST, Sampling(seed, repeat=0, full=True))
    sample = next(each for each in samples if each.call.kind is Pass.ACCURACY)
    arrays = {}
    for name in (*(spec.name for spec in problem.inputs), *problem.in_place):
        buffer = _zeroed(problem, name)
        EagerExecutor(open_device()).write(
            Write(buffer.bits, view) for view in buffer.stored_parts(sample.inputs.get(name, ()))
        )
        if name == "c":
            buffer.bits[...] = buffer.spec.format.encode(np.random.default_rng(seed).normal(size=buffer.bits.shape))
        arrays[name] = buffer.argument()
    return arrays


def _outputs(kernel: Kernel, problem: Problem, inputs: Mapping[str, Array]) -> dict[str, Floats]:
    caller = Caller(kernel, problem)
    given = {name: inputs[name].copy() for name in problem.in_place}
    given |= {name: _zeroed(problem, name).argument() for name in caller.takes}
    result = caller(kernel, {**inputs, **given}, open_device())
    returned = [each.name for each in problem.outputs if each.name not in given]
    found = given | (match_results(result, returned) if returned else {})
    return {name: np.asarray(array).astype(np.float64) for name, array in found.items()}
