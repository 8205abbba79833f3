"""Work that the host does not wait for: pinned memory, its copies, and the events that order them.

A `stream` is `gpu.stream`, which is the default, or `gpu.copy_stream`.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_float, c_void_p

import numpy as np

from quantkit.kernels.gpu.driver import Constant
from quantkit.kernels.gpu.gpu import Gpu
from quantkit.kernels.gpu.launch import Buffer


class Event:
    """A point in a stream. Until it is first recorded, it counts as reached."""

    def __init__(self, gpu: Gpu, *, is_timed: bool = False) -> None:
        self._gpu, flags = gpu, 0 if is_timed else Constant.CU_EVENT_DISABLE_TIMING
        with gpu:
            self.handle: int = gpu.driver.get(c_void_p, "cuEventCreate", flags)
        gpu.free_with(self, "cuEventDestroy_v2", self.handle)

    def record(self, stream: int | None = None) -> None:
        with self._gpu as gpu:
            gpu.driver.call("cuEventRecord", self.handle, stream or gpu.stream)

    def hold(self, stream: int | None = None) -> None:
        """What is queued there from now on waits for the point that was recorded last."""
        with self._gpu as gpu:
            gpu.driver.call("cuStreamWaitEvent", stream or gpu.stream, self.handle, 0)

    def synchronize(self) -> None:
        with self._gpu as gpu:
            gpu.driver.call("cuEventSynchronize", self.handle)


class Pinned:
    """Host memory that the GPU reaches by itself. The host must leave it alone until a copy has ended."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self._gpu = gpu
        with gpu:
            self._address: int = gpu.driver.get(c_void_p, "cuMemAllocHost_v2", size)
        memory = (ctypes.c_ubyte * size).from_address(self._address)
        gpu.free_with(memory, "cuMemFreeHost", self._address)  # which every view of the array keeps alive
        self.array = np.frombuffer(memoryview(memory), np.uint8)

    def upload(self, target: Buffer, stream: int | None = None) -> None:
        """Fills the target from the start of the array."""
        self._copy("cuMemcpyHtoDAsync_v2", target.address, self._address, target.size, stream)

    def download(self, source: Buffer, stream: int | None = None) -> None:
        self._copy("cuMemcpyDtoHAsync_v2", self._address, source.address, source.size, stream)

    def _copy(self, function: str, target: int, source: int, size: int, stream: int | None) -> None:
        assert size <= self.array.size
        with self._gpu as gpu:
            gpu.driver.call(function, target, source, size, stream or gpu.stream)


def seconds(gpu: Gpu, work: Callable[[], object]) -> float:
    """What the GPU takes for the work that the function queues, by its own clock."""
    start, end = Event(gpu, is_timed=True), Event(gpu, is_timed=True)
    with gpu:
        start.record()
        work()
        end.record()
        end.synchronize()
        milliseconds: float = gpu.driver.get(c_float, "cuEventElapsedTime", start.handle, end.handle)
    return milliseconds / 1000
