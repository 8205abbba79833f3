"""The driver layer against NVIDIA's cuda.h, and `Gpu` on a fake driver that enforces its documentation."""

import ctypes
import gc
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import metadata

import numpy as np
import pytest

from quantkit.errors import DeviceError, DeviceMemoryError
from quantkit.kernels.gpu import driver
from quantkit.kernels.gpu.driver import (
    PROTOTYPES,
    Constant,
    DriverCallError,
    LaunchAttribute,
    LaunchConfig,
    NoDriverError,
)
from quantkit.kernels.gpu.gpu import Workspace, open_driver, open_gpu
from quantkit.kernels.gpu.launch import Binary, Launch
from tests.gpu.emulator import EmulatorMissingError, emulated_driver, emulation_of, register_kernel
from tests.gpu.emulator.library import Result

DESCRIBE = r"""
#include <cuda.h>
#include <stddef.h>
#include <stdio.h>
#include <type_traits>
#define QUOTE(name) #name
#define EXPANDED(name) QUOTE(name)
template <class T> void describe() {
  using Target = std::remove_cv_t<std::remove_pointer_t<T>>;
  if constexpr (std::is_floating_point_v<T>) {
    printf("f%zu", sizeof(T));
  } else if constexpr (!std::is_pointer_v<T>) {
    static_assert(std::is_integral_v<T> || std::is_enum_v<T>);
    printf("%c%zu", std::is_unsigned_v<T> ? 'u' : 'i', sizeof(T));
  } else if constexpr (std::is_void_v<Target> || std::is_class_v<Target> || std::is_same_v<Target, char>) {
    printf("address");
  } else {
    printf("*"), describe<Target>();
  }
}
template <class... T> void function(const char* name, CUresult (*)(T...)) {
  printf("%s", name), ((printf(" "), describe<T>()), ...), puts("");
}
static_assert(sizeof(CUresult) == sizeof(int));
"""


def describe(kind):
    if kind in (ctypes.c_void_p, ctypes.c_char_p):
        return "address"
    if hasattr(kind, "contents"):
        return "address" if issubclass(kind._type_, ctypes.Structure) else "*" + describe(kind._type_)
    if kind is ctypes.c_float:
        return "f4"
    return f"{'u' if kind(-1).value > 0 else 'i'}{ctypes.sizeof(kind)}"


@pytest.fixture
def ask_cuda_h(tmp_path):
    """The lines that C++ statements print."""
    try:
        include = metadata.distribution("nvidia-cuda-runtime-cu12").locate_file("nvidia/cuda_runtime/include")
    except metadata.PackageNotFoundError:
        pytest.skip("cuda.h comes with nvidia-cuda-runtime-cu12, which is not installed")
    if not shutil.which("g++"):
        pytest.skip("reading cuda.h needs g++")

    def ask(statements):
        program = f"{DESCRIBE}int main() {{ {' '.join(statements)} }}"
        command = ["g++", "-std=c++17", "-I", include, "-x", "c++", "-", "-o", tmp_path / "ask"]
        subprocess.run(command, input=program, text=True, check=True)
        return subprocess.check_output([tmp_path / "ask"], text=True).splitlines()

    return ask


def test_prototypes_and_versioned_names_are_those_of_cuda_h(ask_cuda_h):
    documented = [name.removesuffix("_v2") for name in PROTOTYPES]
    got = ask_cuda_h(f"function(EXPANDED({name}), (decltype(&{name}))0);" for name in documented)
    assert got == [" ".join([name, *map(describe, kinds)]) for name, kinds in PROTOTYPES.items()]


def test_structures_are_laid_out_as_in_cuda_h(ask_cuda_h):
    ours = {"offsetof(CUlaunchAttributeValue, programmaticStreamSerializationAllowed)": 0}
    for name, structure in {"CUlaunchConfig": LaunchConfig, "CUlaunchAttribute": LaunchAttribute}.items():
        ours[f"sizeof({name})"] = ctypes.sizeof(structure)
        for field, kind in structure._fields_:
            ours[f"offsetof({name}, {field})"] = getattr(structure, field).offset
            ours[f"sizeof({name}::{field})"] = ctypes.sizeof(kind)
    got = ask_cuda_h(f'printf("%zu\\n", {expression});' for expression in ours)
    assert dict(zip(ours, map(int, got), strict=True)) == ours


def test_constants_are_those_of_cuda_h(ask_cuda_h):
    ours = {**Constant.__members__, **{f"CUDA_ERROR_{result.name}": result for result in Result}}
    got = ask_cuda_h(f'printf("%d\\n", (int){name});' for name in ours)
    assert dict(zip(ours, map(int, got), strict=True)) == ours


