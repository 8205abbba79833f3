"""The Triton backend. Triton itself is imported only to compile a kernel that the cache lacks."""

import os
import sys
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING

from quantkit.errors import DeviceError

if TYPE_CHECKING:
    from quantkit.kernels.cuda.gpu import Gpu

CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 120, 121)
"""Those that Triton compiles for."""

_SERIES = "3.6"
INSTALL = f'pip install "triton=={_SERIES}.*"'


@cache
def installed_version() -> str | None:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None


def check_installed() -> None:
    """Kernels are launched without Triton's runtime, so they rely on the calling convention of one series."""
    version = installed_version()
    if version is None and sys.platform != "linux":
        raise DeviceError("Triton is made for Linux only. Use --backend cuda.")
    if version is None:
        raise DeviceError(f"Triton is not installed. Use --backend cuda, or run: {INSTALL}")
    if not version.startswith(f"{_SERIES}."):
        raise DeviceError(
            f"Triton {version} is installed, and the kernels are tested with {_SERIES} only. "
            f"Use --backend cuda, or run: {INSTALL}"
        )
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        raise DeviceError("TRITON_INTERPRET is set, so Triton cannot compile. Unset it.")


def check_usable(gpu: "Gpu") -> None:
    if gpu.capability < CAPABILITIES[0]:
        raise DeviceError(f"{gpu} is too old for Triton, which needs capability 8.0. Use --backend cuda.")
    if gpu.capability not in CAPABILITIES:
        raise DeviceError(f"Triton {_SERIES} does not compile for {gpu}. Use --backend cuda.")
    check_installed()
    if gpu.architecture < CAPABILITIES[0]:
        raise DeviceError(
            f"QUANTKIT_CUDA_CAPABILITY asks for {gpu.architecture / 10:.1f}, and Triton needs 8.0. "
            "Unset it, or use --backend cuda."
        )
