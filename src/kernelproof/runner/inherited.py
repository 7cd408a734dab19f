"""Variables in the caller's environment that would quietly make a suite check less."""

import re
from collections.abc import Mapping

# Those of GoogleTest, with Bazel's names for them, and of pytest and tox. PYTHONOPTIMIZE turns `assert` off.
_SELECTIONS = re.compile(
    r"GTEST_(FILTER|TOTAL_SHARDS|SHARD_\w+|REPEAT|FAIL_FAST|FLAGFILE)|TESTBRIDGE_\w+|TEST_(TOTAL_SHARDS|SHARD_\w+)"
    r"|PYTEST_ADDOPTS|TOXENV|TOX_SKIP_ENV|PYTHONOPTIMIZE"
)


def selections_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if _SELECTIONS.fullmatch(name)}


def without_selections(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _SELECTIONS.fullmatch(name)}
