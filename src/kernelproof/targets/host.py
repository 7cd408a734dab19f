"""The CPUs and memory that this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

THREADS = "KERNELPROOF_THREADS"  # A worker's share of the CPUs, set by its supervisor.
_ROOT = Path("/")
_MATRIX_FEATURES = ("amx_bf16", "amx_fp16", "amx_int8", "avx512_bf16", "avx512_vnni", "avx_vnni", "bf16", "i8mm", "sme")


def usable_cpus(root: Path = _ROOT) -> int:
    """The smaller of the affinity mask and the tightest cgroup quota; in a worker, its share."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cpus, cpu_quota(root) or cpus, int(os.environ.get(THREADS, cpus)))


def cpu_quota(root: Path = _ROOT) -> int | None:
    """The CPUs' worth of time that the cgroups allow, rounded up; None if they set no quota."""
    quotas = []
    for folder in _cgroups(root, "cpu"):
        words = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(words) == 2 and words[0].isdigit():
            quotas.append(math.ceil(int(words[0]) / int(words[1])))
    return min(quotas, default=None)


def total_memory_bytes(root: Path = _ROOT) -> int:
    """The host's memory, or the least limit that a cgroup sets."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups(root, "memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        limits += [int(word) for word in words[:1] if word.isdigit()]
    return min(limits)


def free_memory_bytes(root: Path = _ROOT) -> int:
    """What can be allocated without swapping or meeting a cgroup's limit."""
    memory = psutil.virtual_memory()
    free = memory.available
    for folder in _cgroups(root, "memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit() and int(limit[0]) < memory.total:
            used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes") or ["0"]
            words = _words(folder / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=True))
            reclaimable = int(stat.get("total_inactive_file", stat.get("inactive_file", 0)))
            free = min(free, int(limit[0]) - int(used[0]) + reclaimable)
    return max(free, 0)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, in versions 1 and 2. A limit on any of them binds."""
    for line in _words(root / "proc/self/cgroup", separator="\n"):
        controllers, _, path = line.partition(":")[2].partition(":")
        if path and (not controllers or controller in controllers.split(",")):
            group = Path(path.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (group, *group.parents))


def _words(path: Path, separator: str | None = None) -> list[str]:
    try:
        return path.read_text().split(separator)
    except OSError:
        return []


def cpu_matrix_features(root: Path = _ROOT) -> list[str]:
    """The CPU's instructions for dot products and tiles of narrow types."""
    words = set(_words(root / "proc/cpuinfo"))
    return [feature for feature in _MATRIX_FEATURES if feature in words]
