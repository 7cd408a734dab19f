"""How kernels are usually judged: one call on normal data, and a rule with a fixed tolerance.

The rules are written from their definitions, so that `selftest` needs nothing but NumPy.
"""

import numpy as np

from kernelproof.backends.base import Kernel
from kernelproof.devices import open_device
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.sweep import Sweeper
from kernelproof.numerics.formats import F32, F64, Floats
from kernelproof.ops.matmul.problem import Matmul
from kernelproof.verify.calling import Caller

PEERS = ("assert_close", "allclose 1e-2", "2x baseline", "calc_diff")
_TORCH_TOLERANCES = {"f64": (1e-7, 1e-7), "f32": (1.3e-6, 1e-5), "f16": (1e-3, 1e-5), "bf16": (1.6e-2, 1e-5)}
_CALC_DIFF_LIMIT = 1e-5  # DeepGEMM's, for bf16.


def peers_accept(kernel: Kernel, problem: Matmul, repeat: int, seed: int) -> dict[str, bool]:
    """Each rule's verdict. It gets the problem's own sizes, layouts and repeats, on memory that holds zeros."""
    rng, arithmetic, caller = np.random.default_rng(seed), problem.arithmetic, Caller(kernel, problem)
    arrays = {}
    for operand in (*problem.inputs, *[problem.output] * len(caller.takes)):
        buffer = Buffer(Sweeper(open_device()), operand)
        buffer.poison(0)
        buffer.fill(0)
        if operand.name != "out":
            buffer.bits[...] = operand.format.encode(rng.standard_normal(operand.shape))
        arrays[operand.name] = buffer.argument(batched=problem.batched)

    def plain_product(dtype: np.dtype[np.floating]) -> Floats:
        result = arithmetic.alpha * (arrays["a"].astype(dtype) @ arrays["b"].astype(dtype))
        return np.asarray(result + arithmetic.beta * arrays["c"].astype(dtype) if arithmetic.beta else result)

    exact = plain_product(F64.dtype)
    expected = arithmetic.out.round(exact)
    baseline_error = abs(arithmetic.out.round(plain_product(F32.dtype)) - exact).max()
    rtol, atol = _TORCH_TOLERANCES[arithmetic.out.name]
    accepted = np.ones(len(PEERS), np.bool_)
    for _ in range(repeat):
        result = caller(arrays, open_device())
        got = np.asarray(arrays.get("out", result)).astype(np.float64)
        error, energy = got - expected, np.vdot(got, got) + np.vdot(expected, expected)
        accepted &= [
            (abs(error) <= atol + rtol * abs(expected)).all(),
            (abs(error) <= 1e-2 + 1e-2 * abs(expected)).all(),
            abs(got - exact).max() <= 2 * baseline_error,
            np.vdot(error, error) <= _CALC_DIFF_LIMIT * energy,
        ]
    return dict(zip(PEERS, map(bool, accepted), strict=True))
