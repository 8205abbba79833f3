"""The triton backend's `MatrixKernels`: which kernel serves a shape, and how its work is split."""

from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

from quantkit.kernels.cuda import routing
from quantkit.kernels.gpu.gpu import Gpu, Workspace
from quantkit.kernels.gpu.launch import Argument, Buffer, Launch, Rows, blocks_for, strided
from quantkit.kernels.gpu.matrix import (
    COLUMNS_PER_SPLIT,
    FEW_TOKENS,
    OUTPUT_BYTES,
    TILE_ROWS,
    Input,
    Matrix,
    Shape,
    chunk_values,
)
from quantkit.kernels.gpu.paths import takes_gemv
from quantkit.kernels.triton import catalog
from quantkit.kernels.triton.layout import PART_VALUES, lookup_table

_TABLES: WeakKeyDictionary[Matrix, Buffer] = WeakKeyDictionary()


def fuses(gpu: Gpu, shape: Shape, tokens: int) -> bool:
    return False


def input_format(gpu: Gpu, shape: Shape, tokens: int) -> None:
    return None


def dequantize(gpu: Gpu, matrix: Matrix, out: Buffer, dtype: str) -> list[Launch]:
    shape, kernel = matrix.shape, catalog.dequantize(matrix.shape.ggml_type)
    blocks = blocks_for(shape.tiles * blocks_for(shape.columns, PART_VALUES), kernel.threads // TILE_ROWS)
    sizes = (shape.rows, shape.columns, shape.chunks)
    return [Launch(kernel, blocks, *_weights(gpu, matrix), out, *sizes, list(OUTPUT_BYTES).index(dtype))]


def gather(gpu: Gpu, matrix: Matrix, numbers: Buffer, count: int, out: Rows) -> list[Launch]:
    shape, kernel = matrix.shape, catalog.gather(matrix.shape.ggml_type)
    blocks = count * blocks_for(shape.columns, PART_VALUES * kernel.threads)
    arguments = (numbers, *strided(out), shape.columns, shape.chunks)
    return [Launch(kernel, blocks, *_weights(gpu, matrix), *arguments)]


def matmul(
    gpu: Gpu, matrix: Matrix, x: Input, tokens: int, out: Rows, addend: Rows | None, workspace: Workspace
) -> list[Launch]:
    assert x.floats
    if not takes_gemv(gpu.avoided, gpu.choices.is_few(tokens, 1)):
        return _Product(gpu, matrix, x.floats, tokens, 1, out, addend, workspace).by_gemm(None)
    launches = []
    for first in range(0, tokens, FEW_TOKENS):  # more than once where the GEMM is avoided, or slower
        inputs = x.floats.from_row(first), min(tokens - first, FEW_TOKENS), 1
        results = out.from_row(first), addend and addend.from_row(first)
        launches += _Product(gpu, matrix, *inputs, *results, workspace).by_gemv(None)
    return launches


def expert_matmul(
    gpu: Gpu,
    matrix: Matrix,
    x: Input,
    experts: Buffer,
    pairs: int,
    pairs_per_input: int,
    out: Rows,
    workspace: Workspace,
) -> list[Launch]:
    assert x.floats
    product = _Product(gpu, matrix, x.floats, pairs, pairs_per_input, out, None, workspace)
    is_few = gpu.choices.is_few(pairs, matrix.shape.experts)
    return product.by_gemv(experts) if takes_gemv(gpu.avoided, is_few) else product.by_gemm(experts)


@dataclass(frozen=True)
class _Product:
    """Up to three steps: stage the activations, multiply, and add the splits up."""

    gpu: Gpu
    matrix: Matrix
    x: Rows
    tokens: int
    """Or pairs."""
    pairs_per_input: int
    out: Rows
    addend: Rows | None
    workspace: Workspace

    def by_gemv(self, experts: Buffer | None) -> list[Launch]:
        shape = self.matrix.shape
        batch = catalog.GEMV_TOKENS[experts is None and self.tokens > 1]
        kernel = catalog.gemv(shape.ggml_type, batch)
        blocks = shape.tiles * blocks_for(self.tokens, batch)
        splits, split_chunks = self._split(blocks, step=kernel.threads)
        parts = blocks_for(shape.columns, PART_VALUES)
        in_place = is_aligned(self.x) and shape.columns % PART_VALUES == 0
        staged, partials = self.workspace.take(
            0 if in_place else self._inputs * self._row_bytes("fp32"),
            0 if splits == 1 else 4 * splits * self.tokens * shape.rows,
        )
        before = [] if in_place else [self._stage("fp32", staged, None)]
        x = (self.x.buffer, 4 * self.x.stride) if in_place else (staged, self._row_bytes("fp32"))
        outputs, after = self._outputs(partials, shape.rows, splits)
        sizes = (self.pairs_per_input, self.tokens, shape.rows, shape.chunks, parts, split_chunks)
        weights = _weights(self.gpu, self.matrix)
        return [*before, Launch(kernel, blocks * splits, *weights, *x, *outputs, experts, *sizes), *after]

    def by_gemm(self, experts: Buffer | None) -> list[Launch]:
        shape, kind = self.matrix.shape, catalog.operand_kind(self.matrix.shape.ggml_type)
        usual_count = self.tokens // (shape.experts if experts else 1)
        choices, batches_known = self.gpu.choices, catalog.gemm_batches(shape.ggml_type)
        batch = batches_known[-1 if (choices.triton_batch or usual_count) > 2 * catalog.SMALL_BATCH else 0]
        kernel = replace(catalog.gemm(shape.ggml_type, batch), stages=choices.triton_stages)
        groups = (
            routing.batch_limit(self.tokens, shape.experts, batch)
            if experts
            else blocks_for(self.tokens, batch)
        )
        blocks = groups * blocks_for(shape.rows, kernel.threads // 2)
        splits, split_chunks = self._split(blocks, step=chunk_values(shape.ggml_type))
        # The kernel stores 16 bytes at a time. Rows that do not allow it are written by `total`.
        rows = 4 * blocks_for(shape.rows, 4)
        direct = splits == 1 and rows == shape.rows and is_aligned(self.out) and is_aligned(self.addend)
        staged, scales, partials, order, batches = self.workspace.take(
            self._inputs * self._row_bytes(kind),
            4 * self._inputs,
            0 if direct else 4 * splits * self.tokens * rows,
            4 * self.tokens if experts else 0,
            12 * groups if experts else 0,
        )
        before = [self._stage(kind, staged, scales)]
        if experts:
            before.append(routing.group_pairs(experts, self.tokens, shape.experts, batch, order, batches))
        outputs, after = self._outputs(partials, rows, splits)
        x = (staged, self._row_bytes(kind))
        routes = (order, batches) if experts else (None, None)
        sizes = (self.pairs_per_input, groups, self.tokens, rows, shape.chunks, split_chunks)
        weights = _weights(self.gpu, self.matrix)
        return [
            *before,
            Launch(kernel, blocks * splits, *weights, *x, *outputs, scales, *routes, *sizes),
            *after,
        ]

    @property
    def _inputs(self) -> int:
        return blocks_for(self.tokens, self.pairs_per_input)

    @property
    def _padded_columns(self) -> int:
        return self.matrix.shape.chunks * chunk_values(self.matrix.shape.ggml_type)

    def _row_bytes(self, kind: str) -> int:
        return self._padded_columns * catalog.KIND_BYTES[kind]

    def _split(self, blocks: int, step: int) -> tuple[int, int]:
        """How many splits keep the card busy, and the chunks in each: a multiple of `step` columns."""
        shape, filling = self.matrix.shape, int(self.gpu.choices.triton_fill * self.gpu.processors)
        wanted = max(1, min(filling // blocks, shape.columns // COLUMNS_PER_SPLIT))
        chunks = blocks_for(shape.columns, wanted * step) * step // chunk_values(shape.ggml_type)
        return blocks_for(shape.chunks, chunks), chunks

    def _stage(self, kind: str, staged: Buffer, scales: Buffer | None) -> Launch:
        target = (staged, self._row_bytes(kind), scales)
        sizes = (self.matrix.shape.columns, self._padded_columns)
        return Launch(catalog.stage(kind), self._inputs, *strided(self.x), *target, *sizes)

    def _outputs(
        self, partials: Buffer, stride: int, splits: int
    ) -> tuple[tuple[Argument, ...], list[Launch]]:
        """The product's `out` and `addend`, and the launch that finishes its work if it writes `partials`."""
        final, rows = (*strided(self.out), *strided(self.addend)), self.matrix.shape.rows
        if not partials.size:
            return final, []
        blocks = self.tokens * blocks_for(rows, catalog.TOTAL.threads)
        total = Launch(catalog.TOTAL, blocks, partials, stride, *final, self.tokens, rows, splits)
        return (partials, stride, None, 0), [total]


def _weights(gpu: Gpu, matrix: Matrix) -> tuple[Buffer, Buffer | None]:
    """The data and its lookup table, of 16 KB at most, which is uploaded once and freed with the matrix."""
    if matrix not in _TABLES and (table := lookup_table(matrix.shape.ggml_type)) is not None:
        _TABLES[matrix] = gpu.upload(table)
    return matrix.data, _TABLES.get(matrix)


def is_aligned(rows: Rows | None) -> bool:
    return rows is None or (rows.buffer.address % 16 == 0 and rows.stride % 4 == 0)
