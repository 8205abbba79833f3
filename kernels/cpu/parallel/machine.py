"""How much of the machine this process may use, within the limits of its container."""

import math
import os
import re
from functools import cache
from pathlib import Path

import psutil

_ROOT = Path("/")
_WINDOWS_GROUP = 64  # an affinity mask there describes no more processors


@cache
def usable_cores() -> int:
    """Physical cores: a second thread on a core adds nothing to kernels that fill it."""
    limits = [psutil.cpu_count(logical=False) or os.cpu_count() or 1, usable_cpus()]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len({core_of(cpu) for cpu in os.sched_getaffinity(0)}))
    return min(limits)


def usable_cpus() -> int:
    """How many threads can run all the time, given the affinity mask and the quotas."""
    limits = [psutil.cpu_count(logical=True) or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    elif hasattr(psutil.Process, "cpu_affinity") and limits[0] <= _WINDOWS_GROUP:
        limits.append(len(psutil.Process().cpu_affinity()) or limits[0])
    for group in _groups("cpu"):
        quota = numbers(group / "cpu.max") or [
            number for part in ("quota", "period") for number in numbers(group / f"cpu.cfs_{part}_us")
        ]
        if len(quota) == 2 and quota[0] > 0:
            limits.append(math.ceil(quota[0] / quota[1]))
    return min(limits)


def available_memory() -> int:
    """Bytes that can be allocated without swapping."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = [limit for group in _groups("memory") for name in names for limit in numbers(group / name)]
    used = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(limit - used for limit in limits)])


def core_of(cpu: int) -> int:
    return min(listed(f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"), default=cpu)


def _groups(controller: str) -> set[Path]:
    """The control groups that hold this process, of either version. Each one's limit applies."""
    top = Path("sys/fs/cgroup")
    found = {top, top / controller}
    for line in _text("proc/self/cgroup").splitlines():
        controllers, _, own = line.partition(":")[2].partition(":")
        if controllers and controller not in controllers.split(","):
            continue
        usual = "/", top / controller if controllers else top
        for root, mount in _mounts(controller if controllers else None) or [usual]:
            if Path(own).is_relative_to(root):
                path = Path(own).relative_to(root)
                found.update(mount / part for part in (path, *path.parents))
    return found


def _mounts(controller: str | None) -> list[tuple[str, Path]]:
    """(group, folder) of a controller, or else of version 2. A container may see only its own part."""
    mounts = []
    for line in _text("proc/self/mountinfo").splitlines():
        place, _, source = (part.split() for part in line.partition(" - "))
        is_old = source[:1] == ["cgroup"] and controller in source[-1].split(",")
        if is_old or (source[:1] == ["cgroup2"] and not controller):
            mounts.append((place[3], Path(place[4].lstrip("/"))))
    return mounts


def _text(path: Path | str) -> str:
    try:
        return os.fsdecode((_ROOT / path).read_bytes())
    except OSError:
        return ""


def numbers(path: Path | str) -> list[int]:
    try:
        return [int(word) for word in _text(path).split()]
    except ValueError:  # a limit of "max"
        return []


def listed(path: str) -> set[int]:
    """From a file such as 0-3,8."""
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _text(path))
    return {number for first, last in ranges for number in range(int(first), int(last or first) + 1)}
