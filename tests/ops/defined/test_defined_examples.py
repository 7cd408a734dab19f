"""The Triton kernels of examples/defined pass, and each fault that is planted in their source is caught."""

import json
import shlex
import subprocess
import sys

import pytest
from support import EXAMPLES, by_id, why_no_gpu

import kernelproof
from kernelproof.config.python_file import import_file

pytestmark = [
    pytest.mark.slow,
    pytest.mark.triton,
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]  # The interpreter is NumPy.
DEVICE = "cpu" if why_no_gpu() else "cuda"
SIZES = {
    "swiglu": {"rows": 2, "cols": 1025},
    "softmax": {"rows": 3, "cols": 1025},
    "rope": {"tokens": 2, "heads": 9, "half": 5},
    "cross_entropy": {"rows": 16, "vocab": 33},
}
LOAD = (".to(tl.float32)", ".to(tl.bfloat16).to(tl.float32)")
STRIDE = ("col * steps[1]", "col")
FAULTS = {  # The text to replace and its replacement, then keys of the problem, and what the verdict says.
    "swiglu": {
        "tail": (("inside = col < cols", "inside = col < cols // BLOCK * BLOCK"), {}, "col 1024"),
        "one": (("a * (g * sigmoid)", "a * (g * sigmoid) + (row * cols + col == 1500)"), {}, "1 of 2,050 values"),
        "bf16": (LOAD, {"dtype": "f32"}, "accuracy pass"),
        "stride": (STRIDE, {"view": "stepped"}, "accuracy pass"),
    },
    "softmax": {
        "tail": (
            (
                "total = tl.sum(sums)",
                "total = tl.sum(sums) - tl.exp(load(x, x_steps, row, cols - 1, cols, 0.0) - peak)",
            ),
            {},
            "are wrong",
        ),
        "one": (
            ("(dx + row * cols + col, slope,", "(dx + row * cols + col, slope + 0.01 * (row * cols + col == 7),"),
            {},
            "1 of 3,075 values of dx",
        ),
        "maximum": (("peak = tl.max(largest)", "peak = 0.0"), {}, "(large values)"),
        "bf16": (LOAD, {"dtype": "f32"}, "accuracy pass"),
        "stride": (STRIDE, {"view": "transposed"}, "accuracy pass"),
    },
    "rope": {
        "tail": (
            ("tl.cdiv(heads, HEADS)\n", "tl.cdiv(heads, HEADS)\n    heads = heads // HEADS * HEADS\n"),
            {},
            "head 8",
        ),
        "one": (("a * c - b * s,", "a * c - b * s + (token + head + col == 0),"), {}, "1 of 180 values of q"),
        "bf16": (LOAD, {"dtype": "f32"}, "accuracy pass"),
        "stride": (("token * sin_steps[0]", "token * cos_steps[0]"), {"view": "padded"}, "accuracy pass"),
    },
    "cross_entropy": {
        "tail": (
            (
                "sums += tl.exp(load(logits, steps, row, start + lanes, vocab)",
                "sums += tl.exp(load(logits, steps, row, start + lanes, vocab // 32 * 32)",
            ),
            {},
            "are wrong",
        ),
        "one": (("scale * tl.where(", "(row + col == 0) + scale * tl.where("), {}, "1 of 528 values of dlogits"),
        "maximum": (("peak = tl.max(largest)", "peak = 0.0"), {}, "(large values)"),
        "bf16": (LOAD, {"dtype": "f32"}, "accuracy pass"),
        "stride": (STRIDE, {"view": "transposed"}, "accuracy pass"),
    },
}


def example(name, folder=None, fault=None):
    """Its kernel and its problem."""
    path = EXAMPLES / f"defined/{name}.py"
    if fault:
        text = path.read_text()
        assert fault[0] in text
        (path := folder / path.name).write_text(text.replace(*fault))
    module = import_file(str(path))
    return getattr(module, f"triton_{name}"), getattr(module, name)


@pytest.mark.parametrize(("dtype", "view"), [("f32", "stepped"), ("f16", "transposed"), ("bf16", "padded")])
@pytest.mark.parametrize("name", SIZES)
def test_it_passes(name, dtype, view):
    kernel, problem = example(name)
    kernelproof.assert_correct(kernel, problem.at(**SIZES[name], dtype=dtype, view=view), device=DEVICE)


@pytest.mark.parametrize(("name", "kind"), [(name, kind) for name in FAULTS for kind in FAULTS[name]])
def test_a_planted_fault_is_caught(name, kind, tmp_path):
    fault, keys, said = FAULTS[name][kind]
    kernel, problem = example(name, tmp_path, fault)
    verdict = kernelproof.check(kernel, problem.at(**SIZES[name], **keys), device=DEVICE)
    assert (verdict.wrong > 0, said in str(verdict)) == (True, True), verdict


SERVING = {
    "paged_decode": {"seqs": 2, "heads": 1, "group": 1, "dim": 8, "pages": 9000, "page": 4, "blocks": 3},
    "cache_write": {"slots": 9000, "tokens": 5, "heads": 2, "dim": 5},
    "experts": {"tokens": 2, "hidden": 8, "inner": 8, "count": 16, "top": 2},
}
SERVING_FAULTS = {
    "a read past the length": (
        "paged_decode",
        ("values + places, live[", "values + places, (slot < page)["),
        "no output depends on",
    ),
    "a dropped newest token": ("paged_decode", ("slot < length)", "slot < tl.maximum(length - 1, 1))"), "are wrong"),
    "a wrong expert": ("experts", ("tl.load(chosen + pair)", "tl.minimum(tl.load(chosen + pair), 14)"), "are wrong"),
    "padding is written": ("cache_write", ("tl.where(slot >= 0, width, 0)", "width"), "out of bounds"),
    # A pool past 2^31 takes gigabytes, so here the offset has 16 bits.
    "a narrow offset": ("cache_write", ("slot.to(tl.int64) * width", "(slot * width) & 0xFFFF"), "of cache are wrong"),
}


