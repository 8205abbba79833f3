"""One cell of the kernel matrix: a type, an operation, a backend and a capability."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from quantkit.kernels.checks import CHECKS
from quantkit.kernels.cuda import catalog as cuda_catalog
from quantkit.kernels.cuda.recurrent import recurrent_kernels
from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.launch import Kernel
from quantkit.kernels.harness import gpu_backend
from quantkit.kernels.triton import catalog as triton_catalog
from quantkit.kernels.triton.kernel import TritonKernel
from quantkit.reference.types import type_named
from tests.gpu.cards import card
from tests.gpu.compiled import check_compiled
from tests.gpu.recurrent_checks import RECURRENT_CHECKS

CAPABILITIES = {"cuda": cuda_catalog.CAPABILITIES, "triton": cuda_catalog.CAPABILITIES[3:]}


def code_path(backend: str, capability: int) -> int:
    """From 8.0 on, only the CUDA matmuls of 9.0 differ, so emulating one capability serves many."""
    return capability if capability < 80 or (backend, capability) == ("cuda", 90) else 80


@dataclass(frozen=True)
class Cell:
    backend: str
    type_name: str
    operation: str
    capability: int

    def compile(self) -> None:
        """Compile every kernel that the operation can launch, and look for spills and missing opcodes."""
        ggml_type = type_named(self.type_name)
        if self.backend == "cuda":
            kernels: Sequence[Kernel] = cuda_catalog.kernels_for(ggml_type, self.operation, self.capability)
        else:
            kernels = triton_catalog.kernels_for(ggml_type, self.operation)
        for kernel in kernels:
            _compile(kernel, self.capability)

    def emulate(self) -> None:
        capability = code_path(self.backend, self.capability)
        _run(self.backend, self.type_name, self.operation, capability, real=False)

    def run_on_hardware(self) -> None:
        _run(self.backend, self.type_name, self.operation, self.capability, real=True)


@dataclass(frozen=True)
class RecurrentCell(Cell):
    """Its operation is a recurrent kernel's name. Both backends use these CUDA kernels."""

    @classmethod
    def all_for(cls, capabilities: Sequence[int]) -> list[Cell]:
        return [cls("cuda", "F32", name, number) for name in RECURRENT_CHECKS for number in capabilities]

    def compile(self) -> None:
        for kernel in recurrent_kernels():
            if kernel.name == self.operation:
                _compile(kernel, self.capability)

    def emulate(self) -> None:
        _run_recurrent(self.operation, code_path(self.backend, self.capability), real=False)

    def run_on_hardware(self) -> None:
        _run_recurrent(self.operation, self.capability, real=True)


@cache
def _compile(kernel: Kernel, capability: int) -> None:
    if isinstance(kernel, TritonKernel):
        from tests.gpu import triton_compiled  # imports Triton

        triton_compiled.check_compiled(kernel, capability)
    else:
        assert isinstance(kernel, CudaKernel)
        check_compiled(kernel, capability)


@cache
def _run(backend: str, type_name: str, operation: str, capability: int, *, real: bool) -> None:
    for reverse in _orders(backend, real=real):
        with card(backend, capability, real=real, reverse=reverse):
            for check in CHECKS[operation]:
                check(gpu_backend(backend), type_named(type_name))


@cache
def _run_recurrent(name: str, capability: int, *, real: bool) -> None:
    for reverse in _orders("cuda", real=real):
        with card("cuda", capability, real=real, reverse=reverse) as gpu:
            for check in RECURRENT_CHECKS[name].values():
                check(gpu)


def _orders(backend: str, *, real: bool) -> tuple[bool, ...]:
    """The emulator runs CUDA threads first to last and then last to first, which shows a missing barrier."""
    return (False, True) if backend == "cuda" and not real else (False,)
