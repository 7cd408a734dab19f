"""These need a GPU, and skip without one."""

import json

import pytest
from support import not_passed

import kernelproof
from kernelproof import check
from kernelproof.devices import open_device

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu
PAST_2_32 = "matmul:m=65537,n=65539,k=24,dtype=f16"


def matmul(a, b, out):
    torch.matmul(a, b, out=out)


@pytest.fixture
def room():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of GPU memory")


@pytest.mark.parametrize("mode", [{}, {"compare": "host"}, {"reference": "full"}], ids=str)
@pytest.mark.parametrize("keys", ["m=2049,n=2051,k=64,dtype=f16", "m=33,n=65,k=129,batch=30,layout=tnt,lda=+3,ldd=+1"])
def test_one_wrong_value_is_found(keys, mode):
    def damaged(a, b, out):
        matmul(a, b, out)
        out[..., -1, -1].view(-1)[-1] += 1

    kernelproof.assert_correct(matmul, f"matmul:{keys}", device="cuda", **mode)
    assert check(damaged, f"matmul:{keys}", device="cuda", **mode).wrong == 1


def test_memory_that_a_kernel_allocates_and_leaves_is_never_written():
    def kernel(a, b):
        out = a.new_empty(len(a), b.shape[1])
        torch.matmul(a[:-1], b, out=out[:-1])
        return out

    assert "never written" in check(kernel, "matmul:m=512,n=512,k=64", device="cuda").cause


def test_a_write_past_the_end_is_found():
    def kernel(a, b, out):
        matmul(a, b, out)
        out.as_strided((1,), (1,), out.storage_offset() + out.numel()).zero_()

    assert "just past its end" in check(kernel, "matmul:m=64,n=64,k=64", device="cuda").reason


def test_an_unchecked_error_on_an_empty_problem_is_not_left_for_the_next_check():
    def kernel(a, b, out):
        torch.cuda.cudart().cudaHostUnregister(8)  # It fails, as the launch of an empty grid does.

    assert "CUDA error" in check(kernel, "matmul:m=0,n=0,k=0", device="cuda").reason
    kernelproof.assert_correct(matmul, "matmul:m=8,n=8,k=8", device="cuda")


