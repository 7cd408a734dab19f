"""The stream of a check's samples."""

import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from kernelproof.devices.numpy_arrays import HOST
from kernelproof.ops import parse_problem
from kernelproof.ops.sample import Sampling
from kernelproof.verify.sample_stream import SampleStream


@pytest.mark.parametrize("goes_on", [True, False])
def test_a_sample_that_runs_out_of_memory_ahead_of_its_turn_frees_its_tables_at_once(goes_on):
    real, tables = parse_problem("matmul:m=2,n=2,k=2"), []

    def samples(*_):
        yield next(iter(real.op.samples(real, HOST, Sampling())))
        table = np.zeros(8)
        tables.append(weakref.ref(table))
        raise MemoryError

    gc.disable()
    try:
        problem = SimpleNamespace(op=SimpleNamespace(samples=samples))
        stream = SampleStream(problem, SimpleNamespace(is_gpu=True), Sampling())
        turns = iter(stream)
        next(turns)
        stream.prepare_next()
        if goes_on:
            with pytest.raises(MemoryError):
                next(turns)
        assert [table() for table in tables] == [None]
    finally:
        gc.enable()
