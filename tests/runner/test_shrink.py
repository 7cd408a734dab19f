"""`shrink`, and the scripts that it writes."""

import json
import subprocess
import sys
import types

import pytest

from kernelproof.ops import parse_problem
from kernelproof.plan import simpler
from kernelproof.verify.bound_backend import BoundBackend
from kernelproof.verify.options import Options
from kernelproof.verify.scripts import write_script

pytestmark = pytest.mark.slow

KERNELS = """
import os, time
import numpy as np
from numpy.lib.stride_tricks import as_strided

def right(a, b, out, **_):
    out[...] = a.astype("f4") @ b.astype("f4")

def loses_the_tail(a, b, out, **_):
    k = len(b) // 32 * 32 if len(a) > 70 and len(b) > 32 and b.strides[0] < b.strides[1] else len(b)
    right(a[:, :k], b[:k], out)

def loses_sparse_terms(a, b, out, sparse=None):
    right(a, b, out) if sparse is None or len(b) <= 40 else out.fill(1000)

def skips_empty_groups(a, b, out, offsets=None):
    if offsets is None:
        return right(a, b, out)
    groups = [slice(start, end) for start, end in zip([0, *offsets], offsets) if end > start]
    for rows, matrix in zip(groups, b):
        right(a[rows], matrix, out[rows])

def crashes(a, b, out):
    os.abort() if len(a) > 2 else right(a, b, out)

def hangs(a, b, out):
    time.sleep(600) if len(a) > 1 else right(a, b, out)

def raises(a, b, out):
    assert len(b) < 9, f"k is {len(b)}"
    right(a, b, out)

def too_small(a, b):
    return (a @ b)[:1]

def overruns(a, b, out):
    right(a, b, out)
    as_strided(out[-1], (out.shape[1] + 1,))[-1] = 0
"""
ALONE = "import runpy, sys; sys.modules['kernelproof'] = None; runpy.run_path(sys.argv[1], run_name='__main__')"


def run_alone(script):
    return subprocess.run([sys.executable, "-c", ALONE, script], capture_output=True, text=True, check=False)


