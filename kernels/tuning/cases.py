"""The matmuls that are tuned, and the launches that a candidate makes of one."""

from dataclasses import dataclass

from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.gpu import Workspace
from quantkit.kernels.gpu.launch import ALIGNMENT, Buffer, Kernel, Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import Input, Matrix, Shape
from quantkit.kernels.triton import products as triton_products
from quantkit.kernels.triton.kernel import TritonKernel

_NOWHERE = Buffer(0, 1 << 60)


def choosing(backend: GpuBackend, choices: Choices) -> GpuBackend:
    kernels = triton_products if choices.triton else backend.kernels
    return GpuBackend(backend.gpu.variant(choices=choices), kernels)


@dataclass(frozen=True)
class Operands:
    matrix: Matrix
    x: Input
    out: Rows
    addend: Rows | None
    """Of a dense matmul."""
    experts: Buffer


@dataclass(frozen=True)
class Case:
    """Its winner serves from more than half its tokens up to all of them."""

    shape: Shape
    tokens: int
    pairs_per_token: int = 1
    pairs_per_input: int = 1

    def __str__(self) -> str:
        shape = self.shape
        sizes = [*[shape.experts] * (shape.experts > 1), shape.rows, shape.columns]
        tokens = f"{self.tokens:,} token{'s' * (self.tokens > 1)}"
        return f"{shape.ggml_type.name} {' x '.join(map(str, sizes))}, {tokens}"

    @property
    def count(self) -> int:
        """The rows of its result."""
        return self.tokens * self.pairs_per_token

    @property
    def least_count(self) -> int:
        return (self.tokens // 2 + 1) * self.pairs_per_token

    def launches(self, backend: GpuBackend, on: Operands, count: int, workspace: Workspace) -> list[Launch]:
        given = backend.gpu, on.matrix, on.x
        if self.shape.experts == 1:
            return backend.kernels.matmul(*given, count, on.out, on.addend, workspace)
        return backend.kernels.expert_matmul(
            *given, on.experts, count, self.pairs_per_input, on.out, workspace
        )

    def outline(self, backend: GpuBackend, count: int | None = None) -> "Outline":
        """Nothing is compiled or run."""
        x, out = Input(Rows(_NOWHERE, self.shape.columns)), Rows(_NOWHERE, self.shape.rows)
        operands, tally = Operands(Matrix(self.shape, _NOWHERE), x, out, None, _NOWHERE), _Tally(backend.gpu)
        launches = self.launches(backend, operands, count or self.count, tally)
        return Outline(tuple((each.kernel, each.blocks, each.threads) for each in launches), tally.most)


@dataclass(frozen=True)
class Outline:
    """Candidates with the same one do the same work."""

    grids: tuple[tuple[Kernel, int, int | None], ...]
    work_bytes: int

    def __str__(self) -> str:
        kernel, blocks, threads = next(grid for grid in self.grids if grid[0] in self.kernels)
        source = "Triton's " * isinstance(kernel, TritonKernel)
        return f"{source}{kernel} in {blocks:,} blocks" + (f" of {threads} threads" if threads else "")

    @property
    def kernels(self) -> set[Kernel]:
        """Those that read the weights, and not the small ones around them."""
        return {kernel for kernel, *_ in self.grids if getattr(kernel, "ggml_type", None)}


class _Tally(Workspace):
    most = 0

    def take(self, *sizes: int) -> list[Buffer]:
        self.most = max(self.most, sum(blocks_for(size, ALIGNMENT) * ALIGNMENT for size in sizes))
        return [Buffer(0, size) for size in sizes]
