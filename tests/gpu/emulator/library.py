"""A stand-in for NVIDIA's driver library, which refuses what the documentation in cuda.h forbids.

`ordering.py` says when queued work is done. As on a GPU, a launch that faults succeeds, and later calls fail.
"""

import ctypes
import itertools
import mmap
import os
import struct
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.gpu.driver import PROTOTYPES
from tests.gpu.emulator.images import IMAGES, NativeKernel, PythonKernel
from tests.gpu.emulator.memory import AddressError, Memory
from tests.gpu.emulator.ordering import Mark, Order, Queue, Work
from tests.gpu.emulator.process import DeviceProcess, Grid, KernelFaultError

_Out: TypeAlias = Any
"""A ctypes pointer that receives a result."""
_T = TypeVar("_T")


class Result(IntEnum):
    """Each is `CUDA_ERROR_` and this name in cuda.h."""

    INVALID_VALUE = 1
    OUT_OF_MEMORY = 2
    NOT_INITIALIZED = 3
    DEINITIALIZED = 4
    NO_DEVICE = 100
    INVALID_DEVICE = 101
    INVALID_IMAGE = 200
    INVALID_CONTEXT = 201
    NO_BINARY_FOR_GPU = 209
    INVALID_HANDLE = 400
    ILLEGAL_STATE = 401
    NOT_FOUND = 500
    NOT_READY = 600
    ILLEGAL_ADDRESS = 700
    MISALIGNED_ADDRESS = 716
    LAUNCH_FAILED = 719
    NOT_SUPPORTED = 801
    STREAM_CAPTURE_UNSUPPORTED = 900
    STREAM_CAPTURE_INVALIDATED = 901
    STREAM_CAPTURE_WRONG_THREAD = 908
    UNKNOWN = 999


_NAMES = {int(result): f"CUDA_ERROR_{result.name}".encode() for result in Result} | {0: b"CUDA_SUCCESS"}
_DEFAULT_SHARED_BYTES = 48 << 10
# The most for one block, from the CUDA C++ Programming Guide's table of compute capabilities.
_SHARED_KIB = {70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99}
_PROGRAMMATIC_STREAM_SERIALIZATION = 6
_DISABLE_TIMING = 2
_WITHOUT_INIT = ("cuInit", "cuDriverGetVersion", "cuGetErrorName")


class _RefusedError(Exception):
    def __init__(self, result: Result, reason: str) -> None:
        super().__init__(reason)
        self.result = result


def _require(condition: object, reason: str, result: Result = Result.INVALID_VALUE) -> None:
    if not condition:
        raise _RefusedError(result, reason)


@dataclass(frozen=True)
class Launched:
    entry: str
    kernel: object
    """The `CudaKernel`, or the function given to `register_kernel`."""
    blocks: int
    slots: tuple[int, ...]
    overlaps: bool = False


class Device:
    """It is also its own primary context."""

    def __init__(self, ordinal: int) -> None:
        self.memory, self.order = Memory(ordinal), Order()
        self.fault: Result | None = None
        self.unsettled: set[int] = set()
        """The allocations that kernels can write, of those which an overlapping launch may find running."""

    @cached_property
    def process(self) -> DeviceProcess:
        return DeviceProcess(self.memory)

    def allocations(self, addresses: Iterable[int]) -> frozenset[int]:
        starts = set()
        for address in addresses:
            with suppress(AddressError):  # null, or freed since a capture
                starts.add(self.memory.allocation(address)[0])
        return frozenset(starts)

    def accesses(self, signature: str, slots: list[int]) -> list[frozenset[int]]:
        """The allocations that a launch can only read, and those that it can write."""
        pairs = list(zip(signature, slots, strict=False))
        return [self.allocations(slot for kind, slot in pairs if kind == wanted) for wanted in "pw"]

    def guards_for(self, signature: str, slots: list[int], overlaps: bool) -> dict[int, bool]:
        """What a launch may not write before it has waited, and whether it may read it."""
        if not overlaps:
            self.unsettled.clear()
        readable, writable = self.accesses(signature, slots)
        guards = {start: start not in self.unsettled for start in writable | (readable & self.unsettled)}
        self.unsettled |= writable
        return guards if overlaps else {}

    def close(self) -> None:
        if "process" in vars(self):
            self.process.close()
        self.memory.close()


