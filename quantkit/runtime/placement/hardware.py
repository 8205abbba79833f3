"""The memory that a model may use: this machine's, or that of one which the user describes."""

import logging
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from quantkit.errors import ArgumentError, DeviceError
from quantkit.kernels.cpu.parallel.machine import available_memory, usable_cores
from quantkit.runtime.cache.step import CPU_ROWS, GPU_ROWS
from quantkit.runtime.options.rules import CPU
from quantkit.runtime.options.settings import Settings

_LOG = logging.getLogger("quantkit")
_DRIVER_BYTES = 512 << 20
_MARGIN_BYTES = 256 << 20
PROMISED_BYTES = ContextVar("promised_bytes", default=0)
"""Of RAM that is still free, but that other models' caches will fill."""


@dataclass(frozen=True)
class Memory:
    """One device's."""

    device: str
    capacity: int
    overhead: int = 0
    """What else will take of it: a GPU's driver, or an image encoder."""
    title: str = ""
    """The name of the card, if it is here."""
    row_bytes: float = 0
    """What a draft head adds to the overhead for each row of a longer step than usual."""

    def overhead_for(self, rows: int) -> int:
        return self.overhead + int(
            self.row_bytes * max(rows - (CPU_ROWS if self.device == CPU else GPU_ROWS), 0)
        )


def host_memory(ram: int | None) -> Memory:
    if ram is None:
        ram = _less_margin(max(available_memory() - PROMISED_BYTES.get(), 0))
    return Memory(CPU, ram)


def gpus_for(settings: Settings) -> Iterator[Memory]:
    if (settings.choice and not settings.insists_on_gpu) or not settings.placement_options.allows_gpu:
        return iter(())
    if not settings.is_described:
        return _usable_gpus(settings)
    gpus = [
        Memory(f"cuda:{ordinal}", max(size - settings.left_free(ordinal), 0), _DRIVER_BYTES)
        for ordinal, size in enumerate(settings.vram or ())
        if size and settings.only_gpu in (None, ordinal)
    ]
    if settings.insists_on_gpu and not gpus:
        raise ArgumentError("The device or backend needs a GPU that --vram does not describe. Give its size.")
    return iter(gpus)


def _usable_gpus(settings: Settings) -> Iterator[Memory]:
    """Each is opened only when it is reached, since that takes time and memory."""
    from quantkit.kernels.gpu.driver import NoDriverError
    from quantkit.kernels.gpu.gpu import open_driver

    try:
        count = max(open_driver().device_count, 1)  # with none, opening the first says why
    except NoDriverError:
        _LOG.info("Using the CPU: no NVIDIA driver was found.")
        return
    except DeviceError as error:
        _LOG.warning("Using the CPU. %s", error)
        return
    for ordinal in range(count) if settings.only_gpu is None else [settings.only_gpu]:
        choice = settings.choice_for(f"cuda:{ordinal}")
        try:
            gpu = choice.open_gpu().gpu
            free, _ = gpu.memory()
        except DeviceError as error:
            _LOG.warning("%s. %s", "Using the CPU" if count == 1 else f"Not using {choice.device}", error)
        else:
            usable = max(min(_less_margin(free), free - settings.left_free(ordinal)), 0)
            yield Memory(choice.device, usable, title=str(gpu))


def _less_margin(free: int) -> int:
    """Free memory changes while a model loads."""
    return max(0, free - min(_MARGIN_BYTES, free // 32))


def measured_bandwidth(device: str) -> float:
    """Bytes that the device reads in a second, from more memory than its caches hold."""
    return _host_bandwidth() if device == CPU else _gpu_bandwidth(int(device.partition(":")[2]))


def _host_bandwidth() -> float:
    cores, fastest = usable_cores(), float("inf")
    words = min(max(128 << 20, cores << 24), 1 << 30, max(available_memory() // 4, 1 << 24)) // 8 // cores
    with ThreadPoolExecutor(cores) as pool:
        parts = list(pool.map(lambda _: np.ones(words, np.int64), range(cores)))
        for _ in range(3):
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            fastest = min(fastest, time.perf_counter() - start)
    return 8 * words * cores / fastest


def _gpu_bandwidth(ordinal: int) -> float:
    from quantkit.kernels.gpu.gpu import open_gpu

    with open_gpu(ordinal) as gpu:
        size, fastest = min(256 << 20, gpu.memory()[0] // 4), float("inf")
        source, target = gpu.allocate(size), gpu.allocate(size)
        for _ in range(3):
            start = time.perf_counter()
            gpu.copy(target, source)
            gpu.synchronize()
            fastest = min(fastest, time.perf_counter() - start)
    return 2 * size / fastest
