"""The test bed's interpreter by itself, on small kernels that clang builds."""

import struct
from pathlib import Path

import numpy as np
import pytest
from code_objects import compile_hip, needs_clang

from amd.interpreter import dispatch
from amd.interpreter.code_objects import read_kernels
from amd.interpreter.errors import InterpreterError, UnknownInstruction

pytestmark = needs_clang
EDGES = [0, 1, 2, 31, 32, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFE, 0xFFFFFFFF]


class Gpu:
    def __init__(self, chip):
        source = Path(__file__).with_name("small_kernels.hip").read_text()
        self.chip = chip
        self.kernels = {kernel.name: kernel for kernel in read_kernels(memoryview(compile_hip(source, chip)))}

    def launch(self, name, *arrays, groups=(1, 1, 1), items=(64, 1, 1)):
        arguments = b"".join(struct.pack("<Q", array.ctypes.data) for array in arrays)
        grid = [count * size for count, size in zip(groups, items, strict=True)]
        dispatch.Program(self.kernels[name], self.chip).launch(grid, items, arguments)


@pytest.fixture(scope="module", params=dispatch.CHIPS)
def gpu(request):
    return Gpu(request.param)


def pairs_of_words(count):
    """Every pair of edges, and then random ones."""
    words = np.random.default_rng(0).integers(0, 1 << 32, (2, count), np.uint32)
    words[:, : len(EDGES) ** 2] = np.reshape(np.meshgrid(EDGES, EDGES), (2, -1))
    return words


def signed(word):
    return word - (word >> 31 << 32)


def test_each_work_item_of_a_grid_runs_once(gpu):
    out = np.zeros(36 * 70 + 64, np.uint32)
    gpu.launch("places", out, groups=(6, 3, 2), items=(7, 5, 2))
    assert out.tolist() == [*range(36 * 70), *[0] * 64]


def test_vector_integers_agree_with_python(gpu):
    words, out = pairs_of_words(256), np.zeros((256, 10), np.uint32)
    gpu.launch("integers", *words, out, groups=(2, 1, 1), items=(128, 1, 1))
    for (a, b), row in zip(words.T.tolist(), out.tolist(), strict=True):
        expected = [
            a * b + a,
            a * b >> 32,
            a // (b | 1),
            signed(a) >> b % 32,
            a ^ b if signed(a) < signed(b) else a - b,
            int.from_bytes(a.to_bytes(4)[1:3], signed=True),
            ((a << 32 | b) - (b << 32 | a)) >> 32,
            int.from_bytes(a.to_bytes(4), "little"),
            max(a - b, 0),
            32 - (a >> b % 32 | 1).bit_length(),
        ]
        assert row == [value % (1 << 32) for value in expected], (a, b)


def test_scalar_integers_that_differ_between_workgroups_agree_with_python(gpu):
    words, out = pairs_of_words(128), np.zeros((128, 5), np.uint32)
    gpu.launch("scalars", *words, out, groups=(128, 1, 1), items=(1, 1, 1))
    for (a, b), row in zip(words.T.tolist(), out.tolist(), strict=True):
        expected = [
            a * b >> 32,
            signed(a) * signed(b) >> 32,
            a ^ b if signed(a) < signed(b) else a - b,
            ((a << 32 | b) - (b << 32 | a)) >> 32,
            signed(a) >> b % 32,
        ]
        assert row == [value % (1 << 32) for value in expected], (a, b)


@np.errstate(all="ignore")
def test_floats_agree_with_numpy(gpu):
    a, b = 10 * np.random.default_rng(0).standard_normal((2, 64))
    a[:7] = np.nan, np.inf, -np.inf, 1e-40, -1e-40, 65520, 0
    a, b = a.astype(np.float32), b.astype(np.float16)
    out, halves, doubles = np.zeros((64, 5), np.float32), np.zeros(64, np.float16), np.zeros(64)
    gpu.launch("floats", a, b, out, halves, doubles)
    expected = [
        a.astype(float) * b - 3.25,
        np.fmax(-a, abs(b)),
        np.where(a < b, 1, 0.5),
        np.trunc(a),
        [4, 2, 2, 2, 2, *[4] * 59],
    ]
    np.testing.assert_array_equal(out.T, np.array(expected, np.float32))
    np.testing.assert_array_equal(halves, a.astype(np.float16))
    np.testing.assert_array_equal(doubles, a.astype(float) * 1000)


def test_lanes_and_workgroups_may_take_different_paths(gpu):
    def steps_from(n):
        return 0 if n == 1 else 1 + steps_from(3 * n + 1 if n % 2 else n // 2)

    out = np.zeros((3, 20), np.uint32)
    gpu.launch("collatz", out, groups=(3, 1, 1), items=(20, 1, 1))
    rounds = [[steps_from(item + group + 1) for item in range(20)] for group in range(3)]
    np.testing.assert_array_equal(out, np.cumsum(rounds, axis=0))


@pytest.mark.parametrize(("name", "is_right"), [("reverse_with_barrier", True), ("reverse_without_barrier", False)])
def test_waves_see_each_others_lds_only_if_they_wait(gpu, name, is_right):
    before = np.arange(3 * 128, dtype=np.float32).reshape(3, 128)
    values = before.copy()
    gpu.launch(name, values, groups=(3, 1, 1), items=(128, 1, 1))
    assert np.array_equal(values, before[:, ::-1]) == is_right


def test_out_of_a_buffers_range_a_load_gives_zero_and_a_store_is_dropped(gpu):
    source, destination = np.full(64, 6, np.uint32), np.full(64, 99, np.uint32)
    gpu.launch("buffers", source, destination)
    assert destination.tolist() == [7] * 20 + [1] * 20 + [99] * 24


def test_a_matrix_instruction_multiplies_each_workgroups_matrices(gpu):
    a, b, c = np.random.default_rng(0).integers(-9, 10, (3, 2, 16, 16))
    d, lanes = c.astype(np.float32), gpu.kernels["multiply"].wave_size
    gpu.launch("multiply", a.astype(np.float16), b.astype(np.float16), d, groups=(2, 1, 1), items=(lanes, 1, 1))
    np.testing.assert_array_equal(d, a @ b.mT + c)


@pytest.mark.parametrize(
    ("part", "text"), [("instruction", "v_cubeid_f32"), ("modifier", "mul"), ("operand", "src_scc")]
)
def test_what_is_not_known_is_an_error_that_names_it(gpu, part, text):
    with pytest.raises(UnknownInstruction, match=rf"the {part} {text} is not known \(at byte \d+ of unknown_{part}\)"):
        gpu.launch(f"unknown_{part}")


def test_a_kernel_that_never_ends_is_given_up(gpu, monkeypatch):
    monkeypatch.setattr(dispatch, "MOST_STEPS", 1000)
    with pytest.raises(InterpreterError, match="gave up after 1,000 instructions of endless"):
        gpu.launch("endless")