@pytest.mark.parametrize("name", SERVING)
def test_a_serving_kernel_passes(name):
    kernel, problem = example(name)
    kernelproof.assert_correct(kernel, problem.at(**SERVING[name]), device=DEVICE)


@pytest.mark.parametrize("kind", SERVING_FAULTS)
def test_a_serving_fault_is_caught(kind, tmp_path):
    name, fault, said = SERVING_FAULTS[kind]
    kernel, problem = example(name, tmp_path, fault)
    verdict = kernelproof.check(kernel, problem.at(**SERVING[name]), device=DEVICE)
    assert (verdict.passed, said in str(verdict)) == (False, True), verdict


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("paged_decode", ("block).to(tl.int64)", "block)")),
        ("cache_write", ("slot.to(tl.int64)", "slot")),
        *(SERVING_FAULTS[kind][:2] for kind in ("a read past the length", "a dropped newest token")),
        ("experts", ("tl.load(chosen + pair)", "tl.minimum(tl.load(chosen + pair), 126)")),
    ],
)
def test_a_serving_fault_is_caught_at_the_real_size(name, fault, tmp_path, cli):
    example(name, tmp_path, fault)
    done = cli("run", f"{name}.py:{name}", "--backend", f"{name}.py:triton_{name}", "--triage", "0")
    assert (done.returncode, "wrong" in done.stdout or "illegal memory access" in done.stdout) == (1, True), done.stdout


@pytest.mark.gpu
def test_their_own_tests_pass():
    subprocess.run([sys.executable, "-m", "pytest", "-q", EXAMPLES / "defined"], check=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SIZES)
def test_an_index_that_overflows_is_caught(name, tmp_path, cli):
    """In a process of its own, since it may be an illegal access."""
    _, problem = example(name, tmp_path, (".to(tl.int64)", ""))
    case = next(case for case in problem.edges(views=()) if max(each.size for each in case.outputs) > 2**31)
    done = cli("run", f"{name}.py:{case}", "--backend", f"{name}.py:triton_{name}", "--triage", "0")
    assert done.returncode == 1
    assert "2^31 elements" in done.stdout or "illegal memory access" in done.stdout, done.stdout


TUNED = """
import kernelproof, torch, triton, triton.language as tl

@triton.autotune([triton.Config({"BLOCK": block}) for block in (64, 32)], key=["n"])
@triton.jit
def double_kernel(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, at < n) * tl.where((BLOCK == 32) & (at > 40), 3, 2), at < n)

def kernel(x, out):
    double_kernel[lambda config: (triton.cdiv(len(x), config["BLOCK"]),)](x, out, len(x))

double = kernelproof.define(lambda x: 2 * x, inputs={"x": "f32[N] -1..1"}, sizes={"N": 100}, free=["N"])
"""


def test_a_wrong_config_is_named_and_its_command_shows_it_again(tmp_path, cli):
    (tmp_path / "k.py").write_text(TUNED)
    module = import_file(str(tmp_path / "k.py"))
    verdict = kernelproof.check(module.kernel, module.double, device=DEVICE)
    assert verdict.reason.startswith("with double_kernel(BLOCK=32")
    again = cli(*shlex.split(verdict.reproducer)[1:], "k.py:double:N=41", "--triage", "0", "--out", "o")
    assert (again.returncode, verdict.reason in again.stdout) == (1, True)
    assert "the bound is estimated; 9 of 10" in by_id(tmp_path / "o")["k.py:double:N=41,dtype=f32"]["reason"]


SHRINKS = """
import kernelproof, torch

def reference(x, w):
    return x.mul_(2) * w

def kernel(x, w):
    return x.mul_(2) * torch.cat([w[:8], w[8:].detach()])

problem = kernelproof.define(
    reference, inputs={"x": "f32[rows,cols] -1..1", "w": "f32[cols] -1..1"}, sizes={"rows": 70, "cols": 20},
    free=["rows"], mutates="x", backward=True,
)
"""


def test_it_shrinks_to_a_script(tmp_path, cli):
    (tmp_path / "k.py").write_text(SHRINKS)
    found = json.loads(cli("shrink", "k.py:problem:view=padded", "--backend", "k.py:kernel", "--json").stdout)
    assert found["problem"] == "k.py:problem:rows=1,cols=9,dtype=f32,backward=1"
    assert (found["matters"]["backward=1"], found["script_shows_it"]) == ("passes with 0", True)
    assert "1 of 9 values of dw are wrong" in found["script_output"]
    (tmp_path / "k.py").write_text(SHRINKS.replace(".detach()", ""))
    assert subprocess.run([sys.executable, "repro.py"], cwd=tmp_path, check=False).returncode == 0


def test_the_command_line_needs_a_kernel_and_has_the_edges(tmp_path, cli):
    (tmp_path / "k.py").write_text(SHRINKS)
    alone = cli("run", "k.py:problem")
    assert (alone.returncode, "give --backend FILE.py:FUNC" in alone.stderr) == (2, True)
    with pytest.raises(kernelproof.InputError, match="unknown defined problem 'kernel'"):
        kernelproof.problems(f"{tmp_path}/k.py:kernel")
    assert cli("run", "k.py:problem:edges", "-k", "view", "--backend", "torch", "--out", "o").returncode == 0
    assert len(by_id(tmp_path / "o")) == 10
