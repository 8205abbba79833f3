"""The default thread count and the usable memory, on made-up /proc and /sys folders."""

import os
from types import SimpleNamespace

import pytest

from quantkit.kernels.cpu.parallel import machine

GROUPS, OWN = "sys/fs/cgroup/", "proc/self/cgroup"
MOUNTS, NEW_MOUNT = "proc/self/mountinfo", "46 36 0:42 / /groups rw - cgroup2 cgroup2 rw"
OLD_MOUNT = "37 36 0:33 /docker/id /sys/fs/cgroup/both ro master:9 - cgroup cgroup rw,cpu,cpuacct"
SIBLINGS = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"


@pytest.fixture
def system(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: 16)
    monkeypatch.setattr(machine.psutil, "virtual_memory", lambda: SimpleNamespace(available=1 << 40))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(8), raising=False)
    return write


def old_quota(folder, microseconds):
    return {
        f"{GROUPS}{folder}/cpu.cfs_quota_us": microseconds,
        f"{GROUPS}{folder}/cpu.cfs_period_us": "100000",
    }


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 8),
        ({GROUPS + "cpu.max": "max 100000"}, 8),
        ({GROUPS + "cpu.max": "250000 100000"}, 3),
        (old_quota("cpu", "-1"), 8),
        (old_quota("cpu", "50000"), 1),
        ({OWN: "0::/a/b", GROUPS + "a/cpu.max": "200000 100000", GROUPS + "a/b/cpu.max": "max 100000"}, 2),
        ({OWN: "0::/a/b", GROUPS + "other/cpu.max": "200000 100000"}, 8),
        ({OWN: "5:memory:/x\n3:cpu,cpuacct:/job"} | old_quota("cpu/job", "500000"), 5),
        ({OWN: "3:cpu,cpuacct:/docker/id/job", MOUNTS: OLD_MOUNT} | old_quota("both/job", "300000"), 3),
        ({OWN: "0::/a/b", MOUNTS: NEW_MOUNT, "groups/a/cpu.max": "400000 100000"}, 4),
        ({SIBLINGS.format(cpu): f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}" for cpu in range(32)}, 4),
        ({SIBLINGS.format(cpu): f"{cpu % 16},{cpu % 16 + 16}" for cpu in range(32)}, 8),
    ],
)
def test_default_threads_respect_affinity_and_quota(system, files, cores):
    system(files)
    assert machine.usable_cores.__wrapped__() == cores


def test_the_tightest_limit_on_memory_counts(system):
    assert machine.available_memory() == 1 << 40
    system({OWN: "0::/a/b", GROUPS + "a/memory.max": str(1 << 36), GROUPS + "a/b/memory.max": "max"})
    assert 1 << 35 < machine.available_memory() < 1 << 36
