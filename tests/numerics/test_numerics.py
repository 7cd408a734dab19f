import gfloat
import gfloat.formats
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import outside_for_each_row

from kernelproof.devices import open_device
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.numerics import random
from kernelproof.numerics.formats import BF16, F16, F32, F64, I8
from kernelproof.numerics.index_maps import Digit, digits_needed, draw_map
from kernelproof.numerics.intervals import Cast, Estimate, allow
from kernelproof.numerics.tensor_spec import matrices

EVERY_16_BITS = np.arange(-(2**15), 2**15).astype(np.int16)


@pytest.mark.parametrize(
    ("fmt", "oracle"), [(F16, gfloat.formats.format_info_binary16), (BF16, gfloat.formats.format_info_bfloat16)]
)
def test_rounding_agrees_with_gfloat_at_and_beside_every_midpoint(fmt, oracle):
    values = fmt.decode(EVERY_16_BITS)
    values = np.unique(values[np.isfinite(values)])
    values = np.append(values, 2 * values[-1] - values[-2])  # Where overflow begins.
    midpoints = (values[:-1] + values[1:]) / 2
    probes = np.concatenate([midpoints, np.nextafter(midpoints, np.inf), np.nextafter(midpoints, -np.inf)])
    np.testing.assert_array_equal(fmt.round(probes), gfloat.round_ndarray(oracle, probes))


def test_a_large_table_has_the_intervals_of_its_rows():
    reference, bound, chance = np.random.default_rng(0).standard_normal((3, 300, 700))
    whole = allow(HOST, Estimate(reference, abs(bound), chance > 2), Cast(BF16))
    for row in (0, 92, 93, 299):
        alone = allow(HOST, Estimate(reference[[row]], abs(bound[[row]]), chance[[row]] > 2), Cast(BF16))
        np.testing.assert_array_equal([whole.low[row], whole.high[row]], [alone.low[0], alone.high[0]])


def test_integers_round_to_even_and_saturate():
    assert I8.round([0.5, 1.5, -2.5, 127.5, 1e9, -1e9]).tolist() == [0, 2, -2, 127, 127, -128]


@pytest.mark.parametrize("arrays", ["numpy", pytest.param("torch", marks=pytest.mark.torch)])
@pytest.mark.parametrize("fmt", [F16, BF16, I8], ids=str)
def test_the_integer_comparison_equals_the_plain_one_for_every_code(fmt, arrays):
    cases = [(0, 0), (1, 0), (-1, 0.3), (0.001, 0.5), (-1e-7, 1e-7), (100, 50), (-65500, 100), (3, np.inf)]
    cases += [] if fmt.is_integer else [(np.nan, 0), (np.inf, 0), (-np.inf, np.nan), (1e300, 1)]
    reference, bound = np.array(cases).T[:, :, None]
    undefined = np.arange(len(cases))[:, None] == 1
    codes = np.unique(EVERY_16_BITS.astype(fmt.bits_dtype))
    intervals = allow(HOST, Estimate(reference, bound, undefined), Cast(fmt))
    wrong = outside_for_each_row(open_device("cpu", arrays), codes, intervals)

    x, margin = fmt.decode(codes), np.where(np.isfinite(reference), bound, 0)
    inside = (fmt.round(reference - margin) <= x) & (x <= fmt.round(reference + margin))
    np.testing.assert_array_equal(~wrong, inside | (np.isnan(reference) & np.isnan(x)) | undefined)


@given(count=st.integers(3, 128), length=st.integers(1, 5000), seed=st.integers(0, 2**32))
@pytest.mark.slow
def test_a_map_is_a_run_of_permutations_with_no_equal_neighbours(count, length, seed):
    drawn = draw_map(HOST, random.random_key(seed), length, count)
    assert len(drawn) == length
    assert drawn.max() < min(count, length)
    assert (drawn[1:] != drawn[:-1]).all()
    assert all(len(set(run)) == len(run) for run in np.split(drawn, range(count, length, count)))


@given(count=st.integers(2, 128), length=st.integers(1, 20_000), seed=st.integers(0, 2**32))
def test_the_digits_of_a_map_tell_all_indexes_apart(count, length, seed):
    digits = [Digit.of(number, count, seed + number) for number in range(digits_needed(length, count))]
    maps = np.array([draw_map(HOST, random.random_key(seed), length, count, digit) for digit in digits])
    assert np.unique(maps, axis=1).shape[1] == length
    assert all(len(set(codes[:count])) == min(count, length) for codes in maps)


@pytest.mark.parametrize(
    ("sign", "size", "allowed"), [(1, 1.006, (1, 1.0078125)), (-1, 1.006, (1, 1.0078125)), (1, 1.002, (1, 1))]
)
def test_a_cast_that_may_truncate_allows_one_more_value_towards_zero(sign, size, allowed):
    intervals = allow(HOST, Estimate(np.array([[sign * size]]), np.zeros((1, 1))), Cast(BF16, may_truncate=True))
    assert sorted(sign * end.item() for end in (intervals.low, intervals.high)) == list(allowed)


def test_a_long_map_has_no_period():
    drawn = draw_map(HOST, random.random_key(0), 1 << 20, 128)
    for distance in (2**power for power in range(1, 20)):
        assert (drawn[distance:] == drawn[:-distance]).mean() < 1.2 / 128


@given(st.tuples(*[st.integers(1, 4)] * 3), st.tuples(*[st.integers(-20, 20)] * 3), st.integers(0, 3))
def test_an_operand_knows_its_addresses(shape, strides, offset):
    operand = matrices("a", F32, shape, strides, offset)
    stored = [length if stride else 1 for length, stride in zip(shape, strides, strict=True)]
    addresses = [operand.start + np.dot(index, strides) for index in np.ndindex(*stored)]
    assert (min(addresses), max(addresses)) == (offset, offset + operand.span - 1)
    if not operand.overlaps:
        assert len(set(addresses)) == len(addresses)
        buffer = Buffer(open_device(), operand)
        buffer.bits[...] = 1
        for part in buffer.surroundings:
            part[...] = 2
        assert (buffer.bits == 1).all()
        assert buffer.damage(2) is None


@pytest.mark.parametrize("fmt", [BF16, F32, F64], ids=str)
def test_drawn_values_are_nearly_normal_and_use_every_bit_of_the_mantissa(fmt):
    values = random.draw(HOST, random.random_key(1), (300, 300), fmt)
    assert (values.mean(), values.std()) == pytest.approx((0, 1), abs=0.02)
    assert 1e-4 < (abs(values) > 3.6).mean() < 1e-3
    for bit in range(fmt.precision - 1):
        assert (fmt.encode(values) >> bit & 1).mean() == pytest.approx(0.5, abs=0.1), bit
    for neighbours in (values[1:] * values[:-1], values[:, 1:] * values[:, :-1], values * values.T):
        assert abs(neighbours.mean()) < 0.02
