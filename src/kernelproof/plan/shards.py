"""Split a plan between hosts."""

import re
from collections.abc import Sequence

from kernelproof.errors import InputError


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard {text}: expected I/N with I from 1 to N, such as 1/4")
    return int(match[1]), int(match[2])


def select_shard(tests: Sequence[str], index: int, count: int) -> list[str]:
    """Tests are dealt in sorted order, so that hosts which list them in different orders agree."""
    chosen = set(sorted(tests)[index - 1 :: count])
    return [test for test in tests if test in chosen]
