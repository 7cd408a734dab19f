"""The fused kernels do what plain array operations do, and a GPU is not trusted before it has shown that."""

from dataclasses import replace

import numpy as np
import pytest
from random_problems import random_matmul

import kernelproof
from kernelproof import SetupError
from kernelproof.devices.buffer import Buffer
from kernelproof.devices.numpy_arrays import HOST
from kernelproof.devices.stress import Stressor
from kernelproof.devices.tasks import FindDifferent, FindOutside, Write
from kernelproof.numerics.arrays import elementwise
from kernelproof.numerics.formats import FORMATS
from kernelproof.numerics.gather import ORIGIN, GatherView, Table
from kernelproof.ops import table_cache
from kernelproof.ops.sample import Sampling, to_bits
from kernelproof.verify.engine import Engine, engine_for
from kernelproof.verify.sample_stream import SampleStream

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.torch
LINE = "matmul:m=20,n=20,k=40,dtype=bf16"


def product(a, b):
    return (a.float() @ b.float()).to(a.dtype)


def supported(seeds):
    problems = (random_matmul(seed, scale=0.5, longest=40) for seed in seeds)
    return [p for p in problems if "flip" not in str(p) and p.output.size and p.k and p.batch < 17]


@pytest.mark.parametrize(("number", "problem"), list(enumerate(supported(range(50)))), ids=str)
@pytest.mark.slow
def test_both_executors_write_and_judge_alike(number, problem, fused_engine, monkeypatch):
    from kernelproof.devices.fused import executor

    executor._tile.cache_clear()
    if number % 2:  # As large arrays are walked, with several rounds in a tile.
        monkeypatch.setattr(executor, "_FEWEST_TILES", 1)
    device, fused, eager = fused_engine.device, fused_engine.executor, fused_engine.eager
    out, rng = problem.output.format, np.random.default_rng(0)
    *_, sample = SampleStream(problem, HOST, Sampling())
    for spec in problem.inputs:
        buffer = Buffer(device, spec)
        views = list(buffer.stored_parts(sample.inputs[spec.name]))
        fused.write([*(Write(part, 1) for part in buffer.surroundings), *(Write(buffer.bits, each) for each in views)])
        searches = [FindDifferent("input", buffer.bits, each) for each in views]
        searches += [FindDifferent("guard", part, 1) for part in buffer.surroundings]
        assert fused.search(searches)() == eager.search(searches)() == set()
        buffer.bits[-1, -1, -1] ^= 1
        assert fused.search(searches)() == {"input"}
        buffer.surroundings[-1][-1, -1, -1] ^= 1
        assert fused.search(searches)() == {"input", "guard"}

    (answer,) = sample.answers["out"]
    cells, bits = (answer.rows[:, :, None], answer.columns[:, None, :]), Buffer(device, problem.output).bits
    searches, verdicts = [FindOutside("wrong", bits, answer)], []
    for end in (answer.content.low, answer.content.high):
        bits[...] = device.upload(out.encode(end[cells]))
        for step in (1, -1, 1 << 8 * out.itemsize - 2):
            place = tuple(rng.integers(problem.output.folded_shape))
            bits[place] += step
            verdicts.append(eager.search(searches)())
            assert fused.search(searches)() == verdicts[-1]
            bits[place] -= step
    assert any(verdicts)


def test_a_map_whose_columns_run_on_in_part_is_followed(fused_engine):
    runs = [range(8, 16), range(3, 11), [*range(7), 15], [8, 10, 9, *range(11, 16)]]
    columns, table = np.concatenate(runs, dtype=np.int32)[None], np.arange(48, dtype=np.int16).reshape(3, 16)
    bits = fused_engine.device.upload(np.zeros((1, 3, 32), np.int16))
    fused_engine.executor.write([Write(bits, GatherView(ORIGIN, (1, 3, 32), None, columns, Table(table)))])
    assert np.array_equal(fused_engine.device.download(bits)[0], table[:, columns[0]])


@elementwise
def _decoded(xp, bits, *, fmt):
    return xp.decode(bits, fmt)


@pytest.mark.parametrize("fmt", dict.fromkeys(FORMATS.values()), ids=str)
@pytest.mark.slow
def test_rounding_and_reading_back_are_numpys_at_and_beside_every_tie(fmt, fused_engine):
    codes = np.arange(1 << min(fmt.bits, 16)) << max(fmt.bits - 16, 0)
    codes = codes.astype(fmt.bits_dtype)
    with np.errstate(all="ignore"):
        values = fmt.decode(codes)
        ties = values / 2 + fmt.decode(codes + 1) / 2
        probes = np.r_[values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), 1e300, -1e300, 1e-300]
        due = fmt.round(probes)
    for xp in (fused_engine.xp, fused_engine.device.xp):
        np.testing.assert_array_equal(xp.to_numpy(_decoded(xp, xp.asarray(codes), fmt=fmt)), values)
        np.testing.assert_array_equal(fmt.decode(xp.to_numpy(to_bits(xp, xp.asarray(probes), fmt=fmt))), due)


def with_a_faulty(engine, part):
    """A copy of an engine, with a fault such as a new chip or its compiler may have."""
    if part == "executor":

        class Blind:
            write = engine.executor.write

            def search(self, tasks):
                return set

        return replace(engine, executor=Blind())
    xp = object.__new__(type(engine.xp))
    vars(xp).update(vars(engine.xp), matmul=lambda x, y: x @ y * (1 + 1e-6))
    return replace(engine, xp=xp)


@pytest.mark.parametrize("part", ["executor", "product"])
def test_a_device_that_gets_our_own_work_wrong_judges_no_kernel(part, fused_engine, monkeypatch):
    faulty = with_a_faulty(fused_engine, part)
    monkeypatch.setattr("kernelproof.verify.check.engine_for", lambda device, on_host: faulty)
    with pytest.raises(SetupError, match=r"cannot be trusted.*--compare host"):
        kernelproof.check(product, LINE, device=faulty.device.name, arrays="torch")


def test_the_host_has_the_last_word_on_a_failing_value(fused_check, fused_engine, monkeypatch):
    assert fused_check(product, LINE)
    monkeypatch.setattr(fused_engine.xp, "matmul", lambda x, y: 2 * (x @ y))
    try:
        verdict = fused_check(product, LINE, seed=1)
        assert (verdict.passed, "the reference on the CPU shows" in verdict.note) == (True, True)
    finally:
        table_cache.clear()


def test_without_its_compiler_a_gpu_takes_the_slow_path_and_says_why(fused_engine, monkeypatch):
    device = fused_engine.device
    engine = Engine(
        device, device.xp, fused_engine.eager, fused_engine.eager, lambda: Stressor(device), "it has no compiler"
    )
    if device.is_gpu:
        monkeypatch.setattr("torch.version.cuda", "99.0")
        engine = engine_for.__wrapped__(device)
        assert "libnvrtc.so.99 cannot be loaded" in engine.slow_path
    monkeypatch.setattr("kernelproof.verify.check.engine_for", lambda device, on_host: engine)
    verdict = kernelproof.check(product, LINE, device=device.name, arrays="torch")
    assert verdict.passed
    assert f"this check took the slow path: {engine.slow_path}" in verdict.note
    assert kernelproof.check(lambda a, b: product(a[:, 1:], b[1:]), LINE, device=device.name, arrays="torch").wrong
