"""How much of the machine this process may use, within the limits of its container."""

import math
import os
from functools import cache
from pathlib import Path

import psutil

_ROOT = Path("/")


@cache
def usable_cores() -> int:
    """Physical cores: a second thread on a core adds nothing to kernels that fill it."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len({_core_of(cpu) for cpu in os.sched_getaffinity(0)}))
    for group in _groups("cpu"):
        quota = _numbers(group / "cpu.max") or [
            number for part in ("quota", "period") for number in _numbers(group / f"cpu.cfs_{part}_us")
        ]
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def available_memory() -> int:
    """Bytes that can be allocated without swapping."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [limit for group in _groups("memory") for name in names for limit in _numbers(group / name)]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])


def _core_of(cpu: int) -> str:
    return _text(_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)


def _groups(controller: str) -> set[Path]:
    """The control groups that hold this process, of either version. Each one's limit applies."""
    top = _ROOT / "sys/fs/cgroup"
    found = {top, top / controller}
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        controllers, _, own = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            mount, path = top / controller if controllers else top, Path(own.lstrip("/"))
            found.update(mount / part for part in (path, *path.parents))
    return found


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _numbers(path: Path) -> list[int]:
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:  # a limit of "max"
        return []