@dataclass
class _Owned:
    device: Device


@dataclass
class _Module(_Owned):
    code: NativeKernel | PythonKernel
    number: int = 0
    static_bytes: int = 0
    signature: str = ""


@dataclass
class _Function(_Owned):
    module: _Module
    entry: str
    shared_limit: int
    """Of dynamic bytes."""


@dataclass
class _Graph(_Owned):
    work: list[Work] = field(default_factory=list)


@dataclass
class _Executable(_Owned):
    work: list[Work]


@dataclass
class _Stream(_Owned):
    queue: Queue
    capture: _Graph | None = None
    capturing_thread: int = 0
    invalidated: bool = False

    def submit(self, work: Work) -> None:
        if self.capture:
            self.capture.work.append(work)
        else:
            self.queue.submit(work)


@dataclass
class _Event(_Owned):
    is_timed: bool
    mark: Mark | None = None
    seconds: float | None = None
    """Once its stream has got there."""


_O = TypeVar("_O", bound=_Owned)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.contexts: list[int] = []
        self.escaped: BaseException | None = None


class Emulation:
    """Methods named as the driver's are its functions. Tests may read and change the public attributes."""

    def __init__(
        self,
        capability: int,
        memory: int,
        processors: int,
        devices: int,
        driver_version: int,
        reverse: bool,
        fill_limit: int,
    ) -> None:
        self.capability, self.capacity, self.processors = capability, memory, processors
        self.driver_version, self.reverse, self.fill_limit = driver_version, reverse, fill_limit
        self.shared_limit = _SHARED_KIB.get(capability, 48) << 10
        self.devices = [Device(ordinal) for ordinal in range(devices)]
        self.uuids = [os.urandom(16) for _ in self.devices]
        """New cards, so that no verdict on another test's is remembered."""
        self.calls: Counter[str] = Counter()
        self.launches: list[Launched] = []
        """Every kernel that has run, directly or from a graph."""
        self.uploaded_bytes = self.downloaded_bytes = 0
        """By the copies that the host has asked for. Replays of a graph add none."""
        self.seconds = 0.0
        self.cost: Callable[[Launched], float] = lambda launched: 1e-6 * (1 + launched.blocks)
        """What a launch adds to `seconds`, the clock that events read."""
        self.report = ""
        """About the last fault or refused call."""
        self.refusals: list[str] = []
        """Every call that broke a rule, even if the caller ignored the error."""
        self._initialized = self._closed = False
        self._objects: dict[int, object] = {}
        self._handles = itertools.count(0x7E0000000000, 0x100)  # truncating one to 32 bits makes it invalid
        self._contexts: dict[int, int] = {}
        self._streams: list[_Stream] = []
        self._pinned: dict[int, NDArray[np.uint8]] = {}
        self._unpinned: list[NDArray[np.uint8]] = []
        self._thread, self._lock = _ThreadState(), threading.RLock()
        self.library = SimpleNamespace(**{name: self._export(name) for name in PROTOTYPES})

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for device in self.devices:
                device.close()

    def _export(self, name: str) -> Any:
        function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *PROTOTYPES[name])(partial(self._call, name))
        function.errcheck, function.emulation = self._raise_escaped, self
        return function

    def _call(self, name: str, *arguments: object) -> int:
        try:
            with self._lock:
                if self._closed and name != "cuGetErrorName":
                    return Result.DEINITIALIZED  # buffers may be collected long after
                self.calls[name] += 1
                _require(
                    self._initialized or name in _WITHOUT_INIT, "cuInit comes first", Result.NOT_INITIALIZED
                )
                getattr(self, name)(*arguments)
                return 0
        except (_RefusedError, AddressError) as error:
            if str(error):
                self.refusals.append(f"{name}: {error}")
                self._publish(f"refused {name}: {error}")
            return error.result if isinstance(error, _RefusedError) else Result.INVALID_VALUE
        except BaseException as error:  # ctypes would print it and carry on
            self._thread.escaped = error
            return Result.UNKNOWN

    def _raise_escaped(self, result: int, *_: object) -> int:
        escaped, self._thread.escaped = self._thread.escaped, None
        if escaped:
            raise escaped
        return result

    def _publish(self, report: str) -> None:
        self.report = report
        print(f"Emulated GPU: {report}", file=sys.stderr)

    # Handles and contexts

    def _handle(self, target: object) -> int:
        handle = next(self._handles)
        self._objects[handle] = target
        return handle

    def _find(self, handle: int, kind: type[_T], result: Result = Result.INVALID_HANDLE) -> _T:
        found = self._objects.get(handle)
        if not isinstance(found, kind):
            raise _RefusedError(result, f"{handle} is no live {kind.__name__.strip('_').lower()}")
        return found

    def _own(self, handle: int, kind: type[_O]) -> _O:
        device, found = self._current(), self._find(handle, kind)
        _require(found.device is device, "the handle is of another context", Result.INVALID_HANDLE)
        return found

    def _current(self) -> Device:
        _require(self._thread.contexts, "this thread has no current context", Result.INVALID_CONTEXT)
        device = self._find(self._thread.contexts[-1], Device)
        if device.fault:
            raise _RefusedError(device.fault, "")
        return device

    def _outside_capture(self, waits_for: _Stream | None = None) -> Device:
        """A capturing thread may make no unsafe call on any device, and nobody may wait for its stream."""
        device = self._current()
        for stream in self._streams:
            if stream.capture and (stream is waits_for or stream.capturing_thread == threading.get_ident()):
                stream.invalidated = True
                raise _RefusedError(Result.STREAM_CAPTURE_UNSUPPORTED, "it is forbidden during a capture")
        return device

    def _check_ordinal(self, ordinal: int) -> None:
        _require(0 <= ordinal < len(self.devices), f"there is no device {ordinal}", Result.INVALID_DEVICE)

    def cuInit(self, flags: int) -> None:
        _require(flags == 0, "flags must be 0")
        _require(self.devices, "", Result.NO_DEVICE)
        self._initialized = True

    def cuDriverGetVersion(self, version: _Out) -> None:
        version[0] = self.driver_version

    def cuGetErrorName(self, code: int, name: _Out) -> None:
        name[0] = _NAMES.get(code)
        _require(code in _NAMES, "")

    def cuDeviceGetCount(self, count: _Out) -> None:
        count[0] = len(self.devices)

    def cuDeviceGet(self, device: _Out, ordinal: int) -> None:
        self._check_ordinal(ordinal)
        device[0] = ordinal

    def cuDeviceGetName(self, name: int, size: int, device: int) -> None:
        self._check_ordinal(device)
        _require(name and size > 0, "there is no room for the name")
        text = f"Emulated sm_{self.capability}".encode()[: size - 1] + b"\0"
        ctypes.memmove(name, text, len(text))

    def cuDeviceGetUuid(self, uuid: int, device: int) -> None:
        self._check_ordinal(device)
        ctypes.memmove(uuid, self.uuids[device], 16)

    def cuDeviceGetAttribute(self, value: _Out, attribute: int, device: int) -> None:
        self._check_ordinal(device)
        known = {
            16: self.processors,
            38: 1 << 16,
            75: self.capability // 10,
            76: self.capability % 10,
            97: self.shared_limit,
        }
        _require(attribute in known, f"attribute {attribute} is not emulated")
        value[0] = known[attribute]

    def cuDevicePrimaryCtxRetain(self, context: _Out, device: int) -> None:
        self._check_ordinal(device)
        _require(self.capacity, "", Result.OUT_OF_MEMORY)
        if device not in self._contexts:
            self._contexts[device] = self._handle(self.devices[device])
        context[0] = self._contexts[device]

    def cuCtxPushCurrent_v2(self, context: int) -> None:
        self._find(context, Device, Result.INVALID_CONTEXT)
        self._thread.contexts.append(context)

    def cuCtxPopCurrent_v2(self, context: _Out) -> None:
        _require(self._thread.contexts, "this thread has no current context", Result.INVALID_CONTEXT)
        popped = self._thread.contexts.pop()
        if context:
            context[0] = popped

    # Memory

    def cuMemGetInfo_v2(self, free: _Out, total: _Out) -> None:
        free[0], total[0] = max(self.capacity - self._current().memory.used, 0), self.capacity

    def cuMemAlloc_v2(self, address: _Out, size: int) -> None:
        memory = self._outside_capture().memory
        _require(size, "the size is 0")
        _require(memory.used + size <= self.capacity, "", Result.OUT_OF_MEMORY)
        address[0] = memory.allocate(size, fill=size <= self.fill_limit)

    def cuMemFree_v2(self, address: int) -> None:
        memory = self._outside_capture().memory
        _require(address in memory.sizes, f"{address:#x} is not the start of a live allocation")
        self._finish_all()
        memory.free(address)

    def cuMemAllocHost_v2(self, address: _Out, size: int) -> None:
        self._outside_capture()
        _require(size, "the size is 0")
        content = np.frombuffer(mmap.mmap(-1, size), np.uint8)
        content[:] = 0xFF
        address[0] = content.ctypes.data
        self._pinned[content.ctypes.data] = content

    def cuMemFreeHost(self, address: int) -> None:
        self._outside_capture()
        _require(address in self._pinned, f"{address or 0:#x} is not the start of live pinned memory")
        self._finish_all()
        self._unpinned.append(self._pinned.pop(address))  # a stale view reads NaN, and does not crash pytest
        self._unpinned[-1][:] = 0xFF

    def cuMemsetD8Async(self, address: int, value: int, size: int, stream: int) -> None:
        fill = partial(self._view(address, size).fill, value)
        self._queue(stream, Work(fill, writes=self._current().allocations([address])))
        self._settle(stream)

    def cuMemcpyHtoDAsync_v2(self, target: int, source: int, size: int, stream: int) -> None:
        host, written = _host(source, size), self._current().allocations([target])
        copy = Work(partial(np.copyto, self._view(target, size), host), writes=written, host_source=host)
        self._copy(stream, replace(copy, bus_bytes=size), self._is_pinned(source, size))
        self.uploaded_bytes += size

    def cuMemcpyDtoHAsync_v2(self, target: int, source: int, size: int, stream: int) -> None:
        copy = partial(np.copyto, _host(target, size), self._view(source, size))
        read = self._current().allocations([source])
        self._copy(stream, Work(copy, reads=read, bus_bytes=size), self._is_pinned(target, size))
        self.downloaded_bytes += size

    def _copy(self, stream: int, work: Work, is_pinned: bool) -> None:
        if is_pinned:
            self._queue(stream, work)
            self._settle(stream)
        else:
            _require(self._is_first(stream), "pageable memory makes the host wait, and so overlaps nothing")
            self.cuStreamSynchronize(stream)
            self._queue(stream, replace(work, bus_bytes=0, host_source=None))

    def _is_pinned(self, address: int | None, size: int) -> bool:
        for start, content in self._pinned.items():
            if address and start <= address < start + content.size:
                _require(address + size <= start + content.size, f"{size:,} bytes overrun the pinned memory")
                return True
        return False

    def cuMemcpyDtoDAsync_v2(self, target: int, source: int, size: int, stream: int) -> None:
        _require(abs(target - source) >= size, "the ranges overlap")
        copy = partial(np.copyto, self._view(target, size), self._view(source, size))
        read, written = (self._current().allocations([each]) for each in (source, target))
        self._queue(stream, Work(copy, read, written))
        self._settle(stream)

    def _view(self, address: int, size: int) -> NDArray[np.uint8]:
        memory = self._current().memory
        return memory.view(address, size) if size else np.empty(0, np.uint8)

    # Kernels

    def cuModuleLoadData(self, handle: _Out, image: int) -> None:
        device = self._outside_capture()
        _require(image, "the image is null")
        name = ctypes.string_at(image)
        _require(name in IMAGES, "the image was not built for the emulator", Result.INVALID_IMAGE)
        module = _Module(device, IMAGES[name])
        if isinstance(module.code, NativeKernel):
            fits = module.code.architecture <= self.capability
            _require(fits, "the image is for a newer GPU", Result.NO_BINARY_FOR_GPU)
            module.number, module.static_bytes, module.signature = device.process.load(module.code.library)
        handle[0] = self._handle(module)

    def cuModuleGetFunction(self, function: _Out, handle: int, entry: bytes) -> None:
        device, module = self._outside_capture(), self._own(handle, _Module)
        if isinstance(module.code, NativeKernel):
            _require(entry.decode() == module.code.kernel.name, f"{entry!r} is not in it", Result.NOT_FOUND)
        function[0] = self._handle(
            _Function(device, module, entry.decode(), max(_DEFAULT_SHARED_BYTES - module.static_bytes, 0))
        )

    def cuFuncSetAttribute(self, function: int, attribute: int, value: int) -> None:
        _require(attribute == 8, f"attribute {attribute} is not emulated")
        found = self._own(function, _Function)
        limit = self.shared_limit - found.module.static_bytes
        _require(0 <= value <= limit, f"a block of this kernel may have {limit:,} dynamic shared bytes")
        found.shared_limit = value

    def cuLaunchKernelEx(self, config: Any, handle: int, parameters: Any, extra: Any) -> None:
        _require(config, "the configuration is null")
        *shape, stream, attributes, count = struct.unpack("7IPPI", ctypes.string_at(config, 52))
        _require(count <= 1, "only one attribute is emulated")
        overlaps = 0
        if count:
            _require(attributes, "the attributes are null")
            attribute, overlaps = struct.unpack("i4xi", ctypes.string_at(attributes, 12))
            _require(
                attribute == _PROGRAMMATIC_STREAM_SERIALIZATION, f"attribute {attribute} is not emulated"
            )
            _require(
                self.capability >= 90, "launches overlap only from capability 9.0 on", Result.NOT_SUPPORTED
            )
        self.cuLaunchKernel(handle, *shape, stream, parameters, extra, overlaps=bool(overlaps))

    def cuLaunchKernel(self, handle: int, *rest: Any, overlaps: bool = False) -> None:
        blocks, grid_y, grid_z, threads, block_y, block_z, shared_bytes, stream, parameters, extra = rest
        function = self._own(handle, _Function)
        _require(grid_y == grid_z == block_y == block_z == 1, "only one dimension is emulated")
        _require(not extra, "`extra` is not emulated")
        _require(1 <= blocks < 1 << 31, f"a grid cannot have {blocks:,} blocks")
        _require(1 <= threads <= 1024, f"a block cannot have {threads:,} threads")
        _require(shared_bytes <= function.shared_limit, f"{shared_bytes:,} shared bytes are over the limit")
        pointers = itertools.takewhile(bool, (parameters[i] for i in itertools.count())) if parameters else ()
        slots = [ctypes.c_uint64.from_address(pointer).value for pointer in pointers]
        if isinstance(code := function.module.code, NativeKernel):
            _require(
                threads <= code.kernel.threads, f"{code.kernel} has at most {code.kernel.threads} threads"
            )
            _require(threads == code.kernel.threads or threads % 32 == 0, f"{threads} threads split a warp")
            waits = code.architecture >= 90 or not overlaps
            _require(
                waits,
                f"{code.kernel} is built for sm_{code.architecture}, and cannot wait for earlier kernels",
            )
            _check_arguments(str(code.kernel), function.module.signature, slots, function.device.memory)
        run = partial(self._run, function, Grid(blocks, threads, shared_bytes, overlaps), slots)
        reads, writes = function.device.accesses(function.module.signature, slots)
        self._queue(stream, Work(run, reads, writes, is_kernel=True))

    def _run(self, function: _Function, grid: Grid, slots: list[int]) -> None:
        device, code, blocks = function.device, function.module.code, grid.blocks
        if device.fault:
            return
        kernel = code.kernel if isinstance(code, NativeKernel) else code
        self.launches.append(Launched(function.entry, kernel, blocks, tuple(slots), grid.overlaps))
        self.seconds += self.cost(self.launches[-1])
        try:
            if isinstance(code, NativeKernel):
                guards = device.guards_for(function.module.signature, slots, grid.overlaps)
                device.process.launch(function.module.number, code.library, grid, slots, self.reverse, guards)
            else:
                device.unsettled.clear()
                code(blocks, list(slots), device.memory)
        except KernelFaultError as error:
            device.fault = _result_of(str(error))
            self._publish(f"{kernel} faulted in a grid of {blocks:,}.\n{error}")
        except Exception:
            device.fault = Result.LAUNCH_FAILED
            self._publish(f"{function.entry} faulted in a grid of {blocks:,}.\n{traceback.format_exc()}")

    # Streams and graphs

    def _queue(self, handle: int, work: Work) -> None:
        stream = self._own(handle, _Stream)
        _require(not stream.invalidated, "", Result.STREAM_CAPTURE_INVALIDATED)
        stream.submit(work)

    def _settle(self, stream: int) -> None:
        """Kernels overlap only kernels, so all before this point have ended when a later one starts."""
        if self._is_first(stream):
            self._queue(stream, Work(self._current().unsettled.clear))

    def _is_first(self, stream: int) -> bool:
        return self._own(stream, _Stream).queue is self._current().order.queues[0]

    def _finish(self, stream: _Stream) -> None:
        stream.device.order.host_waits(stream.queue.mark())
        stream.device.unsettled.clear()

    def _finish_all(self) -> None:
        for stream in self._streams:
            if stream.device is self._find(self._thread.contexts[-1], Device):
                self._finish(stream)

    def _spoil(self, device: Device, report: str) -> None:
        device.fault = Result.LAUNCH_FAILED
        self._publish(report)

    def cuStreamCreate(self, stream: _Out, flags: int) -> None:
        _require(flags in (0, 1), f"{flags} is no stream flag")
        device = self._current()
        self._streams.append(_Stream(device, Queue(device.order, partial(self._spoil, device))))
        stream[0] = self._handle(self._streams[-1])

    def cuStreamSynchronize(self, handle: int) -> None:
        stream = self._own(handle, _Stream)
        self._outside_capture(stream)
        self._finish(stream)
        self._current()  # which reports a fault

    def cuEventCreate(self, event: _Out, flags: int) -> None:
        _require(flags in (0, _DISABLE_TIMING), f"the flags {flags} are not emulated")
        event[0] = self._handle(_Event(self._current(), is_timed=not flags))

    def cuEventRecord(self, handle: int, stream: int) -> None:
        event, found = self._own(handle, _Event), self._own(stream, _Stream)
        _require(not found.capture, "events in graphs are not emulated")
        event.seconds = None
        found.submit(Work(lambda: setattr(event, "seconds", self.seconds)))
        self._settle(stream)
        event.mark = found.queue.mark()

    def cuStreamWaitEvent(self, stream: int, handle: int, flags: int) -> None:
        event, found = self._own(handle, _Event), self._own(stream, _Stream)
        _require(not flags and not found.capture, "flags, and events in graphs, are not emulated")
        if event.mark:
            found.queue.wait(event.mark)

    def cuEventSynchronize(self, handle: int) -> None:
        if mark := self._own(handle, _Event).mark:
            self._outside_capture().order.host_waits(mark)
        self._current()

    def cuEventElapsedTime(self, milliseconds: _Out, first: int, last: int) -> None:
        start, end = self._own(first, _Event), self._own(last, _Event)
        for event in (start, end):
            _require(event.is_timed and event.mark, "it is untimed or unrecorded", Result.INVALID_HANDLE)
            is_over = event.mark and event.device.order.is_awaited(event.mark)
            _require(is_over, "the host has not waited for it", Result.NOT_READY)
        milliseconds[0] = 1000 * ((end.seconds or 0) - (start.seconds or 0))

    def cuEventDestroy_v2(self, event: int) -> None:
        self._own(event, _Event)
        del self._objects[event]

    def cuStreamBeginCapture_v2(self, handle: int, mode: int) -> None:
        stream = self._own(handle, _Stream)
        _require(mode == 1, "only the thread-local mode is emulated")
        _require(not stream.capture, "the stream is being captured already", Result.ILLEGAL_STATE)
        stream.capture, stream.capturing_thread = _Graph(stream.device), threading.get_ident()

    def cuStreamEndCapture(self, handle: int, graph: _Out) -> None:
        stream = self._own(handle, _Stream)
        _require(stream.capture, "the stream is not being captured", Result.ILLEGAL_STATE)
        began_here = stream.capturing_thread == threading.get_ident()
        _require(began_here, "another thread began the capture", Result.STREAM_CAPTURE_WRONG_THREAD)
        captured, invalidated = stream.capture, stream.invalidated
        stream.capture, stream.invalidated, graph[0] = None, False, None
        _require(not invalidated, "", Result.STREAM_CAPTURE_INVALIDATED)
        graph[0] = self._handle(captured)

    def cuGraphInstantiateWithFlags(self, executable: _Out, graph: int, flags: int) -> None:
        _require(flags == 0, "flags are not emulated")
        executable[0] = self._handle(_Executable(self._outside_capture(), self._own(graph, _Graph).work))

    def cuGraphLaunch(self, executable: int, stream: int) -> None:
        self._outside_capture(self._own(stream, _Stream))
        found, queue = self._own(executable, _Executable), self._own(stream, _Stream)
        settle = Work(found.device.unsettled.clear)
        for work in (settle, *found.work, settle):
            queue.submit(work)

    def cuGraphDestroy(self, graph: int) -> None:
        self._own(graph, _Graph)
        del self._objects[graph]

    def cuGraphExecDestroy(self, executable: int) -> None:
        self._outside_capture()
        self._own(executable, _Executable)
        del self._objects[executable]


