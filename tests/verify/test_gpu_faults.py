"""The faults that exist only on a GPU. These need one, and skip without."""

import json
import subprocess
import sys

import pytest

import kernelproof
from kernelproof import check

torch = pytest.importorskip("torch")
define = kernelproof.define
pytestmark = pytest.mark.gpu
LINE = "matmul:m=256,n=256,k=256,dtype=f16"


def on_stream(stream, *, waits=False):
    def kernel(a, b):
        if waits:
            stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            found = (a.float() @ b.float()).half()
        torch.cuda.current_stream().wait_stream(stream)
        return found

    return kernel


def test_selftest_catches_each_with_its_cause_and_passes_its_twin(cli):
    done = cli("selftest", "--device", "cuda", "--json")
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert [row for row in rows if row["verdicts"]["kernelproof"] not in ("caught", "passes")] == []
    assert (len(rows), done.returncode) == (24, 0)


FIRST_CHECK = f"""
import kernelproof, torch

def kernel(a, b):
    with torch.cuda.stream(torch.cuda.default_stream()):
        found = (a.float() @ b.float()).half()
    torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
    return found

print(kernelproof.check(kernel, "{LINE}", device="cuda"))
"""


def test_the_first_check_of_a_process_finds_a_wrong_stream():
    """In that check, kernels are loaded during the hold, and the driver then puts all streams in order."""
    done = subprocess.run([sys.executable, "-c", FIRST_CHECK], capture_output=True, text=True, check=True)
    assert "declare stream=default" in done.stdout


def test_stream_default_allows_that_stream_and_no_other():
    default, side = on_stream(torch.cuda.default_stream()), on_stream(torch.cuda.Stream())
    assert "declare stream=default" in check(default, LINE, device="cuda").cause
    assert check(default, f"{LINE},stream=default", device="cuda")
    assert "starts on another stream" in check(side, f"{LINE},stream=default", device="cuda").cause
    assert check(on_stream(torch.cuda.Stream(), waits=True), f"{LINE},stream=default", device="cuda")


@pytest.mark.parametrize("mode", [{}, {"compare": "host"}], ids=str)
def test_a_defined_kernel_gets_another_stream_too(mode):
    def doubled(x):
        with torch.cuda.stream(torch.cuda.default_stream()):
            return 2 * x

    problem = define(lambda x: 2 * x, inputs={"x": "f32[64,64] -1..1"})
    assert "does not wait for the current stream" in check(doubled, problem, device="cuda", **mode).cause
    assert check(doubled, problem.at(stream="default"), device="cuda", **mode)


def test_a_kernel_that_waits_for_the_device_passes():
    def kernel(a, b):
        torch.cuda.synchronize()
        return (a.float() @ b.float()).half().cpu().cuda()

    assert check(kernel, LINE, device="cuda", repeat=5)


@pytest.mark.parametrize("count", [1, 1000, 300_000, 5_000_000, 100_000_000])
def test_scratch_memory_of_any_size_is_dirty(count):
    def kernel(a, b, out):
        scratch = torch.empty(count, device="cuda")
        out.copy_(a.float() @ b.float() + scratch[-1])
        scratch.zero_()

    assert "scratch memory" in check(kernel, LINE, device="cuda").cause


def test_the_callers_stream_and_random_numbers_survive_a_capture_that_fails():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        verdict = check(lambda a, b: (a.float() @ b.float()).half().cpu().cuda(), LINE, device="cuda", require="graph")
        assert torch.cuda.current_stream() == stream
    assert verdict.cause.startswith("it cannot be captured")
    assert torch.randn(9, device="cuda").isfinite().all()
    torch.cuda.empty_cache()
    assert check(lambda a, b: (a.float() @ b.float()).half(), LINE, device="cuda", require="graph")


@pytest.mark.parametrize(
    "line", ["layer_norm:rows=70,cols=512,dtype=bf16,backward=1", "attention:batch=2,heads=2,len=128,dim=64,dtype=f16"]
)
def test_torchs_layers_replay_in_graphs_and_keep_their_bounds(line, cli):
    done = cli("run", line, "--backend", "torch", "--require", "graph,bounds")
    assert done.returncode == 0, done.stdout
