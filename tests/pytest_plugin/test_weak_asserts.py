"""`pytest --kp-weak-asserts`, on a suite that knows nothing of it."""

import re
import subprocess
import sys

import pytest

NUMPY_SUITE = """
import numpy as np, pytest
from conftest import close

small, ones = np.full((32, 32), 1e-3), np.ones((32, 32))
fading = np.concatenate([ones, ones / 100])

def test_strong():
    np.testing.assert_allclose(small + 1e-9, small, atol=1e-6)
    np.testing.assert_allclose(0 * ones, 0, atol=1)
    assert not np.allclose(ones, small)
    for actual, expected in [(ones, ones.T), (ones[1:], ones[:-1]), (0, 1e-9 * ones), (ones * np.nan, np.nan)]:
        assert np.allclose(actual, expected, equal_nan=True)

@pytest.mark.parametrize("x", [ones, small])
def test_small(x):
    close(actual=x + 1e-6, desired=x, atol=1e-2)  # zeros (1 of 2 calls), a negated result (1 of 2 calls)

def test_tile():
    assert np.allclose(fading + 1e-6, fading, atol=0.015)  # one tile of zeros

def test_itself():
    assert np.allclose(ones, ones)  # anything (it compares a result with itself)
    assert np.allclose(ones[1:], ones[1:])  # anything (it compares a result with itself)

def test_nothing_to_compare():
    assert np.allclose(0 * small, small, atol=1e-2)  # zeros (the result was all zeros)
    assert np.allclose(ones[:0], 1)  # any values (it compares empty arrays)
    close(ones * np.nan, small * np.nan)  # a result that is all NaN (the expected values are all NaN too)

def test_number():
    assert np.allclose(0.5, 0.51, 1.5)  # zeros

def test_fails():
    np.testing.assert_allclose(ones, small)
"""
TORCH_SUITE = """
import functools, torch
from torch.testing import assert_close

loose = functools.partial(assert_close, atol=1e-2, rtol=0)
p = torch.full((2, 4, 2000), 1 / 2000, dtype=torch.bfloat16, requires_grad=True)

def is_near(a, b):
    return torch.allclose(a, b)

def test_all():
    assert torch.jit.script(is_near)(p.detach(), p.detach())
    for actual, expected in [([p * 1, p[:0]], [p, p[:0]]), (p.to_sparse(), p.to_sparse())]:
        assert_close(actual, expected)
    assert_close(p.detach(), p.view(p.shape))  # anything (it compares a result with itself)
    assert_close(torch.zeros_like(p), p, atol=1e-2, rtol=0)  # zeros (the result was all zeros)
    loose({"p": p * 1, "n": torch.arange(9)}, {"p": p, "n": torch.arange(9)})  # zeros, a negated result
    assert torch.allclose(p * 1, p, atol=6e-4)  # zeros
    assert p.allclose(other=p * 1, atol=6e-4)  # zeros
"""


def run(suite, tmp_path, *options):
    (tmp_path / "conftest.py").write_text("from numpy.testing import assert_allclose as close")
    (tmp_path / "test_it.py").write_text(suite)
    command = [sys.executable, "-m", "pytest", "--kp-weak-asserts", *options]
    return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("suite", "options", "code"),
    [(NUMPY_SUITE, ("-n", "1"), 1), pytest.param(TORCH_SUITE, (), 0, marks=pytest.mark.torch)],
    ids=["numpy", "torch"],
)
@pytest.mark.slow
def test_it_lists_just_the_weak_lines_and_changes_no_outcome(suite, options, code, tmp_path):
    done = run(suite, tmp_path, *options)
    due = [(str(at), line.partition("  # ")[2]) for at, line in enumerate(suite.split("\n"), 1) if "  # " in line]
    assert re.findall(r"(?m)^test_it.py:(\d+): it would pass (.*); first in test_it.py::", done.stdout) == due
    assert (done.returncode, f"{len(due)} of {len(due) + 1 + 2 * code} assertions" in done.stdout) == (code, True)
