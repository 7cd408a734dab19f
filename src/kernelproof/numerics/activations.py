"""Smooth activation functions and their slopes, in the precision of their argument."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kernelproof.numerics.arrays import Array, Math

_TANH_SCALE, _TANH_CUBE = math.sqrt(2 / math.pi), 0.044715


class Activation(NamedTuple):
    function: Callable[[Math, Array], Array]
    slope: Callable[[Math, Array], Array]


def _normal_cdf(xp: Math, x: Array) -> Array:
    return xp.erfc(x * -math.sqrt(0.5)) / 2


def _sigmoid(xp: Math, x: Array) -> Array:
    return 1 / (1 + xp.exp(-x))


def _tanh_cdf(xp: Math, x: Array) -> Array:
    return _sigmoid(xp, 2 * _TANH_SCALE * (x + _TANH_CUBE * (x * x * x)))


def _gated_slope(x: Array, gate: Array, inner_slope: Array) -> Array:
    """The slope of x·gate, where the gate is the sigmoid of something with the slope `inner_slope`."""
    return gate + x * gate * (1 - gate) * inner_slope


SMOOTH = {
    "gelu": Activation(
        lambda xp, x: x * _normal_cdf(xp, x),
        lambda xp, x: _normal_cdf(xp, x) + x * xp.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "gelu_tanh": Activation(
        lambda xp, x: x * _tanh_cdf(xp, x),
        lambda xp, x: _gated_slope(x, _tanh_cdf(xp, x), 2 * _TANH_SCALE * (1 + 3 * _TANH_CUBE * x * x)),
    ),
    "swish": Activation(lambda xp, x: x * _sigmoid(xp, x), lambda xp, x: _gated_slope(x, _sigmoid(xp, x), 1.0)),
}
