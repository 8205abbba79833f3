"""Which of the usable cores share a memory node and a cache, and how fast they are."""

import ctypes
import os
import sys
from collections import defaultdict
from functools import cache
from typing import NamedTuple

from quantkit.kernels.cpu.parallel import machine

_SYSTEM = "sys/devices/system"
_EFFICIENT_SPEED = 0.6  # a guess, for Intel's efficiency cores where Linux gives no capacity
_ALIKE_FROM = 0.85  # favoured cores differ from the rest by a few percent
_SLOW_BELOW = 0.5


class Cluster(NamedTuple):
    """Cores of one kind that share their last cache."""

    node: int
    speed: float
    """Of one core, as a fraction of the fastest."""
    cores: int
    cpus: frozenset[int]


class Topology(NamedTuple):
    clusters: tuple[Cluster, ...]
    """By node, and then the fastest first. There are none where threads cannot be bound."""
    is_whole: bool
    """Whether the process may use every CPU of the machine."""


@cache
def topology() -> Topology:
    if not hasattr(os, "sched_getaffinity"):
        return Topology((), False)
    cpus, members = sorted(os.sched_getaffinity(0)), defaultdict(set)
    nodes = {
        cpu: node
        for node in machine.listed(f"{_SYSTEM}/node/online")
        for cpu in machine.listed(f"{_SYSTEM}/node/node{node}/cpulist")
    }
    for cpu, speed in zip(cpus, _speeds(cpus), strict=True):
        sharers = machine.listed(f"{_SYSTEM}/cpu/cpu{cpu}/cache/index3/shared_cpu_list")
        members[nodes.get(cpu, 0), -speed, min(sharers, default=0)].add(cpu)
    clusters = [
        Cluster(node, -slowness, len(set(map(machine.core_of, own))), frozenset(own))
        for (node, slowness, _), own in sorted(members.items())
    ]
    return Topology(tuple(clusters), machine.listed(f"{_SYSTEM}/cpu/online") == set(cpus))


def _speeds(cpus: list[int]) -> list[float]:
    capacities = [
        float(max(machine.numbers(f"{_SYSTEM}/cpu/cpu{cpu}/cpu_capacity"), default=0)) for cpu in cpus
    ]
    if len(set(capacities)) == 1 or not all(capacities):
        efficient = machine.listed("sys/devices/cpu_atom/cpus")
        capacities = [_EFFICIENT_SPEED if cpu in efficient else 1.0 for cpu in cpus]
    speeds = [capacity / max(capacities) for capacity in capacities]
    return [1.0 if speed >= _ALIKE_FROM else max(round(speed, 1), 0.1) for speed in speeds]


def decoding_cores() -> int:
    """The usable cores but for much slower ones: every barrier would wait for their last job."""
    fast = sum(cluster.cores for cluster in topology().clusters if cluster.speed >= _SLOW_BELOW)
    if sys.platform == "darwin":
        fast = _apple_cores("hw.physicalcpu") - _apple_efficiency_cores()
    return min(fast or machine.usable_cores(), machine.usable_cores())


def _apple_efficiency_cores() -> int:
    levels = [f"hw.perflevel{level}" for level in range(_apple_cores("hw.nperflevels"))]
    slow = [level for level in levels if _sysctl(f"{level}.name").startswith(b"Efficiency")]
    return sum(_apple_cores(f"{level}.physicalcpu") for level in slow)


def _apple_cores(name: str) -> int:
    return int.from_bytes(_sysctl(name), sys.byteorder)


def _sysctl(name: str) -> bytes:
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]