def _host(address: int, size: int) -> NDArray[np.uint8]:
    _require(address or not size, "the host pointer is null")
    return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(address or 0)), np.uint8)


def _check_arguments(kernel: str, signature: str, slots: list[int], memory: Memory) -> None:
    """A real driver would take any of these, and the kernel would read nonsense."""
    _require(len(slots) == len(signature), f"{kernel} takes {len(signature)} arguments, not {len(slots)}")
    for position, (kind, slot) in enumerate(zip(signature, slots, strict=True)):
        argument = f"argument {position} of {kernel}"
        if kind == "i":
            _require((slot + (1 << 31)) % (1 << 64) < 1 << 32, f"{argument} is {slot:,}, too much for an int")
        elif kind == "u":
            _require(slot < 1 << 32, f"{argument} is {slot:,}, too much for a u32")
        elif kind == "f":  # a small integer would be read as a subnormal number
            _require(slot == 0 or 1 << 23 <= slot < 1 << 32, f"{argument} is {slot:,}, not a float")
        elif kind in "pw" and slot:
            try:
                memory.allocation(slot)
            except AddressError as error:
                raise AddressError(f"{argument}: {error}") from error


def _result_of(report: str) -> Result:
    if "misaligned address" in report:
        return Result.MISALIGNED_ADDRESS
    if "AddressSanitizer" in report or "out of bounds" in report:
        return Result.ILLEGAL_ADDRESS
    return Result.LAUNCH_FAILED
