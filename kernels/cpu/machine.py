"""How much of the machine this process may use, within the limits of its container."""

import math
import os
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@cache
def usable_cores() -> int:
    """Physical cores: a second thread on a core adds nothing to kernels that fill it."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    quota = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us") + _numbers("cpu/cpu.cfs_period_us")
    if len(quota) == 2 and quota[0] > 0:
        limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def available_memory() -> int:
    """Bytes that can be allocated without swapping."""
    limits = _numbers("memory.max") or _numbers("memory/memory.limit_in_bytes")
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])


def _numbers(name: str) -> list[int]:
    try:
        return [int(word) for word in (_CGROUP / name).read_bytes().split()]
    except (OSError, ValueError):  # no such file, or a limit of "max"
        return []
