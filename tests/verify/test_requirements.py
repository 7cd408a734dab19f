"""What `require` adds to a check, and the call that refills the same arrays. Graphs are in test_gpu_faults.py."""

import itertools
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

from kernelproof import InputError, Unsupported, check
from kernelproof.ops import parse_problem
from kernelproof.ops.variant import Variant

LINE = "matmul:m=40,n=24,k=256,dtype=bf16"
OVERREADING = """
import numpy as np

def reading(step):
    def kernel(a, b):
        np.lib.stride_tricks.as_strided(b[-1 if step > 0 else 0, -1 if step > 0 else 0:], (2,), (4 * step,)).copy()
        return a @ b
    return kernel

after, before, within = reading(1), reading(-1), reading(0)
"""
DROPS_THE_CARRY = """
import ctypes
import numpy as np

def matmul(a, b):
    high, low = divmod(b.ctypes.data, 2**32)
    values = [ctypes.c_float.from_address(high * 2**32 + (low + 4 * index) % 2**32).value for index in range(b.size)]
    return a @ np.array(values, "f4").reshape(b.shape)
"""


def in_order(a, b, order):
    """Adds one term after another, so that no other size has a say in the order."""
    total = np.zeros((*a.shape[:-1], b.shape[-1]), np.float32)
    for k in order:
        total += a[..., k, None].astype(np.float32) * b[..., k, None, :].astype(np.float32)
    return total.astype(bfloat16)


def forwards(a, b):
    return in_order(a, b, range(a.shape[-1]))


def backwards(a, b):
    return in_order(a, b, reversed(range(a.shape[-1])))


@pytest.mark.parametrize("seed", range(3))
def test_another_order_of_a_sum_shows_even_in_bf16(seed):
    turns = itertools.cycle((forwards, forwards, backwards))
    assert "meets deterministic" in check(forwards, LINE, require=["deterministic"], seed=seed).reason
    assert check(lambda a, b: next(turns)(a, b), LINE, seed=seed)
    verdict = check(lambda a, b: next(turns)(a, b), LINE, require=["deterministic"], seed=seed)
    assert verdict.cause.startswith("it is not deterministic")
    assert verdict.reproducer.endswith('require="deterministic")')


def by_size(a, b):
    return (backwards if a.shape[-2] <= 4 else forwards)(a, b)


def by_place(a, b):
    return np.where(np.arange(a.shape[-2])[:, None] % 8 == 7, backwards(a, b), forwards(a, b))


@pytest.mark.parametrize("keys", ["", ",batch=3,layout=tn", ",batch=2,view_b=broadcast_batch"])
@pytest.mark.parametrize("kernel", [by_size, by_place])
def test_a_sum_that_depends_on_the_batch_is_found(kernel, keys):
    line = LINE.replace("256", "64") + keys
    assert check(forwards, line, require="batch-invariant")
    assert check(kernel, line)
    assert check(kernel, line, require="batch-invariant").cause.startswith("it is not batch-invariant")


@pytest.mark.parametrize(
    "line",
    [
        "matmul:m=5,n=3,k=1,beta=2,c=inplace,bias=f32,bias_axis=m",
        "matmul:m=130,n=3,k=1,dtype=f8e4m3,out=f32,scale=128x128",
        "layer_norm:rows=5,cols=9,backward=1",
        "group_norm:n=3,c=4,size=5,groups=2,layout=nhwc",
        "conv:n=3,c=1,k=2,size=4x4,filter=1",
        "attention:batch=3,heads=2,len=5,dim=4,mask=bool,mask_axes=bk",
    ],
)
@pytest.mark.slow
def test_every_operation_can_meet_the_requirements(line, cli):
    done = cli("run", line, "--backend", "numpy", "--require", "batch-invariant,deterministic,bounds")
    assert done.returncode == 0, done.stdout


@pytest.mark.torch
def test_a_defined_problem_is_batch_invariant_along_its_first_free_size():
    pytest.importorskip("torch")
    from kernelproof import define

    def running(x):
        return x.float().cumsum(1)[:, -1].to(x.dtype)

    def tuned(x):
        parts = x.float().chunk(8 if len(x) < 8 else 1, 1)
        return sum(part.sum(1) for part in parts).to(x.dtype)

    problem = define(running, inputs={"x": "f32[rows,512] finite"}, sizes={"rows": 40}, free=["rows"])
    assert check(running, problem, require=["batch-invariant", "deterministic", "bounds"])
    assert "between rows=40 and rows=" in check(tuned, problem, require=["batch-invariant"]).reason


@pytest.mark.parametrize(
    ("line", "require", "message"),
    [
        (LINE, "determinstic", "unknown requirement 'determinstic'"),
        (LINE, "graph", "only a GPU has graphs"),
        (LINE, "bounds no-bounds", "keep one"),
        ("matmul:m=1,n=8,k=8", "batch-invariant", "make m 2 or more"),
        ("batch_norm:n=2,c=4,size=8", "batch-invariant", "no batch whose entries are independent"),
    ],
)
def test_a_requirement_that_cannot_be_checked_is_an_error(line, require, message):
    with pytest.raises(InputError, match=message):
        check(forwards, parse_problem(line), require=[require])


def test_a_read_at_an_unmapped_page_ends_a_process_on_the_cpu():
    lines = [f"print(check({name}, 'matmul:m=8,n=8,k=8', require={wanted}).outcome, flush=True)"
             for name, wanted in (("after", []), ("within", ["bounds"]), ("after", ["bounds"]))]  # fmt: skip
    script = "\n".join([OVERREADING, "from kernelproof import check", *lines])
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (done.stdout.split(), done.returncode) == (["passed", "passed"], -signal.SIGSEGV)


