"""The kernels, each a template over a type's unpack function. `products.py` works out their grids.

Threads  A thread unpacks a part, which is 32 values of one row. A warp takes the same part of 32 rows.
Edges    Rows and columns past the end are clamped to the last ones, so loads need no masks. Stores have them.
Split-K  Each split of the columns writes a [tokens, rows] of its own, and `total` adds them up in order.
Oracle   `reference.decode`, then a float64 product.
"""

import triton
import triton.language as tl
from quantkit.kernels.triton.fields import load_vectors, place_of, upto

PARAMETERS = {
    "weights": ("*u8", 16),
    "table": ("*u32", 16),
    "x": ("*u8", 16),
    "x_bytes": ("i64", 16),
    "packed": ("*u8", 16),
    "packed_bytes": ("i64", 16),
    **dict.fromkeys(("floats", "scales", "partials", "addend", "out"), ("*fp32", 4)),
    **dict.fromkeys(("numbers", "experts", "order", "batches"), ("*i32", 4)),
    **dict.fromkeys(("floats_stride", "partials_stride", "addend_stride", "out_stride"), ("i64", 1)),
    **dict.fromkeys(("gemm.out", "gemm.addend"), ("*fp32", 16)),
    **dict.fromkeys(("gemm.out_stride", "gemm.addend_stride"), ("i64", 4)),
    "gemm.rows": ("i32", 4),
}
"""By name, a parameter's type and what its value is a multiple of. All others are int32."""


@triton.jit
def _given(pointer: tl.tensor) -> tl.tensor:
    return pointer.to(tl.int64) != 0


