"""The narrow formats against gfloat, code by code, and how they and their scales lie in memory."""

import gfloat
import gfloat.formats
import numpy as np
import pytest
from support import outside_for_each_row

from kernelproof.devices import open_device
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics.formats import E2M1, E2M3, E3M2, E4M3, E4M3_FNUZ, E5M2, E5M2_FNUZ, E8M0
from kernelproof.numerics.intervals import Cast, Estimate, allow
from kernelproof.numerics.packing import pack, padded_shape, swizzled_order, unpack


def fnuz(precision, bias):
    """gfloat has no name for these. They have one zero, no Inf, and NaN in the place of -0."""
    return gfloat.FormatInfo(
        "fnuz",
        k=8,
        precision=precision,
        bias=bias,
        is_signed=True,
        domain=gfloat.Domain.Finite,
        has_nz=False,
        num_high_nans=0,
        has_subnormals=True,
        is_twos_complement=False,
    )


ORACLES = {
    E4M3: gfloat.formats.format_info_ocp_e4m3,
    E5M2: gfloat.formats.format_info_ocp_e5m2,
    E4M3_FNUZ: fnuz(4, 8),
    E5M2_FNUZ: fnuz(3, 16),
    E2M3: gfloat.formats.format_info_ocp_e2m3,
    E3M2: gfloat.formats.format_info_ocp_e3m2,
    E2M1: gfloat.formats.format_info_ocp_e2m1,
}
FP8 = list(ORACLES)[:4]


def values_of(oracle):
    return np.array([gfloat.decode_float(oracle, code).fval for code in range(2**oracle.k)])


def probes(oracle):
    """Every value and midpoint, the numbers beside them, and those where overflow begins."""
    values = np.unique(values_of(oracle)[np.isfinite(values_of(oracle))])
    beyond = 2 * values[-1] - values[-2]
    values = np.r_[-1e9, -beyond, values, beyond, 1e9]
    points = np.r_[values, (values[:-1] + values[1:]) / 2]
    return np.r_[points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf)]


@pytest.mark.parametrize(("fmt", "oracle"), [*ORACLES.items(), (E8M0, gfloat.formats.format_info_ocp_e8m0)], ids=str)
def test_every_code_and_the_limits_are_gfloats(fmt, oracle):
    values = values_of(oracle)
    np.testing.assert_array_equal(fmt.decode(np.arange(len(values)).astype(np.int8)), values)
    assert (fmt.precision, fmt.largest, fmt.smallest) == (oracle.precision, oracle.max, values[values > 0].min())
    assert (fmt.has_nan, fmt.has_inf) == (np.isnan(values).any(), np.isinf(values).any())


@pytest.mark.parametrize("fmt", ORACLES, ids=str)
def test_rounding_is_gfloats(fmt):
    points = probes(ORACLES[fmt])
    np.testing.assert_array_equal(fmt.round(points), gfloat.round_ndarray(ORACLES[fmt], points, sat=not fmt.has_nan))


@pytest.mark.parametrize("saturate", [False, True])
@pytest.mark.parametrize("fmt", FP8, ids=str)
def test_an_exact_fp8_answer_admits_the_codes_of_its_rounded_value_and_no_other(fmt, saturate):
    points = probes(ORACLES[fmt])
    due = gfloat.round_ndarray(ORACLES[fmt], points, sat=saturate)[:, None]
    intervals = allow(HOST, Estimate(points[:, None], np.zeros((len(points), 1))), Cast(fmt, saturate=saturate))
    wrong = outside_for_each_row(open_device(), np.arange(256).astype(np.int8), intervals)
    values = values_of(ORACLES[fmt])
    np.testing.assert_array_equal(~wrong, (values == due) | (np.isnan(values) & np.isnan(due)))


def test_packing_puts_the_low_bits_first():
    assert pack(HOST, np.array([[1, 2, 15, 0]], np.int8), E2M1).view(np.uint8).tolist() == [[0x21, 0x0F]]
    six = np.array([[1, 2, 3, 63]], np.int8)
    assert int.from_bytes(pack(HOST, six, E2M3).tobytes(), "little") == 1 | 2 << 6 | 3 << 12 | 63 << 18
    every = np.arange(64, dtype=np.int8)[None]
    assert (unpack(pack(HOST, every, E3M2), E3M2) == every).all()


@pytest.mark.parametrize(
    ("swizzle", "padded", "place"),
    [
        ("128x4", (256, 12), lambda r, c: (r // 128 * 3 + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4),
        ("8x4", (136, 12), lambda r, c: (r // 8 * 3 + c // 4) * 32 + r % 8 * 4 + c % 4),
        (
            "32x8",
            (256, 16),
            lambda r, c: (r // 32 * 2 + c // 8) * 256 + c % 4 * 64 + r % 16 * 4 + c % 8 // 4 * 2 + r % 32 // 16,
        ),
    ],
)
def test_a_swizzle_puts_each_scale_where_its_library_looks(swizzle, padded, place):
    assert padded_shape(swizzle, 130, 9) == padded
    rows, cols = np.indices(padded)
    np.testing.assert_array_equal(swizzled_order(swizzle, 130, 9)[place(rows, cols)], rows * padded[1] + cols)


@pytest.mark.parametrize(("fmt", "oracle"), ORACLES.items(), ids=str)
def test_the_short_cuts_agree(fmt, oracle):
    values = np.tile(probes(oracle).astype(np.float32), 8)
    bits = fmt.encode(values.astype(np.float64))
    np.testing.assert_array_equal(fmt.encode(values), bits)
    np.testing.assert_array_equal(fmt.decode(bits, np.float32), values_of(oracle)[bits.view(np.uint8)])
