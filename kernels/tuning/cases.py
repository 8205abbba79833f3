"""The matmuls and attention that are tuned, and the launches that a candidate makes of one."""

from collections.abc import Callable
from dataclasses import dataclass, field

from quantkit.kernels.cuda import attention
from quantkit.kernels.cuda.arrays import GpuBackend
from quantkit.kernels.cuda.quantized import Output
from quantkit.kernels.gpu.choices import Choices
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import ALIGNMENT, Buffer, Kernel, Launch, Rows, blocks_for
from quantkit.kernels.gpu.matrix import Input, Matrix, Shape
from quantkit.kernels.trials import Trial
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
        operands = Operands(Matrix(self.shape, _NOWHERE), x, out, None, _NOWHERE)
        return _outline(
            backend.gpu, lambda tally: self.launches(backend, operands, count or self.count, tally)
        )


@dataclass(frozen=True)
class AttentionCase:
    """The last rows of one sequence. The winner for one row serves decoding, and the other's a prompt."""

    heads: attention.Heads
    rows: int
    context: int
    trial: Trial = field(compare=False, repr=False)
    """Which holds a winner against the CPU."""

    def __str__(self) -> str:
        heads, tokens = self.heads, f"{self.rows:,} token{'s' * (self.rows > 1)}"
        window = f" of {heads.window:,}" if heads.window else ""
        return f"Attention{window}, {heads.kv_heads} x {heads.group} x {heads.key_size}, {tokens}"

    def places(self, *tables: Buffer) -> attention.Places:
        """Of its coordinates, bounds, cells, blocks, pages and arrivals."""
        *rows, pages, arrivals = tables
        blocks = blocks_for(self.rows, attention.BLOCK_ROWS), min(self.rows, attention.BLOCK_ROWS)
        return attention.Places(rows[0], rows[1], rows[2], rows[3], *blocks, pages, 0, self.context, arrivals)

    def outline(self, backend: GpuBackend) -> "Outline":
        width, rows = self.heads.count * self.heads.value_size, Rows(_NOWHERE, 0)
        layer = attention.Layer(self.heads, [_NOWHERE] * len(self.heads.cache_bytes(1)), _NOWHERE, 1, 1)
        given = Output(self.rows, width, rows), (rows, rows, rows), layer, self.places(*[_NOWHERE] * 6)
        return _outline(backend.gpu, lambda tally: attention.attend(backend.gpu, *given, tally))


def _outline(gpu: Gpu, launches: Callable[[Workspace], list[Launch]]) -> "Outline":
    made = launches(tally := _Tally(gpu))
    return Outline(tuple((each.kernel, each.blocks, each.threads) for each in made), tally.most)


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
        """Those that read the weights or attend, and not the small ones around them."""
        kernels = (kernel for kernel, *_ in self.grids)
        return {k for k in kernels if getattr(k, "ggml_type", None) or str(k).startswith("attend")}


class _Tally(Workspace):
    most = 0

    def take(self, *sizes: int) -> list[Buffer]:
        self.most = max(self.most, sum(blocks_for(size, ALIGNMENT) * ALIGNMENT for size in sizes))
        return [Buffer(0, size) for size in sizes]
