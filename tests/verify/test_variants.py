"""What is said of each of a kernel's variants."""

import re

import numpy as np
import pytest
from support import by_id

import kernelproof
from kernelproof.devices import open_device
from kernelproof.ops import parse_problem
from kernelproof.ops.variant import Variant
from kernelproof.verify.check import check_variants
from kernelproof.verify.options import Options

LINE = "matmul:m=32,n=32,k=64,dtype=f16"
KERNELS = """
from kernelproof.ops.variant import Variant

def whole(a, b, out):
    out[...] = a.astype("f4") @ b.astype("f4")

def halves(a, b, out):
    out[...] = sum((a[:, part].astype("f4") @ b[part].astype("f4")).astype("f2") for part in (slice(32), slice(32, 64)))

def short(a, b, out):
    whole(a[:, :-1], b[:-1], out)

kernel = Variant(whole, discover=lambda most: ("whole", [Variant(halves, "halves"), Variant(short, "short")]))
"""


@pytest.mark.parametrize(
    ("known", "outcome"), [("missing", "failed"), ("bits", "failed"), ("missing, bits", "xfailed")]
)
def test_one_variants_known_fault_excuses_no_other(known, outcome, cli, tmp_path):
    (tmp_path / "k.py").write_text(KERNELS)
    (tmp_path / "rules.yaml").write_text(f"expect: [{{when: {{k: 64}}, xfail: known, symptom: [{known}]}}]")
    flags = ("--solutions", "all", "--rules", "rules.yaml", "--triage", 0, "--out", "run")
    cli("run", LINE, "--backend", "k.py:kernel", "--device", "cpu", *flags)
    result = by_id(tmp_path / "run")[LINE]
    causes = {name: re.split("[:,]", cause)[0] for name, cause in result["variants"].items()}
    assert result["outcome"] == outcome
    assert causes == {"whole": "", "halves": "only 11 bits are correct", "short": "1 term is missing"}


SLOW_KERNELS = """
import os, time
from kernelproof.ops.variant import Variant

def taking(seconds):
    def kernel(a, b, out):
        time.sleep(seconds)
        out[...] = a @ b
    return kernel

many = Variant(taking(0), discover=lambda most: ("0", [Variant(taking(0.05), str(n)) for n in range(1, 20)]))
hanging = Variant(taking(0), discover=lambda most: ("0", [Variant(taking(600), "bad")]))
aborting = Variant(taking(0), discover=lambda most: ("0", [Variant(lambda a, b, out: os.abort(), "bad")]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "outcome"), [("many", "passed"), ("hanging", "timeout"), ("aborting", "crashed")])
@pytest.mark.parametrize("command", [["run"], ["fuzz", "--count", 1]])
def test_each_variant_has_the_whole_time_limit_and_is_named_if_it_never_returns(
    command, kernel, outcome, cli, tmp_path
):
    (tmp_path / "k.py").write_text(SLOW_KERNELS)
    line = "matmul:m=16,n=16,k=16,dtype=f32,dtype_b=f32,out=f32,batch=1,alpha=1,beta=0,c=none,bias=none,act=none"
    flags = ("--backend", f"k.py:{kernel}", "--device", "cpu", "--timeout", 2, "--triage", 0, "--out", "run")
    cli(*command, line, *flags)
    (result,) = by_id(tmp_path / "run").values()
    assert result["outcome"] == outcome
    assert ("the last call was with bad" in result.get("reason", "")) == (outcome != "passed")


def test_variants_that_a_lost_device_cut_short_are_not_called_right(monkeypatch):
    def losing(a, b, out):
        monkeypatch.setattr(open_device(), "fault", lambda: RuntimeError("lost"))
        raise RuntimeError

    def right(a, b, out):
        np.matmul(a, b, out=out)

    others = [Variant(losing, "losing"), Variant(right, "never called")]
    text = str(kernelproof.check(Variant(right, discover=lambda most: ("first", others)), "matmul:m=8,n=8,k=8"))
    assert ("with losing, the kernel raised RuntimeError: lost" in text, "right:" in text) == (True, False)


@pytest.mark.triton
def test_a_fault_in_the_call_that_imports_triton_counts(cli, tmp_path):
    (tmp_path / "k.py").write_text(
        "import sys\ndef kernel(a, b, out):\n    out[...] = a @ b + ('triton' not in sys.modules)\n    import triton\n"
    )
    assert (
        cli("run", "matmul:m=8,n=8,k=8", "--backend", "k.py:kernel", "--device", "cpu", "--triage", 0).returncode == 1
    )


def test_a_kernel_that_wants_tensors_is_told_how():
    assert 'arrays="torch"' in kernelproof.check(lambda a, b: a.stride(), LINE).cause


def test_a_verdict_over_dozens_of_configs_is_short_and_says_what_the_wrong_ones_share():
    def config(tile, warps):
        @np.errstate(all="ignore")
        def kernel(a, b, out):
            out[...] = a[:, :tile].astype("f4") @ b[:tile].astype("f4")

        return Variant(kernel, f"gemm(TILE={tile},num_warps={warps})")

    first, *others = (config(tile, warps) for tile in (64, 48) for warps in range(1, 21))
    verdict = kernelproof.check(Variant(first.kernel, discover=lambda most: (first.name, others)), LINE)
    lines = [line for line in str(verdict).splitlines() if "wrong: " in line or "right: " in line]
    assert len(lines) == 10
    assert lines[4].endswith("wrong: and 16 more; all of them, and no right one, have TILE=48")


def test_every_call_follows_the_name_of_its_variant_once_that_is_known():
    announced, calls = [], []

    def kernel(name):
        def call(a, b, out):
            calls.append((name, announced[-1]))
            out[...] = (a.astype("f2") @ b.astype("f2")).astype("f4")

        return call

    first = Variant(kernel("first"), discover=lambda most: ("first", [Variant(kernel("second"), "second")]))
    problem = parse_problem("matmul:m=16,n=16,k=64,dtype=f32")
    assert not check_variants(first, problem, open_device(), Options(), advance=announced.append)
    assert announced.count("") > 1  # The search for a cause has checked the kernel again.
    assert set(calls) == {("first", ""), ("first", "first"), ("second", "second")}
