"""The backends behind `dequantize` and `matmul`, and the choice between them."""

import importlib
import re
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from quantkit.errors import ArgumentError, UnsupportedError
from quantkit.reference.types import GGMLType

BACKEND_NAMES = ("auto", "reference", "cpu", "triton", "cuda")

_MODULES = {"reference": "quantkit.reference.operations", "cpu": "quantkit.kernels.cpu.operations"}


class Backend(Protocol):
    """Arguments arrive checked, and no axis of `matmul` is empty."""

    def dequantize(self, data: NDArray[np.uint8], ggml_type: GGMLType) -> NDArray[np.float32]: ...

    def matmul(
        self, x: NDArray[np.float32], data: NDArray[np.uint8], ggml_type: GGMLType
    ) -> NDArray[np.float32]: ...


def choose_backend(device: str = "auto", backend: str = "auto") -> str:
    device, backend = str(device).lower(), str(backend).lower()
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", device):
        raise ArgumentError(f"There is no device {device!r}. Use auto, cpu or cuda[:N].")
    if backend not in BACKEND_NAMES:
        raise ArgumentError(f"There is no backend {backend!r}. Use one of: {', '.join(BACKEND_NAMES)}.")
    if device.startswith("cuda"):
        raise UnsupportedError(
            f"This version of quantkit has no GPU kernels for device {device}. Use device cpu."
        )
    if backend not in ("auto", *_MODULES):
        raise UnsupportedError(f"This version of quantkit has no {backend} kernels. Use backend cpu.")
    return "cpu" if backend == "auto" else backend


def backend_named(name: str) -> Backend:
    module: Backend = importlib.import_module(_MODULES[choose_backend(backend=name)])
    return module