@triton.jit
def _by_row(values: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """[32, parts * ROWS] to [ROWS, parts * 32]"""
    PARTS: tl.constexpr = values.shape[1] // ROWS
    return tl.reshape(tl.permute(tl.reshape(values, [32, PARTS, ROWS]), [2, 1, 0]), [ROWS, PARTS * 32])


@triton.jit
def _unpacked(
    weights: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    first_chunk: tl.tensor,
    part: tl.tensor,
    chunks: tl.tensor,
    T: tl.constexpr,
    UNPACK: tl.constexpr,
) -> tl.tensor:
    """`part` counts from the start of `first_chunk`, and may lie in a later one."""
    chunk = tl.minimum(first_chunk + part // T.parts, chunks - 1)
    part = (part % T.parts)[None, :]
    return UNPACK(place_of(weights, table, row[None, :], chunk[None, :], part, chunks, T), part, T)


@triton.jit
def _store_as(
    packed: tl.tensor, offsets: tl.tensor, values: tl.tensor, mask: tl.tensor, KIND: tl.constexpr
) -> None:
    tl.store(packed.to(tl.pointer_type(KIND)) + offsets, values.to(KIND), mask)


@triton.jit
def dequantize(
    weights: tl.tensor,
    table: tl.tensor,
    packed: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    chunks: tl.tensor,
    kind: tl.tensor,
    T: tl.constexpr,
    UNPACK: tl.constexpr,
    THREADS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    """Warps take the parts of all tiles in order. `kind` is 0 for f32, 1 for f16 and 2 for bf16.

    `columns` is a multiple of WHOLE, and saying so gives wide stores.
    """
    thread, parts = tl.arange(0, THREADS), tl.cdiv(columns, 32)
    warp = tl.program_id(0) * (THREADS // 32) + thread // 32
    row, part = (warp // parts).to(tl.int64) * 32 + thread % 32, warp % parts
    values = tl.trans(_unpacked(weights, table, tl.minimum(row, rows - 1), 0, part, chunks, T, UNPACK))
    column, width = 32 * part[:, None] + tl.arange(0, 32)[None, :], columns // WHOLE * WHOLE
    offsets, mask = row[:, None] * width + column, (row[:, None] < rows) & (column < width)
    if kind == 0:
        _store_as(packed, offsets, values, mask, tl.float32)
    elif kind == 1:
        _store_as(packed, offsets, values, mask, tl.float16)
    else:
        _store_as(packed, offsets, values, mask, tl.bfloat16)


@triton.jit
def gather(
    weights: tl.tensor,
    table: tl.tensor,
    numbers: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    columns: tl.tensor,
    chunks: tl.tensor,
    T: tl.constexpr,
    UNPACK: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """A program writes THREADS parts of one row."""
    spans = tl.cdiv(columns, 32 * THREADS)
    index, first_part = tl.program_id(0) // spans, tl.program_id(0) % spans * THREADS
    row = tl.load(numbers + index).to(tl.int64) + tl.zeros([THREADS], tl.int64)
    values = _unpacked(weights, table, row, first_part // T.parts, tl.arange(0, THREADS), chunks, T, UNPACK)
    column = 32 * first_part + tl.arange(0, 32 * THREADS)[None, :]
    tl.store(out + index * out_stride + column, _by_row(values, 1), column < columns)


@triton.jit
def stage(
    floats: tl.tensor,
    floats_stride: tl.tensor,
    packed: tl.tensor,
    packed_bytes: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    padded: tl.tensor,
    THREADS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """A program converts one row of activations, and pads it with zeros.

    For float16, a power of two brings the largest value into [2**14, 2**15), and `scales` gets its inverse.
    """
    token = tl.program_id(0)
    floats += token * floats_stride
    offsets = tl.arange(0, 8 * THREADS)
    if KIND.is_fp16():
        largest = tl.zeros([8 * THREADS], tl.int32)
        for first in range(0, columns, 8 * THREADS):
            values = tl.load(floats + first + offsets, first + offsets < columns, 0.0)
            largest = tl.maximum(largest, values.to(tl.int32, bitcast=True) >> 23 & 255)
        exponent = tl.maximum(tl.max(largest, 0) - 14, 1)
        tl.store(scales + token, (exponent << 23).to(tl.float32, bitcast=True))
        factor = (254 - exponent << 23).to(tl.float32, bitcast=True)
    for first in range(0, padded, 8 * THREADS):
        values = tl.load(floats + first + offsets, first + offsets < columns, 0.0)
        if KIND.is_fp16():
            values *= factor
        _store_as(packed + token * packed_bytes, first + offsets, values, first + offsets < padded, KIND)


@triton.jit
def _finish(
    sums: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    mask: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    addend_stride: tl.tensor,
) -> None:
    if _given(addend):
        sums += tl.load(addend + token * addend_stride + row, mask)
    tl.store(out + token * out_stride + row, sums, mask)


@triton.jit
def gemv(
    weights: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    x_bytes: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    addend_stride: tl.tensor,
    experts: tl.tensor,
    pairs_per_input: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    parts: tl.tensor,
    split_chunks: tl.tensor,
    T: tl.constexpr,
    UNPACK: tl.constexpr,
    THREADS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """A program multiplies 32 rows by TOKENS tokens, in float32. Each warp takes its own parts of the rows.

    Only with a TOKENS of 1 may there be more tokens than that, or `experts`, which makes each token a pair.
    `x` has `parts` whole parts in a row.
    """
    WARPS: tl.constexpr = THREADS // 32
    groups, tiles = tl.cdiv(tokens, TOKENS), tl.cdiv(rows, 32)
    first_token = tl.program_id(0) % groups
    first_row = tl.program_id(0) // groups % tiles * 32
    split = tl.program_id(0) // groups // tiles
    expert = tl.load(experts + first_token, _given(experts), 0).to(tl.int64)
    thread = tl.arange(0, THREADS)
    row = expert * tiles * 32 + first_row + thread % 32
    x += first_token // pairs_per_input * x_bytes
    sums = tl.zeros([TOKENS, THREADS], tl.float32)
    for chunk in range(
        split * split_chunks, tl.minimum((split + 1) * split_chunks, chunks), WARPS // T.parts
    ):
        values = _unpacked(weights, table, row, chunk, thread // 32, chunks, T, UNPACK)
        part = chunk * T.parts + thread // 32
        fours = 32 * tl.minimum(part, parts - 1)[None, :] + 4 * upto(8)
        # A real loop: unrolled, the assembler loads all tokens' activations at once, and spills.
        for slot in range(1 if TOKENS == 1 else tokens):
            activations = load_vectors((x + slot * x_bytes).to(tl.pointer_type(tl.float32)) + fours, 4)
            product = tl.sum(activations * values, 0)[None, :]
            sums = tl.where((upto(TOKENS) == slot) & (part[None, :] < parts), sums + product, sums)
    sums = tl.sum(tl.reshape(sums, [TOKENS, WARPS, 32]), 1)
    token, out_row = first_token + upto(TOKENS), first_row + tl.arange(0, 32)[None, :]
    out += split * out_stride * tokens
    _finish(sums, token, out_row, (token < tokens) & (out_row < rows), out, out_stride, addend, addend_stride)


@triton.jit
def gemm(
    weights: tl.tensor,
    table: tl.tensor,
    x: tl.tensor,
    x_bytes: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    addend_stride: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    batches: tl.tensor,
    pairs_per_input: tl.tensor,
    groups: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    chunks: tl.tensor,
    split_chunks: tl.tensor,
    T: tl.constexpr,
    UNPACK: tl.constexpr,
    THREADS: tl.constexpr,
    TOKENS: tl.constexpr,
    KIND: tl.constexpr,
) -> None:
    """A program multiplies THREADS / 2 rows by TOKENS tokens on tensor cores, 64 columns at a time.

    Weights are the left operand, which wgmma takes from registers while the next ones are unpacked.
    With `batches`, a token is a pair, and each of the `groups` is a batch of one expert's pairs.
    """
    ROWS: tl.constexpr = THREADS // 2
    panels, padded_rows = tl.cdiv(rows, ROWS), tl.cdiv(rows, 32) * 32
    group = tl.program_id(0) % groups
    first_row = tl.program_id(0) // groups % panels * ROWS
    split = tl.program_id(0) // groups // panels
    routed = _given(batches)
    expert = tl.load(batches + 3 * group, routed, 0).to(tl.int64)
    first_token = tl.load(batches + 3 * group + 1, routed, group * TOKENS)
    count = tl.load(batches + 3 * group + 2, routed, tokens - group * TOKENS)
    if count > 0:
        token = first_token + tl.minimum(upto(TOKENS), count - 1)
        token = tl.load(order + token, routed, token)
        inputs = (x + token // pairs_per_input * x_bytes).to(tl.pointer_type(KIND)) + tl.arange(0, 64)[
            None, :
        ]
        thread = tl.arange(0, THREADS)
        row = expert * padded_rows + tl.minimum(first_row + thread % ROWS, padded_rows - 1)
        sums = tl.zeros([ROWS, TOKENS], tl.float32)
        end = tl.minimum((split + 1) * split_chunks, chunks) * T.parts
        for first in range(split * split_chunks * T.parts, end, 2):
            part = (first & T.parts - 2) + thread // ROWS
            values = _unpacked(weights, table, row, first // T.parts, part, chunks, T, UNPACK)
            activations = tl.load(inputs + 32 * first)
            # Only float32 heeds the precision: three TF32 products keep 21 bits of it, where one keeps 10.
            sums = tl.dot(
                _by_row(values.to(KIND), ROWS), tl.trans(activations), sums, input_precision="tf32x3"
            )
        sums = tl.trans(sums)
        if KIND.is_fp16():
            sums *= tl.load(scales + token // pairs_per_input)
        out_row = first_row + tl.arange(0, ROWS)[None, :]
        mask = (upto(TOKENS) < count) & (out_row < rows)
        _finish(
            sums, token, out_row, mask, out + split * out_stride * tokens, out_stride, addend, addend_stride
        )


@triton.jit
def total(
    partials: tl.tensor,
    partials_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    addend: tl.tensor,
    addend_stride: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    splits: tl.tensor,
    THREADS: tl.constexpr,
) -> None:
    spans = tl.cdiv(rows, THREADS)
    token = (tl.program_id(0) // spans).to(tl.int64)
    row = tl.program_id(0) % spans * THREADS + tl.arange(0, THREADS)
    sums = tl.zeros([THREADS], tl.float32)
    for split in range(splits):
        sums += tl.load(partials + (split * tokens + token) * partials_stride + row, row < rows)
    _finish(sums, token, row, row < rows, out, out_stride, addend, addend_stride)
