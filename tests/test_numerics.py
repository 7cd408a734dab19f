import gfloat
import gfloat.formats
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kernelproof.devices import open_device
from kernelproof.devices.sweep import Sweeper
from kernelproof.numerics.expansion import Patch, draw_map, generator
from kernelproof.numerics.formats import BF16, F16, F32, I8
from kernelproof.numerics.intervals import allow
from kernelproof.numerics.layout import Operand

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
    reference, bound, chance = generator(0).standard_normal((3, 300, 700))
    whole = allow(reference, abs(bound), BF16, undefined=chance > 2)
    for row in (0, 92, 93, 299):
        alone = allow(reference[[row]], abs(bound[[row]]), BF16, undefined=chance[[row]] > 2)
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
    intervals = allow(reference, bound, fmt, undefined=undefined)
    codes = np.tile(np.unique(EVERY_16_BITS.astype(fmt.bits_dtype)), (1, len(cases), 1))
    answer = Patch(
        (0, 0, 0), np.arange(len(cases), dtype=np.int32)[None], np.zeros(codes[:, 0].shape, np.int32), intervals
    )
    device = open_device("cpu", arrays)
    sweeper = Sweeper(device)
    blocks = [block for strip in sweeper.answer_strips(device.upload(codes), answer) for block in strip]
    wrong = np.vstack([device.download(sweeper.wrong(block, fmt)) for block in blocks])

    x, margin = fmt.decode(codes[0]), np.where(np.isfinite(reference), bound, 0)
    inside = (fmt.round(reference - margin) <= x) & (x <= fmt.round(reference + margin))
    np.testing.assert_array_equal(~wrong, inside | (np.isnan(reference) & np.isnan(x)) | undefined)


@given(count=st.integers(3, 128), length=st.integers(1, 5000), seed=st.integers(0, 2**32))
def test_a_map_is_a_run_of_permutations_with_no_equal_neighbours(count, length, seed):
    drawn = draw_map(generator(seed), np.arange(count, dtype=np.int32), length)
    assert len(drawn) == length
    assert drawn.max() < min(count, length)
    assert (drawn[1:] != drawn[:-1]).all()
    assert all(len(set(run)) == len(run) for run in np.split(drawn, range(count, length, count)))


def test_a_long_map_has_no_period():
    drawn = draw_map(generator(0), np.arange(128, dtype=np.int32), 1 << 20)
    for distance in (2**power for power in range(1, 20)):
        assert (drawn[distance:] == drawn[:-distance]).mean() < 1.2 / 128


@given(st.tuples(*[st.integers(1, 4)] * 3), st.tuples(*[st.integers(-20, 20)] * 3), st.integers(0, 3))
def test_an_operand_knows_its_addresses(shape, strides, offset):
    operand = Operand("a", F32, shape, strides, offset)
    stored = [length if stride else 1 for length, stride in zip(shape, strides, strict=True)]
    addresses = [operand.start + np.dot(index, strides) for index in np.ndindex(*stored)]
    assert (min(addresses), max(addresses)) == (offset, offset + operand.span - 1)
    if not operand.overlaps:
        assert len(set(addresses)) == len(addresses)
        assert operand.has_padding == (len(addresses) < operand.span)