@pytest.fixture
def shrink(cli, tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    return lambda kernel, keys, *flags: cli(
        "shrink", f"matmul:{keys}", "--backend", f"k.py:{kernel}", "--device", "cpu", "--json", *flags
    )


def test_it_finds_the_smallest_problem_and_what_matters(shrink, tmp_path):
    found = json.loads(shrink("loses_the_tail", "m=999,n=333,k=1000,dtype=bf16,layout=nt,ldd=+8,offset_a=1").stdout)
    assert found["problem"] == "matmul:m=71,n=1,k=33,dtype=f32,layout=nt"
    assert found["matters"] == {
        "m=71": "passes with 70; fails too with 256",
        "k=33": "passes with 32, 256",
        "layout=nt": "passes with nn",
    }
    assert found["irrelevant"] == ["offset_a=1", "ldd=341", "n", "dtype"]
    done = run_alone(tmp_path / "repro.py")
    assert (done.returncode, found["script_shows_it"]) == (1, True)
    assert "71 of 71 values of out are wrong" in done.stdout

    (tmp_path / "k.py").write_text(KERNELS + "loses_the_tail = right")
    assert run_alone(tmp_path / "repro.py").returncode == 0


@pytest.mark.parametrize(
    ("kernel", "keys", "smallest", "sign"),
    [
        ("crashes", "m=4,n=1,k=1", "m=3,n=1,k=1", "the script ended with signal SIGABRT"),
        ("raises", "m=5,n=5,k=99", "m=1,n=1,k=9", "AssertionError: k is 9"),
        ("too_small", "m=5,n=1,k=1", "m=2,n=1,k=1", "should have ((2, 1), 'float32')"),
        ("overruns", "m=5,n=5,k=5", "m=1,n=1,k=1", "1 elements in or around out were overwritten"),
    ],
)
def test_it_shrinks_other_faults_than_wrong_values(shrink, kernel, keys, smallest, sign):
    found = json.loads(shrink(kernel, keys).stdout)
    assert (found["problem"], found["script_shows_it"]) == (f"matmul:{smallest},dtype=f32", True)
    assert sign in found["script_output"]


@pytest.mark.parametrize(
    ("kernel", "keys", "matters"),
    [
        (
            "loses_sparse_terms",
            "m=1,n=1,k=200,sparse=a",
            {"k=44": "passes with 40; fails too with 256", "sparse=a": "passes with none"},
        ),
        (
            "skips_empty_groups",
            "n=4,k=8,groups=5+0+7",
            {"groups=0+1": "passes with 1+1, 1, 0, none; fails too with 0+256"},
        ),
    ],
)
def test_a_key_is_not_blamed_for_another_that_depends_on_it(shrink, kernel, keys, matters):
    assert json.loads(shrink(kernel, keys).stdout)["matters"] == matters


def test_an_unknown_key_cannot_be_kept(shrink):
    done = shrink("raises", "m=1,n=1,k=12", "--keep", "type")
    assert (done.returncode, "no such key" in done.stderr) == (2, True)


def test_a_hang_and_a_spent_budget_still_give_a_script(cold_starts, shrink):
    found = json.loads(shrink("hangs", "m=3,n=1,k=1", "--timeout", 1, "--budget", 0).stdout)
    assert (found["problem"], found["finished"], found["script_shows_it"]) == (found["given"], False, True)
    assert found["irrelevant"] == []


def test_it_refuses_a_problem_that_passes_and_overwrites_nothing(shrink, tmp_path):
    done = shrink("right", "m=3,n=3,k=3")
    assert (done.returncode, "nothing to shrink" in done.stderr) == (3, True)
    done = shrink("raises", "m=3,n=3,k=30", "--script", "k.py")
    assert (done.returncode, (tmp_path / "k.py").read_text()) == (2, KERNELS)


def test_sizes_that_divide_each_other_shrink_together():
    problem = parse_problem("conv:c=40,k=80,size=9x7,filter=3x1,groups=40")
    assert {
        "conv:n=1,c=2,k=4,size=9x7,filter=3x1,dtype=f32,groups=2",
        "conv:n=1,c=3,k=6,size=9x7,filter=3x1,dtype=f32,groups=3",
        "conv:n=1,c=40,k=80,size=9,filter=3,dtype=f32,groups=40",
    } <= set(map(str, simpler.leaps(problem)))


@pytest.mark.torch
@pytest.mark.parametrize(
    "line",
    [
        "matmul:m=9,n=7,k=33,batch=2,alpha=2,beta=-1,c=inplace,layout=tnt,view_b=broadcast_batch,ldd=+3",
        "matmul:m=9,n=7,k=33,bias=f32,act=gelu,aux=f32,amax=1",
        "matmul:m=9,n=16,k=32,dtype=f8e4m3,out=bf16,scale=row,layout=nt",
        "matmul:n=8,k=16,dtype=bf16,groups=8+0+16,layout=nt",
        "matmul:m=9,n=16,k=64,dtype=bf16,dtype_b=i4,layout=nt,scale_b=1x32,pack=1",
        "matmul:m=4200,n=4100,k=3",
        "attention:batch=2,heads=4,kv_heads=2,len=5,kv_len=19,dim=8,causal=end,layout=blhd,backward=k",
        "attention:len=5,kv_len=19,dim=8,mask=bool",
        pytest.param(
            "attention:batch=4,heads=2,len=5,kv_len=19,dim=8,causal=end,window=7,softcap=3,sinks=1,varlen=1,page=4",
            marks=pytest.mark.filterwarnings("ignore:flex_attention called without"),
        ),
        "quantize:rows=5,cols=70,dtype=bf16,out=f8e4m3,scale=mx",
        "conv:n=2,c=4,k=6,size=5x7,filter=2,stride=2,transposed=1,bias=1,layout=nhwc,backward=1",
        "layer_norm:rows=70000,cols=128,dtype=f16",
        "batch_norm:n=3,c=5,size=4x3,running=1",
    ],
)
def test_a_script_passes_torch_and_its_own_reference_agrees_with_ours(line, monkeypatch, capsys):
    """With a fault planted in the script's kernel, it prints what its own reference gives."""
    text = write_script(BoundBackend.choose("torch", "cpu", None), parse_problem(line), Options(), None)
    assert "kernelproof" not in text
    module = types.ModuleType("script")
    monkeypatch.setitem(sys.modules, "script", module)  # Dynamo imports the module of a function that it traces.
    names = vars(module)
    exec(compile(text, "script", "exec"), names)
    data = names["np"].load(names["io"].BytesIO(names["base64"].b64decode(names["DATA"])))
    assert names["main"](data) == 0
    kernel = names["kernel"]
    names["kernel"] = lambda **given: ((found := kernel(**given)).double() * 0.5).to(found.dtype)
    assert names["main"](data)
    *_, allowed, reference = capsys.readouterr().out.splitlines()
    low, high = (float(word) for word in allowed.split()[-3::2])
    assert float(reference.split()[-1]) == pytest.approx((low + high) / 2, rel=2**-7)


REPLACES_INF = """
import numpy as np

@np.errstate(all="ignore")
def kernel(x, w):
    out = np.einsum("nchw,kc->nkhw", x, w[:, :, 0, 0])
    return np.where(np.isinf(out), {}, out)
"""


def test_a_script_takes_inf_or_nan_where_the_check_takes_either(cli, tmp_path):
    (tmp_path / "k.py").write_text(REPLACES_INF.format("-out"))
    done = cli("shrink", "conv:n=2,c=3,k=4,size=3x3,filter=1", "--backend", "k.py:kernel", "--budget", 0.001)
    assert "repro.py shows the fault without kernelproof" in done.stdout
    assert "inf or nan" in done.stdout
    for replacement, code in (("out", 0), ("np.nan", 0), ("0", 1)):
        (tmp_path / "k.py").write_text(REPLACES_INF.format(replacement))
        assert run_alone(tmp_path / "repro.py").returncode == code, replacement


BY_EXAMPLE = """
import sys, torch

def kernel(x, factor=2):
    return x * factor + {error}

if sys.modules.get("kernelproof", True):
    import kernelproof

    problem = kernelproof.define(lambda x, factor=2: x * factor, example=(torch.randn(3, 5), {further}))
"""


@pytest.mark.torch
@pytest.mark.parametrize(("further", "words"), [("", "the fault without kernelproof:"), ("3", "the fault:")])
def test_an_examples_script_runs_from_any_folder_and_needs_kernelproof_only_to_bind(further, words, cli, tmp_path):
    (tmp_path / "k.py").write_text(BY_EXAMPLE.format(error=1, further=further))
    assert f"repro.py shows {words}" in cli("shrink", "k.py:problem", "--backend", "k.py:kernel").stdout
    (tmp_path / "k.py").write_text(BY_EXAMPLE.format(error=0, further=further))
    command = [sys.executable, *([] if further else ["-c", ALONE]), tmp_path / "repro.py"]
    assert subprocess.run(command, cwd=tmp_path.parent, check=False).returncode == 0
