"""Reads the fields of a block from the tiled layout, for the unpack functions.

Layout   Tiles of 32 rows hold their chunks in order. A chunk's 16-byte pieces are interleaved over the rows,
         then its remaining 4-byte words, then its last 2 bytes. So a warp loads 512 adjacent bytes at once.
Threads  The last axis of every tensor is the thread. Triton spreads that axis over the threads first, so the
         other axes are registers, and reshaping or broadcasting them costs nothing.
Place    A thread's place is (address of the chunk, row within the tile, part of the chunk, lookup table).
"""

import triton
import triton.language as tl


@triton.jit
def place_of(
    weights: tl.tensor,
    table: tl.tensor,
    row: tl.tensor,
    chunk: tl.tensor,
    part: tl.tensor,
    chunks: tl.tensor,
    T: tl.constexpr,
) -> tl.tuple:
    """All are [1, threads]. `row` is an int64, and counts the padded rows of all experts."""
    return (
        weights + ((row >> 5) * chunks + chunk) * (32 * T.chunk_bytes),
        (row & 31).to(tl.int32),
        part,
        table,
    )


@triton.jit
def upto(COUNT: tl.constexpr) -> tl.tensor:
    """[COUNT, 1]"""
    return tl.arange(0, COUNT)[:, None]


@triton.jit
def flat(values: tl.tensor) -> tl.tensor:
    """[a, b, threads] to [a * b, threads]"""
    return tl.reshape(values, [values.shape[0] * values.shape[1], values.shape[2]])


@triton.jit
def inner(values: tl.tensor) -> tl.tensor:
    """[n, threads] to [n, 1, threads]. Indexing with None would make Triton forget which thread has what."""
    return tl.reshape(values, [values.shape[0], 1, values.shape[1]])


@triton.jit
def outer(values: tl.tensor) -> tl.tensor:
    """[n, threads] to [1, n, threads]"""
    return tl.reshape(values, [1, values.shape[0], values.shape[1]])


@triton.jit
def load(pointers: tl.tensor) -> tl.tensor:
    """[n, threads]. Loaded as one axis, since Triton's versions disagree on how to spread a load's two."""
    return tl.reshape(tl.load(tl.reshape(pointers, [pointers.numel])), pointers.shape)


@triton.jit
def load_vectors(pointers: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """WIDTH aligned words from each of [n, threads], with one instruction, as [n * WIDTH, threads]."""
    firsts = tl.multiple_of(tl.reshape(pointers, [pointers.numel]), 4 * WIDTH)
    vectors = tl.load(firsts[:, None] + tl.arange(0, WIDTH)[None, :])
    return flat(tl.permute(tl.reshape(vectors, [pointers.shape[0], pointers.shape[1], WIDTH]), [0, 2, 1]))


@triton.jit
def _load(address: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    KIND: tl.constexpr = tl.uint32 if BYTES == 4 else (tl.uint16 if BYTES == 2 else tl.uint8)
    return load(address.to(tl.pointer_type(KIND))).to(tl.uint32)


@triton.jit
def _chunk_words(place: tl.tuple, T: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr) -> tl.tensor:
    """[COUNT, threads], with zeros past the chunk's end. The compiler merges the loads of the same piece, and
    folds away the choosing, since all indices are constants."""
    chunk, lane, _, _ = place
    wanted = FIRST + upto(COUNT)
    found = tl.zeros([COUNT, lane.shape[1]], tl.uint32)
    for piece in tl.static_range(FIRST // 4, T.chunk_bytes // 16):
        if 4 * piece < FIRST + COUNT:
            four = load_vectors((chunk + (512 * piece + 16 * lane)).to(tl.pointer_type(tl.uint32)), 4)
            found |= tl.sum(tl.where(wanted[:, :, None] - 4 * piece == upto(4)[None], outer(four), 0), 1)
    for word in tl.static_range(T.chunk_bytes // 16 * 4, (T.chunk_bytes + 2) // 4):
        if word >= FIRST and word < FIRST + COUNT:
            if 4 * word + 4 <= T.chunk_bytes:
                last = _load(chunk + (128 * word + 4 * lane), 4)
            else:
                last = _load(chunk + (128 * word + 2 * lane), 2)
            found = tl.where(wanted == word, last, found)
    return found


@triton.jit
def _chunk_bytes(place: tl.tuple, T: tl.constexpr, AT: tl.constexpr, BYTES: tl.constexpr) -> tl.tensor:
    found = _chunk_words(place, T, AT // 4, (BYTES + 3) // 4)
    if AT % 4 != 0:
        found >>= 8 * (AT % 4)
        if AT % 4 + BYTES > 4:
            found |= _chunk_words(place, T, AT // 4 + 1, (BYTES + 3) // 4) << 32 - 8 * (AT % 4)
    return found


@triton.jit
def fixed(place: tl.tuple, T: tl.constexpr, AT: tl.constexpr, BYTES: tl.constexpr) -> tl.tensor:
    """The bytes at a constant offset in the block, of any alignment, as uint32 [words, threads]."""
    found = _chunk_bytes(place, T, AT, BYTES)
    if T.second_block != 0:
        found = tl.where(place[2] == 0, found, _chunk_bytes(place, T, T.second_block + AT, BYTES))
    if BYTES < 4:
        found &= (1 << 8 * BYTES) - 1
    return found


@triton.jit
def item(
    place: tl.tuple, T: tl.constexpr, AT: tl.constexpr, index: tl.tensor, BYTES: tl.constexpr
) -> tl.tensor:
    """Items of 1, 2 or 4 bytes from the field at AT, as uint32. `index` is [any, threads]."""
    tl.static_assert(T.second_block == 0)
    if AT % BYTES != 0:
        return item(place, T, AT, 2 * index, 2) | item(place, T, AT, 2 * index + 1, 2) << 16
    else:
        chunk, lane, _, _ = place
        at = AT + BYTES * index
        width = tl.where(at < T.chunk_bytes // 16 * 16, 16, tl.where(at < T.chunk_bytes // 4 * 4, 4, 2))
        within = at & width - 1
        return _load(chunk + (32 * (at - within) + width * lane + within), BYTES)


@triton.jit
def run(
    place: tl.tuple, T: tl.constexpr, AT: tl.constexpr, index: tl.tensor, BYTES: tl.constexpr
) -> tl.tensor:
    """Items of 16 bytes or more, as uint32 [words, threads]. `index` is [1, threads]."""
    if AT % 16 != 0:
        return item(place, T, AT, BYTES // 4 * index + upto(BYTES // 4), 4)
    else:
        chunk, lane, _, _ = place
        piece = AT // 16 + BYTES // 16 * index + upto(BYTES // 16)
        first = (chunk + (512 * piece + 16 * lane)).to(tl.pointer_type(tl.uint32))
        return load_vectors(first, 4)


@triton.jit
def half_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def half(place: tl.tuple, T: tl.constexpr, AT: tl.constexpr) -> tl.tensor:
    """A float16 field, as float32 [1, threads]."""
    return half_bits(fixed(place, T, AT, 2))
