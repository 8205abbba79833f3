"""Made-up machines: their /sys folder, and affinity masks that are kept but not applied."""

import os
import threading

import pytest

from quantkit.kernels.cpu.parallel import machine, seating, threads, topology
from tests.tiny_models import write_llama


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return write_llama(tmp_path_factory.mktemp("pool") / "tiny.gguf")


def _forget():
    for cached in (topology.topology, seating.seating):
        cached.cache_clear()


@pytest.fixture
def pretend(tmp_path_factory, monkeypatch):
    """A function of the cores of each cache of each node. It leaves the process's real pools alone."""

    def describe(nodes, *, siblings=1, mask=None, files=()):
        root, texts, cores = tmp_path_factory.mktemp("root"), dict(files), sum(map(sum, nodes))

        def cpus_of(start, stop):
            return ",".join(f"{start + cores * n}-{stop - 1 + cores * n}" for n in range(siblings))

        first = 0
        for node, caches in enumerate(nodes):
            texts[f"system/node/node{node}/cpulist"] = cpus_of(first, first + sum(caches))
            for size in caches:
                for core in range(first, first + size):
                    for folder in (f"system/cpu/cpu{core + cores * n}" for n in range(siblings)):
                        texts[f"{folder}/cache/index3/shared_cpu_list"] = cpus_of(first, first + size)
                        texts[f"{folder}/topology/thread_siblings_list"] = cpus_of(core, core + 1)
                first += size
        texts |= {"system/node/online": f"0-{len(nodes) - 1}", "system/cpu/online": cpus_of(0, cores)}
        for name, text in texts.items():
            (root / "sys/devices" / name).parent.mkdir(parents=True, exist_ok=True)
            (root / "sys/devices" / name).write_text(text + "\n")
        own, allowed = threading.local(), set(mask or range(cores * siblings))
        monkeypatch.setattr(machine, "_ROOT", root)
        monkeypatch.setattr(machine.psutil, "cpu_count", lambda logical: cores * (siblings if logical else 1))
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: getattr(own, "cpus", allowed), raising=False)
        monkeypatch.setattr(
            os, "sched_setaffinity", lambda _, cpus: setattr(own, "cpus", cpus), raising=False
        )
        _forget()

    pools = {}

    def own_pool(count):
        return pools.get(count) or pools.setdefault(count, threads.ThreadPool(count))

    monkeypatch.delenv("QUANTKIT_PIN", raising=False)
    monkeypatch.setattr(machine, "usable_cores", machine.usable_cores.__wrapped__)
    monkeypatch.setattr("quantkit.kernels.cpu.parallel.program.thread_pool", own_pool)
    yield describe
    for pool in pools.values():
        pool._stop(os.getpid())
    _forget()
