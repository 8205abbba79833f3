"""What stands in for a cubin: a short name for a library built by g++, or for a Python function."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, TypeAlias

from quantkit.kernels.cuda.source import CudaKernel
from tests.gpu.emulator.memory import Memory
from tests.gpu.emulator.toolchain import kernel_library

PythonKernel: TypeAlias = Callable[[int, list[int], Memory], None]


@dataclass(frozen=True)
class NativeKernel:
    kernel: CudaKernel
    architecture: int
    library: Path


IMAGES: dict[bytes, NativeKernel | PythonKernel] = {}


def register_kernel(run: PythonKernel) -> bytes:
    """An image whose launches call `run(blocks, slots, memory)`. An exception in it is a fault on the GPU."""
    image = f"emulated Python kernel {id(run)}".encode()
    IMAGES[image] = run
    return image


class EmulatedNvrtc:
    version = (12, 9)
    architectures: ClassVar = [61, 62, 70, 72, 75, 80, 86, 87, 89, 90, 100, 101, 103, 120, 121]

    def __str__(self) -> str:
        return "g++ in place of NVRTC 12.9"


@dataclass(frozen=True)
class EmulatedCompiler:
    nvrtc: EmulatedNvrtc
    architecture: int
    only_ptx: bool
    sources: Path

    def image(self, kernel: CudaKernel) -> bytes:
        library = kernel_library(kernel, self.architecture, self.sources)
        image = f"emulated {kernel} of {kernel.threads} for sm_{self.architecture}: {library.name}".encode()
        IMAGES[image] = NativeKernel(kernel, self.architecture, library)
        return image