@pytest.fixture
def emulate():
    """Afterwards, no rule of the driver may have been broken, unless the test cleared `refusals`."""
    emulations = []
    with ExitStack() as stack:

        def emulate(*arguments, **options):
            try:
                emulations.append(stack.enter_context(emulated_driver(*arguments, **options)))
            except EmulatorMissingError as error:
                pytest.skip(str(error))
            return emulations[-1]

        yield emulate
    assert not [refusal for emulation in emulations for refusal in emulation.refusals]


@pytest.fixture
def gpu(emulate):
    emulate(memory=10_000_000, devices=2)
    return open_gpu(0)


def add(blocks, slots, memory):
    memory.view(slots[0], 4).view(np.int32)[0] += blocks * slots[1]


@dataclass(frozen=True)
class Add:
    threads: int = 32
    shared_bytes: int = 0

    def build(self, gpu):
        return Binary(register_kernel(add), "add", self.threads, self.shared_bytes, hidden_parameters=2)


def counter(gpu):
    return gpu.upload(np.zeros(1, np.int32))


def value_of(gpu, buffer):
    return gpu.download(buffer, [1], np.int32)[0]


def test_no_driver(monkeypatch):
    def refuse(name):
        raise OSError(name)

    monkeypatch.setattr(ctypes, "CDLL", refuse)
    with pytest.raises(NoDriverError, match=r"No NVIDIA driver .* Install driver 525"):
        driver.Driver()


def test_a_driver_that_lacks_a_function(emulate):
    del emulate().library.cuGraphInstantiateWithFlags
    with pytest.raises(DeviceError, match="too old"):
        open_driver()


def test_no_device(emulate):
    emulate(devices=0)
    with pytest.raises(DeviceError, match=r"CUDA_ERROR_NO_DEVICE.*CUDA_VISIBLE_DEVICES"):
        open_gpu(0)


@pytest.mark.parametrize("ordinal", [-1, 2])
def test_no_such_device(gpu, ordinal):
    with pytest.raises(DeviceError, match=f"no GPU cuda:{ordinal}: the driver sees 2"):
        open_gpu(ordinal)


def test_describing_a_gpu_makes_no_context(emulate):
    emulation = emulate(86, processors=82, driver_version=12040)
    gpu = open_gpu(0)
    assert str(gpu) == "cuda:0 (Emulated sm_86, capability 8.6)"
    assert (gpu.architecture, gpu.processors, gpu.shared_limit) == (86, 82, 99 << 10)
    assert gpu.driver.cuda_version == 12040
    assert not emulation.calls["cuDevicePrimaryCtxRetain"]


def test_copies_and_parts(gpu):
    values = np.arange(12, dtype=np.int32).reshape(3, 4)
    first, second = gpu.upload(values.T), gpu.allocate(48)
    gpu.copy(second, first)
    gpu.zero(second.part(4, 8))
    gpu.upload(np.int32([-1]), second.part(44))
    assert gpu.download(second, [12], np.int32).tolist() == [0, 0, 0, 1, 5, 9, 2, 6, 10, 3, 7, -1]


def test_empty_arrays(gpu):
    buffer = gpu.upload(np.zeros((0, 4), np.float32))
    gpu.zero(buffer)
    gpu.copy(gpu.allocate(0), buffer)
    gpu.run([Launch(Add(), 0, buffer, 1)])
    assert gpu.download(buffer, [0, 4], np.float32).shape == (0, 4)
    assert not emulation_of(gpu).launches


def test_out_of_memory_says_what_was_needed_and_free(gpu):
    held = gpu.allocate(7_000_000)
    with pytest.raises(DeviceMemoryError, match="4 MB is needed for the KV cache, and 3 of 10 MB is free"):
        gpu.allocate(4_000_000, "the KV cache")
    del held
    assert gpu.allocate(10_000_000).size == 10_000_000


def test_a_gpu_too_full_for_a_context(emulate):
    emulate(memory=0)
    with pytest.raises(DeviceMemoryError, match=r"out of memory.*other programs"):
        open_gpu(0).allocate(1)


def test_memory_lives_as_long_as_a_part_or_a_graph_needs_it(gpu):
    part = gpu.allocate(1000).part(256, 4)
    launches = [Launch(Add(), 1, counter(gpu), 1)]
    graph = gpu.capture(launches)
    launches.clear()
    assert gpu.memory() == (10_000_000 - 1004, 10_000_000)
    del part, graph
    assert gpu.memory()[0] == 10_000_000
    calls = emulation_of(gpu).calls
    assert calls["cuGraphDestroy"] == calls["cuGraphExecDestroy"] == 1


def test_workspace_is_aligned_and_grows(gpu):
    workspace = Workspace(gpu)
    first, second = workspace.take(10, 300)
    assert (second.address - first.address, second.size) == (256, 300)
    assert workspace.take(500)[0].address == first.address
    assert workspace.take(600)[0].address != first.address


