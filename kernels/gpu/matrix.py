"""Packed weights in device memory, and what a GPU backend must do with them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, Rows, blocks_for
from quantkit.reference.types import QUANTIZED_TYPES, GGMLType, type_named

GPU_TYPES = (*map(type_named, ("F32", "F16", "BF16")), *QUANTIZED_TYPES, type_named("F8_E4M3"))
OUTPUT_BYTES = {"f32": 4, "f16": 2, "bf16": 2}
TILE_ROWS = 32
FEW_TOKENS = 8
"""Up to this many, a matmul is a GEMV."""
COLUMNS_PER_SPLIT = 512  # with fewer, adding the splits up costs more than they save


def chunk_values(ggml_type: GGMLType) -> int:
    return max(ggml_type.block_size, 64)


def span_values(ggml_type: GGMLType) -> int:
    """As in `src/tiles.cuh`."""
    values = chunk_values(ggml_type)
    size = ggml_type.row_bytes(values)
    return values * (4 if values <= 64 and size <= 48 else 2 if values <= 128 and size <= 72 else 1)


def span_bytes(ggml_type: GGMLType) -> int:
    return ggml_type.row_bytes(span_values(ggml_type))


@dataclass(frozen=True)
class Shape:
    """`experts` matrices of [rows, columns], one after another. `src/tiles.cuh` has the tiled layout."""

    ggml_type: GGMLType
    rows: int
    columns: int
    experts: int = 1

    @property
    def row_bytes(self) -> int:
        return self.ggml_type.row_bytes(self.columns)

    @property
    def tiles(self) -> int:
        """Of one expert."""
        return blocks_for(self.rows, TILE_ROWS)

    @property
    def chunks(self) -> int:
        """Of one row."""
        return blocks_for(self.columns, chunk_values(self.ggml_type))

    @property
    def spans(self) -> int:
        """Of one row."""
        return blocks_for(self.columns, span_values(self.ggml_type))

    @property
    def chunk_bytes(self) -> int:
        return self.ggml_type.row_bytes(chunk_values(self.ggml_type))

    @property
    def file_bytes(self) -> int:
        return self.experts * self.rows * self.row_bytes

    @property
    def tiled_bytes(self) -> int:
        return self.experts * self.tiles * TILE_ROWS * self.chunks * self.chunk_bytes


@dataclass(frozen=True)
class Matrix:
    shape: Shape
    data: Buffer
    """In tiles, and aligned to 256 bytes."""


@dataclass(frozen=True)
class Norm:
    """An RMS norm over the whole row."""

    gain: Buffer
    epsilon: float


@dataclass(frozen=True)
class Gate:
    """Each value is multiplied by the SiLU, or the GELU, of its partner in `floats`."""

    floats: Rows
    gelu: bool = False


@dataclass(frozen=True)
class Input:
    """A matmul's activations. Only `columns` values of a row may be read, and rows are 4-byte aligned."""

    floats: Rows | None
    """None will do if `prepared` has the format that `input_format` names."""
    prepared: Mapping[str, Buffer] = field(default_factory=dict)
    """By format, what the kernel that wrote the floats has already converted."""
    norm: Norm | None = None
    gate: Gate | None = None
    scale: float = 1.0
    """Where `fuses` says so, the matmul applies a norm or a gate to the floats, and then this factor."""


class MatrixKernels(Protocol):
    """A module that builds launches; it runs none and reads nothing back. No size is 0. Indices are int32."""

    def fuses(self, gpu: Gpu, shape: Shape, tokens: int) -> bool:
        """Whether `matmul` takes a norm, gate or scale in its input. For `expert_matmul`, count the pairs."""

    def input_format(self, gpu: Gpu, shape: Shape, tokens: int) -> str | None:
        """What `matmul` would like to find in `Input.prepared`. It converts the floats itself otherwise."""

    def dequantize(self, gpu: Gpu, matrix: Matrix, out: Buffer, dtype: str) -> list[Launch]:
        """Write contiguous [rows, columns] of f32, f16 or bf16: the float32, rounded to nearest even."""

    def gather(self, gpu: Gpu, matrix: Matrix, numbers: Buffer, count: int, out: Rows) -> list[Launch]:
        """out[i] = weights[numbers[i]]"""

    def matmul(
        self,
        gpu: Gpu,
        matrix: Matrix,
        x: Input,
        tokens: int,
        out: Rows,
        addend: Rows | None,
        workspace: Workspace,
    ) -> list[Launch]:
        """out[t] = weights @ x[t] + addend[t]"""

    def expert_matmul(
        self,
        gpu: Gpu,
        matrix: Matrix,
        x: Input,
        experts: Buffer,
        pairs: int,
        pairs_per_input: int,
        out: Rows,
        workspace: Workspace,
    ) -> list[Launch]:
        """out[p] = weights[experts[p]] @ x[p // pairs_per_input]"""
