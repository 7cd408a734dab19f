"""Whether there is a GPU to run on."""

import functools
import importlib.util
import subprocess
import sys
from pathlib import Path

_DRIVER_NODES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD, and either under WSL.


@functools.cache
def why_no_gpu() -> str | None:
    """None if torch can use a GPU. It is asked in a child process, since a broken driver can take the asker down."""
    if sys.platform == "linux" and not any(Path(node).exists() for node in _DRIVER_NODES):
        return "no GPU found"
    if importlib.util.find_spec("torch") is None:
        return "a GPU needs torch, which is not installed"
    question = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    answer = subprocess.run([sys.executable, "-P", "-c", question], capture_output=True, check=False)
    return "torch sees no GPU" if answer.returncode else None
