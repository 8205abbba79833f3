"""Puts packed rows on the GPU, in tiles."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from quantkit.kernels.cuda.source import CudaKernel
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Buffer, Launch, blocks_for
from quantkit.kernels.gpu.matrix import TILE_ROWS, Shape

Packed: TypeAlias = NDArray[np.uint8] | Buffer
"""Rows in the file's layout: [all rows, row_bytes] on the host, or already on the GPU."""

REPACK = CudaKernel("repack", 256)

_PIECE_BYTES = 32 << 20


class RowOrder(NamedTuple):
    """How a source holds its rows. `src/repack.cu` has the terms."""

    pitch: int
    places: Buffer | None = None
    lanes: int = 1
    block_bytes: int = 1


def repack(target: Buffer, stride: int, source: Buffer, shape: Shape, order: RowOrder) -> Launch:
    """The matrices are equal parts of the source, and go `stride` bytes apart."""
    ends = target, stride, source, source.size // shape.experts
    sizes = shape.rows, shape.row_bytes, shape.chunks, shape.chunk_bytes
    return Launch(REPACK, shape.experts * shape.tiles * shape.chunks, *ends, *sizes, *order)


def place(
    gpu: Gpu,
    into: Buffer,
    data: Packed,
    shape: Shape,
    staging: Workspace,
    consumed: Callable[[int], None] | None = None,
) -> None:
    """Work piece by piece, telling `consumed` how many bytes of the source are done with."""
    if shape.rows % TILE_ROWS == 0:  # no padding lies between the experts
        shape = Shape(shape.ggml_type, shape.experts * shape.rows, shape.columns)
    step, done = blocks_for(_PIECE_BYTES, TILE_ROWS * shape.row_bytes) * TILE_ROWS, 0
    for expert in range(shape.experts):
        for first in range(expert * shape.rows, (expert + 1) * shape.rows, step):
            piece = Shape(shape.ggml_type, min(step, (expert + 1) * shape.rows - first), shape.columns)
            target = into.part(done, piece.tiled_bytes)
            if isinstance(data, Buffer):
                source = data.part(first * shape.row_bytes, piece.file_bytes)
            else:
                source = gpu.upload(data[first : first + piece.rows], staging.take(piece.file_bytes)[0])
            gpu.run([repack(target, 0, source, piece, RowOrder(piece.row_bytes))])
            done += target.size
            if consumed:
                consumed((first + piece.rows) * shape.row_bytes)
