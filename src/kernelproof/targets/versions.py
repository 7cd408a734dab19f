"""The versions of the libraries that a suite runs on."""

import contextlib
import json
import subprocess
from collections.abc import Mapping, Sequence

from kernelproof.targets.rocm_installs import rocm_version

_ASK = """
import importlib.metadata, json, sys
def version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
print(json.dumps({name: version(name) for name in sys.argv[1:]}))
"""


def find_versions(names: Sequence[str], python: str, environment: Mapping[str, str]) -> dict[str, str]:
    """`rocm`, and Python packages as an interpreter sees them. Those that are not found are left out."""
    found = {"rocm": rocm_version(environment)} if "rocm" in names else {}
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        if packages := [name for name in names if not found.get(name)]:
            command = [python, "-c", _ASK, *packages]
            found |= json.loads(
                subprocess.run(command, env=environment, capture_output=True, timeout=120, check=True).stdout
            )
    return {name: version for name, version in found.items() if version}
