"""The choice of device and backend."""

import importlib
import logging
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, DeviceError
from quantkit.kernels.names import BACKEND_NAMES, DEVICE_PATTERN
from quantkit.reference.types import GGMLType

if TYPE_CHECKING:
    from quantkit.kernels.cuda.arrays import GpuBackend

HOST_BACKENDS = {"reference": "quantkit.reference.operations", "cpu": "quantkit.kernels.cpu.operations"}
GPU_BACKENDS = {"triton": "quantkit.kernels.triton.products", "cuda": "quantkit.kernels.cuda.products"}

_LOG = logging.getLogger("quantkit")


class Backend(Protocol):
    """Arguments arrive checked, and no axis of `matmul` is empty."""

    def dequantize(self, data: NDArray[np.uint8], ggml_type: GGMLType) -> NDArray[Any]: ...

    def matmul(
        self, x: NDArray[np.float32], data: NDArray[np.uint8], ggml_type: GGMLType
    ) -> NDArray[np.float32]: ...


@dataclass(frozen=True)
class Choice:
    backend: str
    ordinal: int | None = None
    """Of the GPU."""

    @property
    def device(self) -> str:
        return "cpu" if self.ordinal is None else f"cuda:{self.ordinal}"

    def open(self) -> Backend:
        if self.ordinal is not None:
            return self.open_gpu()
        module: Backend = importlib.import_module(HOST_BACKENDS[self.backend])
        return module

    def open_gpu(self) -> "GpuBackend":
        """Raises DeviceError, with the remedy, unless the backend can run there. See also `proof`."""
        from quantkit.kernels.cuda.arrays import GpuBackend
        from quantkit.kernels.gpu.gpu import open_gpu

        with open_gpu(self.ordinal or 0) as gpu:
            _ = gpu.compiler
        if self.backend == "triton":
            importlib.import_module("quantkit.kernels.triton").check_usable(gpu)
        return GpuBackend(gpu, importlib.import_module(GPU_BACKENDS[self.backend]))


def asked_choice(device: str, backend: str) -> Choice | None:
    """What the user asked for, checked to be usable; None if they left both to us."""
    choice = named_choice(device, backend)
    if choice and choice.ordinal is not None:
        choice.open_gpu()
    return choice


def named_choice(device: str, backend: str) -> Choice | None:
    """The same, with no GPU opened."""
    device, backend = str(device).lower(), str(backend).lower()
    if not re.fullmatch(DEVICE_PATTERN, device):
        raise ArgumentError(f"There is no device {device!r}. Use auto, cpu or cuda[:N].")
    if backend not in BACKEND_NAMES:
        raise ArgumentError(f"There is no backend {backend!r}. Use one of: {', '.join(BACKEND_NAMES)}.")
    if device == backend == "auto":
        return None
    on_gpu = backend in GPU_BACKENDS if device == "auto" else device != "cpu"
    if backend in (HOST_BACKENDS if on_gpu else GPU_BACKENDS):
        raise ArgumentError(f"The {backend} backend does not run on device {device}. Leave one of them out.")
    if not on_gpu:
        return Choice("cpu" if backend == "auto" else backend)
    return Choice("cuda" if backend == "auto" else backend, int(device.partition(":")[2] or 0))


def best_choice(prove: Callable[[Choice], object]) -> Choice:
    """The first GPU, unless opening it or `prove` raises DeviceError. Then the CPU, saying why."""
    from quantkit.kernels.gpu.driver import NoDriverError

    try:
        gpu = Choice("cuda", 0).open_gpu().gpu
        prove(Choice("cuda", 0))
        _LOG.info("Using %s.", gpu)
        return Choice("cuda", 0)
    except NoDriverError:
        _LOG.info("Using the CPU: no NVIDIA driver was found.")
    except DeviceError as error:
        _LOG.warning("Using the CPU. %s", error)
    return Choice("cpu")