@pytest.mark.parametrize(
    ("name", "flags", "reason"),
    [
        ("after", [], "it reads past the end of an operand"),
        ("before", ["--require", "bounds"], "it reads before the start of b"),
        ("after", ["--require", "no-bounds"], None),
    ],
)
def test_a_run_checks_bounds_and_says_what_a_crash_means(name, flags, reason, cli, tmp_path):
    (tmp_path / "kernels.py").write_text(OVERREADING)
    backend = f"{tmp_path}/kernels.py:{name}"
    done = cli(
        "run", "matmul:m=8,n=8,k=8", "--backend", backend, "--arrays", "numpy", "--triage", "0", "--json", *flags
    )
    assert done.returncode == (1 if reason else 0)
    assert reason is None or reason in json.dumps(done.stdout)


@pytest.mark.parametrize("keys", ["m=40,n=24,k=256,dtype=bf16", "m=3,n=3,k=5,offset_a=1001,beta=2,c=inplace"])
def test_each_operand_in_turn_lies_across_a_multiple_of_4_gib(keys):
    crossed = []

    def kernel(a, b, out, c=None, beta=0):
        for name, array in {"a": a, "b": b, "out": out}.items():
            if array.ctypes.data >> 32 != (array.ctypes.data + array.nbytes - 1) >> 32:
                crossed.append(name)
        out[...] = a.astype("f4") @ b.astype("f4") + (beta * c if beta else 0)

    assert check(kernel, f"matmul:{keys}", require=["address-carry", "bounds"])
    assert crossed[-3:] == ["a", "b", "out"]


def test_a_dropped_carry_is_named(cli, tmp_path):
    (tmp_path / "kernels.py").write_text(DROPS_THE_CARRY)
    flags = ["--backend", f"{tmp_path}/kernels.py:matmul", "--arrays", "numpy", "--triage", "0"]
    done = cli("run", "matmul:m=8,n=8,k=8", *flags, "--require", "address-carry")
    assert done.returncode == 1
    assert "drops the carry into the high half of an address, within b" in " ".join(done.stdout.split())


def test_a_cache_that_goes_by_the_identity_of_an_array_is_named():
    packed = {}

    def kernel(a, b):
        return a @ packed.setdefault(id(b), (b, b.copy()))[1]

    assert "the tensor's values have changed" in check(kernel, "matmul:m=20,n=20,k=20").cause


def test_a_kernel_may_change_the_shape_of_what_it_is_given():
    def kernel(a, b):
        found = a @ b
        a.shape = (-1,)
        return found

    assert check(kernel, "matmul:m=20,n=20,k=20")


def test_a_cache_that_heeds_torchs_version_counter_is_right(fused_check):
    packed = {}

    def kernel(a, b):
        return a @ packed.setdefault((id(b), b._version), (b, b.clone()))[1]

    assert fused_check(kernel, "matmul:m=20,n=20,k=20")


def test_a_kernel_that_refuses_a_requirements_calls_keeps_its_failures():
    def only_whole(a, b):
        if len(a) != 40:
            raise Unsupported("m is 40")
        return forwards(a, b)

    both = Variant(only_whole, discover=lambda most: ("right", [Variant(lambda a, b: -forwards(a, b), "wrong")]))
    assert check(both, LINE, require="batch-invariant").reason.startswith("with wrong")
    assert check(only_whole, LINE, require="batch-invariant").outcome == "unsupported"


def test_an_error_on_a_shorter_batch_names_its_length():
    verdict = check(lambda a, b: forwards(a, b) if len(a) != 8 else 1 / 0, LINE, require="batch-invariant")
    assert verdict.reason.startswith("with m=8, the kernel raised ZeroDivisionError")


def test_another_order_of_a_sum_of_squares_shows():
    rng = np.random.default_rng(0)

    def rms_norm(x, weight, eps):
        wide = x.astype("f4")
        squares = np.square(wide)[:, rng.permutation(x.shape[1])].reshape(len(x), 32, -1).sum(1).sum(1, keepdims=True)
        return (wide / np.sqrt(squares / x.shape[1] + np.float32(eps)) * weight.astype("f4")).astype(x.dtype)

    line = "rms_norm:rows=128,cols=2048,dtype=bf16"
    assert check(rms_norm, line)
    assert "not deterministic" in check(rms_norm, line, require="deterministic").cause


@pytest.mark.torch
@pytest.mark.parametrize("domain", ["-1..1", "positive", "3..4"])
def test_a_defined_input_stays_in_its_domain(domain):
    torch = pytest.importorskip("torch")
    from kernelproof import define

    def summed(x):
        low, high = {"-1..1": (-1, 1), "positive": (0, torch.inf), "3..4": (3, 4)}[domain]
        assert not ((x < low) | (x > high)).any()
        return sum(x.reshape(len(x), 10, 30).double().sum(2).float().unbind(1))

    problem = define(
        lambda x: x.float().sum(1), inputs={"x": f"f32[rows,300] {domain}"}, sizes={"rows": 9}, free=["rows"]
    )
    assert check(summed, problem.at(view="broadcast"), require=["batch-invariant"])
    shuffled = check(lambda x: summed(x[:, torch.randperm(300)]), problem, require=["deterministic"])
    assert "not deterministic" in shuffled.cause
