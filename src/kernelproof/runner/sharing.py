"""What each worker gets of the host: the caller's variables, threads, a GPU, and that GPU's lock."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from kernelproof.errors import SetupError
from kernelproof.runner.workers.link import GPU_LOCK
from kernelproof.targets.detect import visible_gpus
from kernelproof.targets.host import THREADS, cpu_quota, usable_cpus
from kernelproof.targets.simulators import with_emulator

WORKERS = "KERNELPROOF_WORKERS"
_POOLS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS")
_MOST_BLIS_THREADS = 8
_ROOT = Path("/")
# The variables that would quietly make a suite check less: those of GoogleTest, with Bazel's names for them, and of
# pytest and tox. PYTHONOPTIMIZE turns `assert` off.
_SELECTIONS = re.compile(
    r"GTEST_(FILTER|TOTAL_SHARDS|SHARD_\w+|REPEAT|FAIL_FAST|FLAGFILE)|TESTBRIDGE_\w+|TEST_(TOTAL_SHARDS|SHARD_\w+)"
    r"|PYTEST_ADDOPTS|TOXENV|TOX_SKIP_ENV|PYTHONOPTIMIZE"
)


@dataclass(frozen=True, slots=True)
class Sharing:
    """Who shares this host's CPUs and GPUs."""

    workers: int = 1
    runners: int = 1  # Jobs on this host.
    pin: bool = True
    lock_folder: Path | None = None


def threads_per_worker(sharing: Sharing, root: Path = _ROOT) -> int:
    runners = 1 if cpu_quota(root) else sharing.runners  # A quota is already one runner's share.
    return max(1, usable_cpus(root) // (runners * sharing.workers))


def worker_environments(sharing: Sharing, base: Mapping[str, str], root: Path = _ROOT) -> list[dict[str, str]]:
    """Return the environment of each worker, with its thread budget, its GPU and that GPU's lock."""
    threads = threads_per_worker(sharing, root)
    pools = dict.fromkeys(_POOLS, str(threads)) | {"BLIS_NUM_THREADS": str(min(threads, _MOST_BLIS_THREADS))}
    if "OMP_NUM_THREADS" in base:  # Each BLAS falls back on it, and a variable of ours would override it.
        pools = {}
    common = pools | dict(with_emulator(base)) | {THREADS: str(threads), WORKERS: str(sharing.workers)}
    pinned = sharing.pin and sharing.workers > 1
    gpus = visible_gpus(base, root) if pinned or sharing.lock_folder else []
    environments = []
    for number in range(sharing.workers):
        environment = common | {"KERNELPROOF_WORKER": str(number)}
        gpu = gpus[number % len(gpus) if pinned else 0] if gpus else None
        if gpu and pinned:
            environment[gpu.variable] = gpu.selector
        if sharing.lock_folder:
            environment[GPU_LOCK] = _lock_file(sharing.lock_folder, gpu.identity if gpu else "no-gpu")
        environments.append(environment)
    return environments


def _lock_file(folder: Path, identity: str) -> str:
    path = folder.absolute() / f"{identity.replace('/', '-')}.lock"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            path.touch()
    except OSError as error:
        raise SetupError(
            f"cannot make {path}: {error.strerror}; give --gpu-lock a folder that can be written"
        ) from error
    return str(path)


def selections_in(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if _SELECTIONS.fullmatch(name)}


def without_selections(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if not _SELECTIONS.fullmatch(name)}