def test_a_kernel_may_use_its_own_stream_if_each_waits_for_the_other():
    def kernel(a, b, out):
        (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            matmul(a, b, out)
        torch.cuda.current_stream().wait_stream(side)

    kernelproof.assert_correct(kernel, "matmul:m=4096,n=4096,k=4096", device="cuda")


def test_real_tf32_is_named(monkeypatch):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert "only 11 bits" in check(matmul, "matmul:m=512,n=512,k=512", device="cuda").cause
    kernelproof.assert_correct(matmul, "matmul:m=512,n=512,k=512,tf32=1", device="cuda")


def test_a_result_on_the_cpu_is_refused():
    assert "on cpu, not on cuda" in check(lambda a, b: (a @ b).cpu(), "matmul:m=8,n=8,k=8", device="cuda").reason


@pytest.mark.parametrize("problem", [PAST_2_32, "matmul:m=65537,n=8,k=65544,dtype=f16,out=f32"])
def test_more_than_2_to_the_32_elements(problem, room):
    def kernel(a, b, out):
        for row in range(0, len(a), 8192):
            out[row : row + 8192] = a[row : row + 8192].float() @ b.float()

    kernelproof.assert_correct(kernel, problem, device="cuda")


def test_an_index_that_overflows_at_2_to_the_32(room):
    def kernel(a, b, out):
        rows = 2**32 // out.shape[1]
        matmul(a[:rows], b, out[:rows])

    assert "2^32 elements into out: an index overflows" in check(kernel, PAST_2_32, device="cuda").cause


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("draw", ["randn", "rand", "ones"])
def test_own_data_on_matrix_units(draw, dtype):
    torch.manual_seed(0)
    a, b = (
        0.1 * getattr(torch, draw)(shape, device="cuda", dtype=getattr(torch, dtype))
        for shape in ((1024, 16384), (16384, 512))
    )
    kernelproof.assert_matmul(torch.mm(a, b, out_dtype=torch.float32), a, b)


ILLEGAL = """
import torch

def kernel(a, b, out):
    if len(a) == 3:  # One element, far outside any allocation.
        far = torch._C._construct_storage_from_data_pointer(a.data_ptr() + 2**44, a.device, 4)
        a.new_empty(0).set_(far).fill_(1)
    torch.matmul(a, b, out=out)
"""


def test_an_illegal_memory_access_is_the_only_failure_of_its_run(cli, tmp_path):
    (tmp_path / "illegal.py").write_text(ILLEGAL)
    problems = [f"matmul:m={m},n=64,k=64,dtype=f32" for m in range(1, 13)]
    done = cli(
        "run",
        *problems,
        "--backend",
        "illegal.py:kernel",
        "--out",
        "run",
        "--triage",
        1,
        "-j",
        2,
        "--gpu-lock",
        "locks",
    )
    assert not_passed(tmp_path / "run") == {problems[2]: "failed"}
    assert "illegal memory access" in done.stdout
    assert "always fails" in done.stdout, done.stdout
    assert [path.name[:4] for path in (tmp_path / "locks").iterdir()] == ["GPU-"]


def test_an_expected_illegal_access_leaves_the_run_green(cli, tmp_path):
    (tmp_path / "illegal.py").write_text(ILLEGAL)
    (tmp_path / "rules.yaml").write_text("expect: [{when: {n: 64}, xfail: a fault, symptom: illegal memory}]")
    problems = [f"matmul:m={m},n=64,k=64" for m in (3, 4)]
    done = cli("run", *problems, "--backend", "illegal.py:kernel", "--rules", "rules.yaml")
    assert (done.returncode, done.stdout.splitlines()[-1][:19]) == (0, "1 passed, 1 xfailed"), done.stdout


def test_cached_memory_goes_back_only_above_what_is_to_be_kept():
    device = open_device("cuda")
    torch.cuda.empty_cache()
    # Too large for any segment that an earlier test still holds a part of, which could not go back.
    torch.empty(torch.cuda.memory_reserved() + (1 << 30), dtype=torch.uint8, device="cuda")
    cached = torch.cuda.memory_reserved()
    device.release_memory(keep_bytes=cached)
    assert torch.cuda.memory_reserved() == cached
    device.release_memory(keep_bytes=cached - 1)
    assert torch.cuda.memory_reserved() <= cached - (1 << 30)


def test_cases_that_fit_only_one_at_a_time_take_turns(cli, tmp_path, room):
    rows = int(0.6 * torch.cuda.mem_get_info()[0] / 4 / 32768)
    cli("run", *(f"matmul:m={rows + more},n=32768,k=8" for more in range(4)), "-j", 2, "--out", "run")
    assert not_passed(tmp_path / "run") == {}


def test_oom_is_an_outcome_and_the_run_goes_on(cli, tmp_path):
    cli("run", "matmul:m=2^20,n=2^20,k=8", "matmul:m=8,n=8,k=8", "--out", "run")
    lines = (tmp_path / "run/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["outcome"] for line in lines] == ["oom", "passed"]


CPU_ONLY = """
import kernelproof, torch

TABLE = torch.linspace(1, 2, 40)

def kernel(x):
    return x * TABLE.to(x.device)

scaled = kernelproof.define(lambda x: x * TABLE, inputs={"x": "f32[rows,40]"}, sizes={"rows": 500}, free=["rows"])
"""


def test_a_reference_that_needs_the_cpu_still_works_and_the_run_says_so_once(cli, tmp_path):
    (tmp_path / "k.py").write_text(CPU_ONLY)
    done = cli("run", *(f"k.py:scaled:rows={rows}" for rows in (1, 70, 700)), "--backend", "k.py:kernel")
    assert done.returncode == 0, done.stdout
    assert done.stdout.count("slow path") == done.stdout.count("is solved on the CPU, since") == 1, done.stdout


def test_a_check_leaves_the_users_settings_and_random_state_alone():
    state = torch.cuda.get_rng_state()
    torch.use_deterministic_algorithms(True)
    try:
        with torch.inference_mode(), torch.cuda.stream(torch.cuda.Stream()):
            line = "attention:len=100,dim=32,dtype=bf16,causal=1"
            attend = torch.nn.functional.scaled_dot_product_attention
            with torch.autocast("cuda", dtype=torch.bfloat16):
                kernelproof.assert_correct(lambda q, k, v: attend(q, k, v, is_causal=True), line, device="cuda")
        assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.equal(torch.cuda.get_rng_state(), state)