def test_a_graph_runs_only_when_replayed_and_a_kernel_loads_once(gpu):
    total = counter(gpu)
    graph = gpu.capture([Launch(Add(), 2, total, 10), Launch(Add(), 1, total, 3)])
    assert value_of(gpu, total) == 0
    gpu.replay(graph)
    gpu.replay(graph)
    assert value_of(gpu, total) == 46
    emulation = emulation_of(gpu)
    assert emulation.launches[0].slots == (total.address, 10, 0, 0)
    assert (emulation.calls["cuModuleLoadData"], emulation.calls["cuLaunchKernel"]) == (1, 2)


@pytest.mark.parametrize("owner", [0, 1], ids=["same-gpu", "other-gpu"])
def test_a_buffer_collected_during_a_capture_is_freed_later(gpu, owner):
    doomed, total = [open_gpu(owner).allocate(1000)], counter(gpu)

    class Collecting(Launch):
        def parameters(self, hidden):
            doomed.clear()
            return super().parameters(hidden)

    gpu.replay(gpu.capture([Collecting(Add(), 1, total, 5)]))
    assert value_of(gpu, total) == 5
    del total
    assert open_gpu(owner).memory()[0] == 10_000_000


@pytest.mark.parametrize("submit", ["run", "capture"])
def test_a_refused_launch_raises_at_that_call_and_spoils_nothing(gpu, submit):
    total = counter(gpu)
    with pytest.raises(DeviceError, match="INVALID_VALUE in cuLaunchKernel"):
        getattr(gpu, submit)([Launch(Add(threads=2048), 1, total, 1)])
    assert "2,048 threads" in emulation_of(gpu).refusals.pop()
    with pytest.raises(DeviceError, match="2,147,483,648 blocks"):
        getattr(gpu, submit)([Launch(Add(), 1 << 31, total, 1)])
    gpu.run([Launch(Add(), 65536, total, 1)])
    assert value_of(gpu, total) == 65536


def test_a_spoiled_capture_reports_its_first_error(gpu):
    class Allocating(Launch):
        def parameters(self, hidden):
            gpu.allocate(1)

    with gpu:
        with pytest.raises(DeviceError, match="STREAM_CAPTURE_UNSUPPORTED in cuMemAlloc"):
            gpu.capture([Allocating(Add(), 1)])
        assert "during a capture" in emulation_of(gpu).refusals.pop()
        assert value_of(gpu, counter(gpu)) == 0


@pytest.mark.parametrize(("capability", "kib"), [(61, 48), (75, 64), (86, 99), (90, 227)])
def test_all_of_the_shared_memory_can_be_used(emulate, capability, kib):
    emulation, gpu = emulate(capability), open_gpu(0)
    total = counter(gpu)
    gpu.run([Launch(Add(shared_bytes=kib << 10), 1, total, 1)])
    assert value_of(gpu, total) == 1
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        gpu.run([Launch(Add(shared_bytes=(kib << 10) + 1), 1, total, 1)])
    assert "shared bytes" in emulation.refusals.pop()


def test_a_fault_raises_at_the_next_wait_and_only_on_its_gpu(gpu):
    other = open_gpu(1)
    foreign = counter(other)
    gpu.run([Launch(Add(), 1, foreign, 1)])
    with pytest.raises(DeviceError, match="LAUNCH_FAILED in cuStreamSynchronize"):
        gpu.synchronize()
    assert "no live allocation of this GPU" in emulation_of(gpu).report
    with gpu:
        other.run([Launch(Add(), 1, foreign, 7)])
    assert value_of(other, foreign) == 7


def test_threads_share_a_gpu(gpu):
    total, together = counter(gpu), threading.Barrier(4)

    def work(amount):
        together.wait()
        for _ in range(25):
            own = counter(gpu)
            gpu.replay(gpu.capture([Launch(Add(), 1, total, amount), Launch(Add(), 1, own, amount)]))
            assert value_of(gpu, own) == amount

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, [1, 2, 3, 4]))
    finally:
        sys.setswitchinterval(interval)
    gc.collect()
    assert value_of(gpu, total) == 250
    assert gpu.memory()[0] == 10_000_000 - 4
    calls = emulation_of(gpu).calls
    assert calls["cuCtxPushCurrent_v2"] == calls["cuCtxPopCurrent_v2"]
    assert calls["cuDevicePrimaryCtxRetain"] == calls["cuStreamCreate"] == 1


def pinned_int(gpu):
    address = gpu.driver.get(ctypes.c_void_p, "cuMemAllocHost_v2", 4)
    return address, ctypes.c_int.from_address(address)


