"""One GPU: its memory, streams, loaded kernels and graphs."""

import ctypes
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import DeviceError, DeviceMemoryError
from quantkit.kernels.gpu import nvrtc
from quantkit.kernels.gpu.choices import Choices, defaults
from quantkit.kernels.gpu.driver import Constant, Driver, DriverCallError, LaunchAttribute, LaunchConfig
from quantkit.kernels.gpu.launch import ALIGNMENT, Binary, Buffer, Kernel, Launch, blocks_for
from quantkit.kernels.gpu.paths import FastPath

_MAX_BLOCKS = (1 << 31) - 1
_DEFAULT_SHARED_BYTES = 48 << 10
_PINNED_BYTES = 4 << 20
_FIRST_DRIVER_TO_CAPTURE_OVERLAP = 12030
_START_EARLY = LaunchAttribute(Constant.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, 0, (1,))
_capturing_threads: set[int] = set()


class Gpu:
    """Work is queued in order on one stream. `with gpu:` keeps other threads out, and may be nested."""

    __slots__ = ("__dict__", "__weakref__", "_choices", "avoided", "processors")  # a variant has its own

    def __init__(self, driver: Driver, ordinal: int) -> None:
        if not 0 <= ordinal < driver.device_count:
            raise DeviceError(
                f"There is no GPU cuda:{ordinal}: the driver sees {driver.device_count}, numbered from 0. "
                "`quantkit doctor` lists them."
            )
        self.driver, self.ordinal = driver, ordinal
        self._device = driver.get(c_int, "cuDeviceGet", ordinal)
        name = ctypes.create_string_buffer(256)
        driver.call("cuDeviceGetName", name, len(name), self._device)
        self.name = name.value.decode(errors="replace")
        major = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
        self.capability = 10 * major + self._attribute(Constant.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
        self.processors = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)
        self.l2_bytes = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)
        opt_in = self._attribute(Constant.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)
        self.shared_limit = max(opt_in, _DEFAULT_SHARED_BYTES)  # cards before Volta have no opt-in
        self._lock, self._depth = threading.RLock(), 0
        self._garbage: list[tuple[str, int]] = []
        self._functions: dict[Kernel, tuple[int, Binary]] = {}
        self._pinned_in_use = 0
        self._process = os.getpid()
        self.overlaps_kernels = driver.cuda_version >= _FIRST_DRIVER_TO_CAPTURE_OVERLAP
        self.avoided: frozenset[FastPath] = frozenset()
        self._choices: Choices | None = None

    def variant(
        self,
        avoided: frozenset[FastPath] | None = None,
        processors: int | None = None,
        choices: Choices | None = None,
    ) -> "Gpu":
        """The same card, stream and memory, for which kernels are chosen otherwise."""
        other = object.__new__(Gpu)
        other.__dict__ = self.__dict__
        other.avoided = self.avoided if avoided is None else avoided
        other.processors = processors or self.processors
        other._choices = choices or self._choices
        return other

    @property
    def choices(self) -> Choices:
        return self._choices or defaults(self.architecture)

    @cached_property
    def identity(self) -> tuple[object, ...]:
        """Of this very card, and of its driver."""
        uuid = ctypes.create_string_buffer(16)
        self.driver.call("cuDeviceGetUuid", uuid, self._device)
        return self.name, uuid.raw.hex(), self.driver.build()

    def __str__(self) -> str:
        return f"cuda:{self.ordinal} ({self.name}, capability {self.capability / 10:.1f})"

    def _attribute(self, attribute: Constant) -> int:
        value: int = self.driver.get(c_int, "cuDeviceGetAttribute", attribute, self._device)
        return value

    @cached_property
    def compiler(self) -> nvrtc.Compiler:
        return nvrtc.compiler_for(self.capability, self.driver.cuda_version)

    @property
    def architecture(self) -> int:
        """The capability that kernels are compiled for: the card's, or the nearest older one at hand."""
        return self.compiler.architecture

    @cached_property
    def _context(self) -> int:
        """The primary one, which torch uses too, so that its tensors can be read in place."""
        context: int = self.driver.get(c_void_p, "cuDevicePrimaryCtxRetain", self._device)
        return context

    @cached_property
    def stream(self) -> int:
        return self._new_stream()

    @cached_property
    def copy_stream(self) -> int:
        """For copies that overlap kernels. Only the events of `streams.py` order the two."""
        _ = self.stream  # which profilers then list first
        return self._new_stream()

    def _new_stream(self) -> int:
        with self:
            stream: int = self.driver.get(c_void_p, "cuStreamCreate", Constant.CU_STREAM_NON_BLOCKING)
        return stream

    @cached_property
    def _pinned(self) -> tuple[int, NDArray[np.uint8]]:
        """Small copies pass through here: the GPU reaches it directly, so the host need not wait."""
        address = self.driver.get(c_void_p, "cuMemAllocHost_v2", _PINNED_BYTES)
        view = np.ctypeslib.as_array((ctypes.c_ubyte * _PINNED_BYTES).from_address(address))
        return address, view

    def _take_pinned(self, size: int) -> tuple[int, NDArray[np.uint8]]:
        """It is free again after the next wait."""
        if self._pinned_in_use + size > _PINNED_BYTES:
            self.synchronize()
        (address, view), start = self._pinned, self._pinned_in_use
        self._pinned_in_use += blocks_for(size, ALIGNMENT) * ALIGNMENT
        return address + start, view[start : start + size]

    def __enter__(self) -> "Gpu":
        if os.getpid() != self._process:
            raise DeviceError(
                "A forked process cannot use its parent's GPU. Start it with multiprocessing's spawn method."
            )
        self._lock.acquire()
        self._depth += 1
        try:
            if self._depth == 1:
                self.driver.call("cuCtxPushCurrent_v2", self._context)
        except BaseException:
            self._depth -= 1
            self._lock.release()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            if self._depth == 1:
                with suppress(DriverCallError):  # after a fault every call fails, and the first has said why
                    self._collect()
                with suppress(DriverCallError):
                    self.driver.get(c_void_p, "cuCtxPopCurrent_v2")
        finally:
            self._depth -= 1
            self._lock.release()

    def free_with(self, owner: object, function: str, handle: int) -> None:
        weakref.finalize(owner, self._discard, function, handle).atexit = False

    def _discard(self, function: str, handle: int) -> None:
        """Python may collect an owner in the middle of a capture, when its thread may free on no GPU."""
        if os.getpid() != self._process:
            return
        self._garbage.append((function, handle))
        if threading.get_ident() not in _capturing_threads and self._lock.acquire(blocking=False):
            try:
                with suppress(DriverCallError), self:
                    pass
            finally:
                self._lock.release()

    def _collect(self) -> None:
        if self._garbage:
            self.synchronize()
            while self._garbage:
                self.driver.call(*self._garbage.pop())

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        free, total = c_size_t(), c_size_t()
        with self:
            self._collect()
            self.driver.call("cuMemGetInfo_v2", byref(free), byref(total))
        return free.value, total.value

    def out_of_memory(self, purpose: str, needed: int) -> DeviceMemoryError:
        free, total = self.memory()
        return DeviceMemoryError(
            f"{self} is out of memory: {needed / 1e6:,.0f} MB is needed for {purpose}, and "
            f"{free / 1e6:,.0f} of {total / 1e6:,.0f} MB is free. Use a smaller model or context, close "
            "other programs that use it, or use --device cpu."
        )

    def allocate(self, size: int, purpose: str = "working memory") -> Buffer:
        with self:
            self._collect()
            try:
                buffer = Buffer(self.driver.get(c_uint64, "cuMemAlloc_v2", max(size, 1)), size)
            except DeviceMemoryError as error:
                raise self.out_of_memory(purpose, size) from error
        self.free_with(buffer, "cuMemFree_v2", buffer.address)
        return buffer

    def zero(self, buffer: Buffer) -> None:
        with self:
            self.driver.call("cuMemsetD8Async", buffer.address, 0, buffer.size, self.stream)

    def upload(self, array: NDArray[Any], into: Buffer | None = None) -> Buffer:
        """The array has been read when this returns."""
        array = np.ascontiguousarray(array)
        buffer = self.allocate(array.nbytes) if into is None else into.part(0, array.nbytes)
        with self:
            is_small = 0 < array.nbytes <= _PINNED_BYTES // 4
            if is_small:
                address, view = self._take_pinned(array.nbytes)
                view[:] = array.reshape(-1).view(np.uint8)
            else:
                address = array.ctypes.data
            self.driver.call("cuMemcpyHtoDAsync_v2", buffer.address, address, array.nbytes, self.stream)
            if not is_small:
                self.synchronize()  # it may belong to a pinned tensor
        return buffer

    def download(self, buffer: Buffer, shape: Sequence[int], dtype: Any) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        assert array.nbytes <= buffer.size
        with self:
            is_small = 0 < array.nbytes <= _PINNED_BYTES // 2
            address, view = self._take_pinned(array.nbytes) if is_small else (array.ctypes.data, None)
            if array.size:
                self.driver.call("cuMemcpyDtoHAsync_v2", address, buffer.address, array.nbytes, self.stream)
            self.synchronize()
            if view is not None:
                array.reshape(-1).view(np.uint8)[:] = view
        return array

    def copy(self, target: Buffer, source: Buffer) -> None:
        assert source.size <= target.size
        with self:
            self.driver.call("cuMemcpyDtoDAsync_v2", target.address, source.address, source.size, self.stream)

    def synchronize(self) -> None:
        with self:
            self.driver.call("cuStreamSynchronize", self.stream)
            self._pinned_in_use = 0

    def load(self, kernel: Kernel) -> tuple[int, Binary]:
        if kernel not in self._functions:
            binary = kernel.build(self)
            with self:
                module = self.driver.get(c_void_p, "cuModuleLoadData", binary.image)
                function = self.driver.get(c_void_p, "cuModuleGetFunction", module, binary.entry.encode())
                if binary.shared_bytes:  # with the static part, it may pass the default limit
                    limit = Constant.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                    self.driver.call("cuFuncSetAttribute", function, limit, binary.shared_bytes)
            self._functions[kernel] = function, binary
        return self._functions[kernel]

    def run(self, launches: Iterable[Launch]) -> None:
        """A launch that the driver refuses raises here; a fault inside a kernel, at the next wait.

        The first launch never starts early, so all may read at once whatever earlier calls have written.
        """
        with self:
            self._launch_all(launches)

    def _launch_all(self, launches: Iterable[Launch]) -> None:
        """Not inline: from Python 3.12 on, Ctrl-C in a loop directly inside `with` can skip its exit."""
        may_overlap, overlaps = False, self.overlaps_kernels and FastPath.PDL not in self.avoided
        for launch in launches:
            if launch.blocks > _MAX_BLOCKS:
                raise DeviceError(f"A launch needs {launch.blocks:,} blocks. Pass fewer rows at a time.")
            if launch.blocks:
                function, binary = self.load(launch.kernel)
                shape = (launch.blocks, 1, 1, launch.threads or binary.threads, 1, 1, binary.shared_bytes)
                parameters = launch.parameters(binary.hidden_parameters)
                if may_overlap and binary.uses_pdl:
                    config = LaunchConfig(*shape, self.stream, ctypes.pointer(_START_EARLY), 1)
                    self.driver.call("cuLaunchKernelEx", byref(config), function, parameters, None)
                else:
                    self.driver.call("cuLaunchKernel", function, *shape, self.stream, parameters, None)
                may_overlap = overlaps

    def load_all(self, launches: Iterable[Launch]) -> None:
        for launch in launches:
            self.load(launch.kernel)

    def capture(self, launches: Sequence[Launch]) -> "Graph":
        with self:
            self.load_all(launches)
            recorded = self._record(launches)
            graph = Graph(self.driver.get(c_void_p, "cuGraphInstantiateWithFlags", recorded, 0), launches)
        self.free_with(graph, "cuGraphExecDestroy", graph.handle)
        return graph

    def _record(self, launches: Sequence[Launch]) -> c_void_p:
        """The recording is destroyed at the next collection."""
        recorded, mode = c_void_p(), Constant.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        _capturing_threads.add(threading.get_ident())
        try:
            self.driver.call("cuStreamBeginCapture_v2", self.stream, mode)
            self.run(launches)
        except BaseException:
            with suppress(DriverCallError):  # a spoiled capture ends with an error that would hide the cause
                self.driver.call("cuStreamEndCapture", self.stream, byref(recorded))
            raise
        else:
            self.driver.call("cuStreamEndCapture", self.stream, byref(recorded))
        finally:
            _capturing_threads.discard(threading.get_ident())
            if recorded.value:
                self._garbage.append(("cuGraphDestroy", recorded.value))
        return recorded

    def replay(self, graph: "Graph") -> None:
        with self:
            self.driver.call("cuGraphLaunch", graph.handle, self.stream)


class Graph:
    def __init__(self, handle: int, launches: Sequence[Launch]) -> None:
        self.handle = handle
        self._launches = tuple(launches)  # they keep their buffers alive


class Workspace:
    """Scratch that one operation after another may use. It grows to the largest request."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._buffer = Buffer(0, 0)

    def take(self, *sizes: int) -> list[Buffer]:
        """All of one operation's scratch at once: a later call hands the same memory out again."""
        starts = [0]
        for size in sizes[:-1]:
            starts.append(starts[-1] + blocks_for(size, ALIGNMENT) * ALIGNMENT)
        if starts[-1] + sizes[-1] > self._buffer.size:
            self._buffer = self._gpu.allocate(starts[-1] + sizes[-1])
        return [self._buffer.part(start, size) for start, size in zip(starts, sizes, strict=True)]


@cache
def open_driver() -> Driver:
    return Driver()


@cache
def open_gpu(ordinal: int) -> Gpu:
    return Gpu(open_driver(), ordinal)
