"""A GPU made of CPU: the real host code on a fake driver, and the real .cu sources under ASan and UBSan."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from quantkit.kernels.cuda.source import SOURCES
from quantkit.kernels.gpu import driver, nvrtc
from quantkit.kernels.gpu.gpu import Gpu, open_driver, open_gpu
from tests.gpu.emulator.images import EmulatedCompiler, EmulatedNvrtc, register_kernel
from tests.gpu.emulator.library import Emulation
from tests.gpu.emulator.memory import Memory
from tests.gpu.emulator.toolchain import BuildError, EmulatorMissingError, device_program

__all__ = [
    "BuildError",
    "Emulation",
    "EmulatorMissingError",
    "Memory",
    "emulated_driver",
    "emulated_gpu",
    "emulation_of",
    "register_kernel",
]

_real_compiler_for = nvrtc.compiler_for


@contextmanager
def emulated_driver(
    capability: int = 80,
    *,
    memory: int = 16 << 30,
    processors: int = 4,
    devices: int = 1,
    driver_version: int = 12090,
    reverse: bool = False,
    sources: Path = SOURCES,
    fill_limit: int = 256 << 20,
) -> Iterator[Emulation]:
    """Put the fake driver and compiler in place, and open nothing.

    `reverse` runs blocks, warps and lanes last to first. `sources` replaces kernels/cuda/src. New memory
    holds 0xFF bytes, but allocations over `fill_limit` hold zeros and take RAM only where they are touched.
    """
    device_program()

    def compiler_for(capability: int, driver_version: int) -> EmulatedCompiler:
        with patch.object(nvrtc, "installed", lambda: [EmulatedNvrtc()]):
            chosen = _real_compiler_for(capability, driver_version)
        return EmulatedCompiler(EmulatedNvrtc(), chosen.architecture, chosen.only_ptx, sources)

    emulation = Emulation(capability, memory, processors, devices, driver_version, reverse, fill_limit)
    with ExitStack() as stack:
        stack.callback(emulation.close)
        stack.enter_context(patch.object(driver, "load_library", lambda: emulation.library))
        stack.enter_context(patch.object(nvrtc, "compiler_for", compiler_for))
        for opener in (open_driver, open_gpu):
            opener.cache_clear()
            stack.callback(opener.cache_clear)
        yield emulation


@contextmanager
def emulated_gpu(capability: int = 80, **options: Any) -> Iterator[Gpu]:
    """Inside, `cuda:N` is emulated for all of quantkit. `emulated_driver` has the options."""
    with emulated_driver(capability, **options):
        yield open_gpu(0)


def emulation_of(gpu: Gpu) -> Emulation:
    emulation: Emulation = gpu.driver._functions["cuInit"].emulation
    return emulation