@pytest.mark.parametrize("captured", [False, True], ids=["direct", "graph"])
def test_pinned_copies_happen_in_order_by_the_next_wait(gpu, captured):
    total, call, stream = counter(gpu), gpu.driver.call, gpu.stream
    gpu.load(Add())
    with gpu:
        address, host = pinned_int(gpu)
        host.value = 1 if captured else 30
        if captured:
            call("cuStreamBeginCapture_v2", stream, Constant.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        call("cuMemcpyHtoDAsync_v2", total.address, address, 4, stream)
        gpu.run([Launch(Add(), 1, total, 5)])
        call("cuMemcpyDtoHAsync_v2", address, total.address, 4, stream)
        if captured:
            call("cuStreamEndCapture", stream, ctypes.byref(graph := ctypes.c_void_p()))
            host.value = 30
            call(
                "cuGraphLaunch",
                gpu.driver.get(ctypes.c_void_p, "cuGraphInstantiateWithFlags", graph, 0),
                stream,
            )
        assert host.value == 30
        gpu.synchronize()
        assert host.value == 35
        call("cuMemFreeHost", address)


def test_misuse_of_pinned_memory_is_reported(gpu):
    buffer, call, emulation = gpu.allocate(8), gpu.driver.call, emulation_of(gpu)
    with gpu:
        address, host = pinned_int(gpu)
        with pytest.raises(DeviceError, match="INVALID_VALUE"):
            call("cuMemcpyHtoDAsync_v2", buffer.address, address, 5, gpu.stream)
        assert "overrun" in emulation.refusals.pop()
        with pytest.raises(DeviceError, match="INVALID_VALUE"):
            call("cuMemFreeHost", address + 1)
        assert "not the start" in emulation.refusals.pop()
        call("cuMemcpyHtoDAsync_v2", buffer.address, address, 4, gpu.stream)
        host.value = 1
        with pytest.raises(DeviceError, match="LAUNCH_FAILED"):
            gpu.synchronize()
    assert "changed pinned memory" in emulation.report


def test_more_small_uploads_than_pinned_memory_holds(gpu):
    values = np.random.default_rng(0).integers(0, 256, (9, 1_000_000), np.uint8)
    buffer = gpu.allocate(values.size)
    for number, row in enumerate(values):
        gpu.upload(row, buffer.part(number * row.size))
    np.testing.assert_array_equal(gpu.download(buffer, values.shape, np.uint8), values)


@pytest.mark.parametrize(
    ("capability", "attributes", "refusal"),
    [
        (80, [], ""),
        (90, [6], ""),
        (89, [6], "capability 9.0"),
        (90, [4], "attribute 4"),
        (90, [6, 6], "only one"),
    ],
)
def test_attributes_of_a_launch(emulate, capability, attributes, refusal):
    emulation, gpu = emulate(capability), open_gpu(0)
    total, (function, _) = counter(gpu), gpu.load(Add())
    array = (LaunchAttribute * 2)(*(LaunchAttribute(number, 0, (1,)) for number in attributes))
    with gpu:
        config = LaunchConfig(3, 1, 1, 32, 1, 1, 0, gpu.stream, array, len(attributes))
        parameters = Launch(Add(), 3, total, 5).parameters(0)
        emulation.library.cuLaunchKernelEx(ctypes.byref(config), function, parameters, None)
    assert value_of(gpu, total) == (0 if refusal else 15)
    if refusal:
        assert refusal in emulation.refusals.pop()
    else:
        assert emulation.launches[0].overlaps == bool(attributes)


def test_the_fake_driver_refuses_what_the_documentation_forbids(emulate):
    emulation = emulate(devices=2)
    assert emulation.library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == Result.NOT_INITIALIZED
    gpu, other = open_gpu(0), open_gpu(1)
    buffer, host, out = counter(gpu), ctypes.create_string_buffer(8), ctypes.byref(ctypes.c_uint64())
    other.synchronize()

    def refused(name, *arguments):
        with pytest.raises(DriverCallError) as caught:
            gpu.driver.call(name, *arguments)
        return caught.value.code

    assert refused("cuMemAlloc_v2", out, 4) == Result.INVALID_CONTEXT
    with gpu:
        assert refused("cuMemAlloc_v2", out, 0) == Result.INVALID_VALUE
        assert refused("cuMemFree_v2", buffer.address + 1) == Result.INVALID_VALUE
        assert refused("cuMemcpyDtoHAsync_v2", host, buffer.address, 5, gpu.stream) == Result.INVALID_VALUE
        assert refused("cuStreamSynchronize", gpu.stream & 0xFFFFFFFF) == Result.INVALID_HANDLE
        assert refused("cuStreamSynchronize", other.stream) == Result.INVALID_HANDLE
        assert refused("cuModuleLoadData", ctypes.byref(ctypes.c_void_p()), b"?") == Result.INVALID_IMAGE
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(refused, "cuMemAlloc_v2", out, 4).result() == Result.INVALID_CONTEXT
    assert len(emulation.refusals) == 9
    emulation.refusals.clear()
