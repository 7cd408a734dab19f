"""What CI's own machine would never show: an early Python 3.11, and a checkout without torch."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
_POSSESSIVE_GROUP = re.compile(r"(?<!\\)\)(?:[*+?]|\{+[\d,]+\}+)\+")


def test_no_pattern_repeats_a_group_possessively():
    """Before 3.11.5, which is newer than Debian 12's Python, `re` matches `(?:x)*+` wrongly. Write `(?>(?:x)*)`."""
    found = [
        f"{path.relative_to(ROOT)}:{number}"
        for path in (ROOT / "src").rglob("*.py")
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if _POSSESSIVE_GROUP.search(line)
    ]
    assert found == []


@pytest.mark.slow
def test_every_test_file_loads_without_torch():
    """`make test` does not install torch, and CI always has it."""
    hidden = "import sys; sys.modules.update(torch=None, triton=None)"
    code = f"{hidden}; import pytest; sys.exit(pytest.main(['--collect-only', '-q', '-p', 'no:cacheprovider']))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-3000:]
