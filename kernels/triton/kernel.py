"""A Triton kernel: one template of `templates.py`, specialised by constants and compiled ahead of time."""

import hashlib
import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from quantkit.errors import DeviceError
from quantkit.kernels.common.cache import cached_code
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.launch import Binary
from quantkit.kernels.triton import check_installed, check_usable, installed_version
from quantkit.kernels.triton.layout import BlockLayout
from quantkit.reference.types import GGMLType

if TYPE_CHECKING:
    from quantkit.kernels.gpu.gpu import Gpu

HIDDEN_PARAMETERS = 2
"""Triton adds pointers to global and profiling scratch, which these kernels do not use."""


@dataclass(frozen=True)
class Compiled:
    entry: str
    cubin: bytes
    ptx: str
    shared_bytes: int


@dataclass(frozen=True)
class TritonKernel:
    name: str
    """Of the function in `templates.py`."""
    threads: int
    ggml_type: GGMLType | None = None
    constants: tuple[tuple[str, int | str], ...] = ()
    registers: int | None = None
    """Of a thread. Left to choose, the assembler may spill to fit one more block on a processor."""
    stages: int = Choices.triton_stages
    """Of a loop's pipeline of loads."""

    @classmethod
    def of(
        cls, name: str, threads: int, ggml_type: GGMLType | None = None, **constants: int | str
    ) -> "TritonKernel":
        return cls(name, threads, ggml_type, tuple(constants.items()))

    def __str__(self) -> str:
        parts = [self.ggml_type.name] if self.ggml_type else []
        return f"{self.name}({', '.join(parts + [f'{name}={value}' for name, value in self.constants])})"

    def compile(self, capability: int) -> Compiled:
        """Needs no GPU, and neither reads nor fills the cache."""
        check_installed()
        from quantkit.kernels.triton.compiler import compile_kernel

        return compile_kernel(self, capability)

    def binary(self, capability: int, *, only_ptx: bool = False) -> Binary:
        """Needs no GPU. Compiles unless the cache has the kernel."""

        def build() -> bytes:
            compiled = self.compile(capability)
            image = compiled.ptx.encode() + b"\0" if only_ptx else compiled.cubin
            return json.dumps([compiled.entry, compiled.shared_bytes]).encode() + b"\n" + image

        layout = self.ggml_type and vars(BlockLayout(self.ggml_type))
        identity = (_source_digest(), self, layout, installed_version(), capability, only_ptx)
        hardware = f"this GPU (sm_{capability}, Triton {installed_version()})"
        header, _, image = cached_code(f"triton_{self.name}", identity, hardware, build).partition(b"\n")
        entry, shared_bytes = json.loads(header)
        return Binary(image, entry, self.threads, shared_bytes, HIDDEN_PARAMETERS)

    def build(self, gpu: "Gpu") -> Binary:
        check_usable(gpu)
        # From 9.0 on, Triton's code runs only on the very capability that it was compiled for.
        capability = gpu.architecture if gpu.architecture < 90 else gpu.capability
        binary = self.binary(capability, only_ptx=capability // 10 != gpu.capability // 10)
        if binary.shared_bytes > gpu.shared_limit:
            raise DeviceError(
                f"Triton's {self} needs {binary.shared_bytes:,} bytes of shared memory, and {gpu} has "
                f"{gpu.shared_limit:,}. Use --backend cuda."
            )
        return binary


@cache
def _source_digest() -> str:
    """Of what the compiler reads: the modules that only choose and launch kernels are left out."""
    paths = sorted(Path(__file__).parent.glob("*.py"))
    sources = [path.read_bytes() for path in paths if path.stem not in ("catalog", "products")]
    return hashlib.sha256(repr(sources).encode()).hexdigest()
