"""NVIDIA's driver library through ctypes. A test holds every prototype and number here against cuda.h."""

import ctypes
import os
import sys
from contextlib import suppress
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from enum import IntEnum
from typing import Any

from quantkit.errors import DeviceError, DeviceMemoryError

_INT, _HANDLE, _SIZE = POINTER(c_int), POINTER(c_void_p), POINTER(c_size_t)


class LaunchAttribute(ctypes.Structure):
    """`value` is a union, of which we set the first int."""

    _fields_ = (("id", c_int), ("pad", c_int), ("value", c_int * 16))


class LaunchConfig(ctypes.Structure):
    _fields_ = (
        *((f"{part}Dim{axis}", c_uint) for part in ("grid", "block") for axis in "XYZ"),
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(LaunchAttribute)),
        ("numAttrs", c_uint),
    )


PROTOTYPES: dict[str, list[Any]] = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [_INT],
    "cuGetErrorName": [c_int, POINTER(c_char_p)],
    "cuDeviceGetCount": [_INT],
    "cuDeviceGet": [_INT, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceGetUuid": [c_void_p, c_int],
    "cuDeviceGetAttribute": [_INT, c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_HANDLE, c_int],
    "cuCtxPushCurrent_v2": [c_void_p],
    "cuCtxPopCurrent_v2": [_HANDLE],
    "cuMemGetInfo_v2": [_SIZE, _SIZE],
    "cuMemAlloc_v2": [POINTER(c_uint64), c_size_t],
    "cuMemFree_v2": [c_uint64],
    "cuMemAllocHost_v2": [_HANDLE, c_size_t],
    "cuMemFreeHost": [c_void_p],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync_v2": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuModuleLoadData": [_HANDLE, c_void_p],
    "cuModuleGetFunction": [_HANDLE, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, _HANDLE, _HANDLE],
    "cuLaunchKernelEx": [POINTER(LaunchConfig), c_void_p, _HANDLE, _HANDLE],
    "cuStreamCreate": [_HANDLE, c_uint],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuEventCreate": [_HANDLE, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventDestroy_v2": [c_void_p],
    "cuStreamBeginCapture_v2": [c_void_p, c_int],
    "cuStreamEndCapture": [c_void_p, _HANDLE],
    "cuGraphInstantiateWithFlags": [_HANDLE, c_void_p, c_uint64],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphDestroy": [c_void_p],
    "cuGraphExecDestroy": [c_void_p],
}


class Constant(IntEnum):
    CUDA_ERROR_OUT_OF_MEMORY = 2
    CUDA_ERROR_NO_DEVICE = 100
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16
    CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE = 38
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75
    CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76
    CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN = 97
    CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
    CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6
    CU_EVENT_DISABLE_TIMING = 2
    CU_STREAM_NON_BLOCKING = 1
    CU_STREAM_CAPTURE_MODE_THREAD_LOCAL = 1


class NoDriverError(DeviceError):
    """The machine has no NVIDIA driver, and so most likely no NVIDIA GPU."""


class DriverCallError(DeviceError):
    def __init__(self, message: str, code: int, cause: str) -> None:
        super().__init__(message)
        self.code, self.cause = code, cause


class DriverMemoryError(DriverCallError, DeviceMemoryError):
    """A context, a kernel's code and a graph all take memory too."""


def load_library() -> Any:
    name = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
    try:
        return ctypes.CDLL(name)
    except OSError as error:
        raise NoDriverError(
            f"No NVIDIA driver was found ({name} does not load). Install driver 525 or newer; in a "
            "container, start it with --gpus all."
        ) from error


def _library_path(function: Any) -> bytes | str:
    if sys.platform == "win32":
        return os.path.join(os.environ.get("SYSTEMROOT", ""), "System32", "nvcuda.dll")
    found = (c_char_p * 4)()  # Dl_info, which starts with the path
    ctypes.CDLL(None).dladdr(ctypes.cast(function, c_void_p), found)
    return found[0] or b""


class Driver:
    def __init__(self) -> None:
        library = load_library()
        try:
            self._functions = {name: getattr(library, name) for name in PROTOTYPES}
        except AttributeError as error:
            raise DeviceError("The NVIDIA driver is too old. Install driver 525 or newer.") from error
        for name, function in self._functions.items():
            function.argtypes, function.restype = PROTOTYPES[name], c_int
        try:
            self.call("cuInit", 0)
        except DriverCallError as error:
            remedy = (
                "Check that nvidia-smi lists a GPU, and that CUDA_VISIBLE_DEVICES does not hide it."
                if error.code == Constant.CUDA_ERROR_NO_DEVICE
                else "Check that nvidia-smi works; after a driver update, restart the machine."
            )
            raise DeviceError(
                f"The NVIDIA driver did not start ({self._name_of(error.code)}). {remedy}"
            ) from error
        self.cuda_version: int = self.get(c_int, "cuDriverGetVersion")
        """The newest CUDA that the driver runs, as 1000 * major + 10 * minor."""
        self.device_count: int = self.get(c_int, "cuDeviceGetCount")

    def build(self) -> tuple[int, ...]:
        """Many releases have one CUDA version, so the library's size and date tell them apart."""
        with suppress(OSError):
            found = os.stat(_library_path(self._functions["cuInit"]))
            return self.cuda_version, found.st_size, int(found.st_mtime)
        return (self.cuda_version,)

    def call(self, name: str, *arguments: object) -> None:
        code = self._functions[name](*arguments)
        if code == Constant.CUDA_ERROR_OUT_OF_MEMORY:
            raise DriverMemoryError(
                f"The GPU ran out of memory in {name}. Use a smaller model or context, close other programs "
                "that use it, or use --device cpu.",
                code,
                f"a lack of memory in {name}",
            )
        if code:
            cause = f"{self._name_of(code)} in {name}"
            raise DriverCallError(
                f"The GPU failed with {cause}. Run `quantkit doctor`, or use --device cpu.", code, cause
            )

    def get(self, kind: Any, name: str, *arguments: object) -> Any:
        """Call a function that gives its result through its first parameter."""
        result = kind()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def _name_of(self, code: int) -> str:
        text = c_char_p()
        self._functions["cuGetErrorName"](code, ctypes.byref(text))
        return text.value.decode() if text.value else f"error {code}"
