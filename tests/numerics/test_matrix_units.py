"""The bounds against mmasim's bit-exact models of NVIDIA's and AMD's matrix units."""

import importlib.util
import os
import sysconfig
from unittest import mock

import pytest

import kernelproof
from kernelproof.devices import open_device

pytestmark = [
    pytest.mark.slow,
    pytest.mark.torch,
    pytest.mark.skipif(
        not importlib.util.find_spec("mmasim"), reason="mmasim is not installed; `make peers` installs it"
    ),
]
UNITS = {  # A chip, and a type: mmasim's architecture and instruction.
    ("sm_70", "f16"): ("Volta", "m8n8k4.f32.f16.f16.f32"),
    ("sm_80", "bf16"): ("Ampere", "m16n8k16.f32.bf16.bf16.f32"),
    ("sm_80", "tf32"): ("Ampere", "m16n8k8.f32.tf32.tf32.f32"),
    ("sm_89", "f8e4m3"): ("Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32"),
    ("sm_90", "f16"): ("Hopper", "m64n8k16.f32.f16.f16"),
    ("sm_90", "f8e4m3"): ("Hopper", "m64n8k32.f32.e4m3.e4m3"),
    ("sm_90", "f8e5m2"): ("Hopper", "m64n8k32.f32.e5m2.e5m2"),
    ("sm_100", "bf16"): ("Blackwell", "m16n8k16.f32.bf16.bf16.f32"),
    ("gfx908", "f16"): ("CDNA1", "f32_16x16x16f16"),
    ("gfx90a", "f16"): ("CDNA2", "f32_16x16x16f16"),
    ("gfx942", "bf16"): ("CDNA3", "f32_16x16x16_bf16"),
    ("gfx942", "tf32"): ("CDNA3", "f32_16x16x8_xf32"),
    ("gfx942", "f8e4m3fnuz"): ("CDNA3", "f32_16x16x32_fp8_fp8"),
}


@pytest.fixture(autouse=True)
def ninja_on_path(monkeypatch):
    """mmasim compiles a little C++ when it is first imported."""
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


def matrix_unit(chip, dtype):
    from mmasim.amd.sim import MFMA
    from mmasim.nv_ptx.sim import MMA, WGMMA

    architecture, instruction = UNITS[chip, dtype]
    return (MFMA if chip.startswith("gfx") else WGMMA if chip == "sm_90" else MMA)(architecture, instruction)


def check(chip, dtype, k, keys="", *, promotion=None, target=None):
    """With `promotion`, the unit's sum moves to f32 after so many terms."""
    import torch

    unit = matrix_unit(chip, dtype)

    def kernel(a, b):
        zero, step = torch.zeros(len(a), b.shape[1]), promotion or k
        return sum(unit(a[:, at : at + step], b[at : at + step], zero) for at in range(0, k, step))

    with mock.patch.object(open_device("cpu", "torch"), "target", target or chip):
        return kernelproof.check(kernel, f"matmul:m=32,n=32,k={k},dtype={dtype},out=f32,{keys}", arrays="torch")


@pytest.mark.parametrize("k", [32, 1024])
@pytest.mark.parametrize(("chip", "dtype"), UNITS)
def test_each_unit_is_within_the_bound(chip, dtype, k):
    verdict = check(chip, dtype, k, "subnormals=flush" * (chip == "gfx90a"), promotion=128 * dtype.startswith("f8"))
    assert verdict.passed, verdict


@pytest.mark.parametrize("chip", ["sm_89", "sm_90"])
def test_fast_accumulation_fails_until_it_is_declared(chip):
    assert not check(chip, "f8e4m3", 8192)
    assert check(chip, "f8e4m3", 8192, "fast_acc=1")


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize(("chip", "dtype"), [("sm_70", "f16"), ("sm_80", "tf32"), ("gfx942", "bf16")])
def test_the_drift_of_a_unit_passes_on_the_callers_data_of_one_sign(chip, dtype, sign):
    import torch

    stored = {"f16": torch.float16, "bf16": torch.bfloat16, "tf32": torch.float32}[dtype]
    a, b = torch.rand(2, 16, 2048, generator=torch.Generator().manual_seed(0)).to(stored)
    d = matrix_unit(chip, dtype)(sign * a, b.T, torch.zeros(16, 16))
    for result in (d, d.to(stored)):
        kernelproof.assert_matmul(result, sign * a, b.T, tf32=dtype == "tf32")


def test_cdna2s_flush_is_declared_for_that_chip_and_fails_on_another():
    assert "subnormals=flush is declared for gfx90a" in check("gfx90a", "f16", 64).note
    assert "declare subnormals=flush" in check("gfx90a", "f16", 64, target="gfx942").cause
