"""The Triton backend. Triton itself is imported only to compile a kernel that the cache lacks."""

import math
import os
import sys
from functools import cache
from importlib import metadata
from typing import TYPE_CHECKING

from quantkit.errors import DeviceError

if TYPE_CHECKING:
    from quantkit.kernels.gpu.gpu import Gpu

CAPABILITIES = (80, 86, 87, 89, 90, 100, 103, 120, 121)
"""Those that Triton compiles for."""

INSTALL = 'pip install "triton==3.6.*"'

_TRIED = {"3.6.": math.inf, "3.7.": 100, "3.8.": 100, "3.9.": 90}
"""For each version, the capability from which it assembles with CUDA 13's ptxas."""


@cache
def installed_version() -> str | None:
    try:
        return metadata.version("triton")
    except metadata.PackageNotFoundError:
        return None


def check_installed() -> None:
    """Kernels are launched without Triton's runtime, so they rely on its calling convention."""
    version = installed_version()
    if version is None and sys.platform != "linux":
        raise DeviceError("Triton is made for Linux only. Use --backend cuda.")
    if version is None:
        raise DeviceError(f"Triton is not installed. Use --backend cuda, or run: {INSTALL}")
    if not version.startswith(tuple(_TRIED)):
        raise DeviceError(
            f"Triton {version} is installed, and the kernels need one from 3.6 to 3.9. "
            f"Use --backend cuda, or run: {INSTALL}"
        )
    if os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y"):
        raise DeviceError("TRITON_INTERPRET is set, so Triton cannot compile. Unset it.")


def check_usable(gpu: "Gpu") -> None:
    if gpu.capability < CAPABILITIES[0]:
        raise DeviceError(f"{gpu} is too old for Triton, which needs capability 8.0. Use --backend cuda.")
    if gpu.capability not in CAPABILITIES:
        raise DeviceError(f"The Triton kernels are not made for {gpu}. Use --backend cuda.")
    check_installed()
    if gpu.capability >= _TRIED[str(installed_version())[:4]] and gpu.driver.cuda_version < 13000:
        raise DeviceError(
            f"Triton {installed_version()} compiles for {gpu} with CUDA 13. Install driver 580 or newer, "
            f"use --backend cuda, or run: {INSTALL}"
        )
    if gpu.architecture < CAPABILITIES[0]:
        raise DeviceError(
            f"QUANTKIT_CUDA_CAPABILITY asks for {gpu.architecture / 10:.1f}, and Triton needs 8.0. "
            "Unset it, or use --backend cuda."
        )
