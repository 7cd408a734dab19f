"""Activation functions and their slopes, in the precision of their argument."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]
_TANH_SCALE, _TANH_CUBE = math.sqrt(2 / math.pi), 0.044715


def _normal_cdf(x: Values) -> Values:
    return np.asarray(np.frompyfunc(math.erfc, 1, 1)(x * -math.sqrt(0.5)) / 2, x.dtype)


def _sigmoid(x: Values) -> Values:
    return np.asarray(1 / (1 + np.exp(-x)))


def _tanh_cdf(x: Values) -> Values:
    return _sigmoid(2 * _TANH_SCALE * (x + _TANH_CUBE * x**3))


def _gate_slope(x: Values, gate: Values, inner_slope: Values | float) -> Values:
    """Of x·gate, where the gate is a sigmoid."""
    return np.asarray(gate + x * gate * (1 - gate) * inner_slope)


# Each function, and its slope.
SMOOTH: dict[str, tuple[Callable[[Values], Values], Callable[[Values], Values]]] = {
    "gelu": (lambda x: x * _normal_cdf(x), lambda x: _normal_cdf(x) + x * np.exp(-x * x / 2) / math.sqrt(2 * math.pi)),
    "gelu_tanh": (
        lambda x: x * _tanh_cdf(x),
        lambda x: _gate_slope(x, _tanh_cdf(x), 2 * _TANH_SCALE * (1 + 3 * _TANH_CUBE * x * x)),
    ),
    "swish": (lambda x: x * _sigmoid(x), lambda x: _gate_slope(x, _sigmoid(x), 1.0)),
}
