// Weights on the GPU: tiles of 32 rows, one row to each lane of a warp.
//
// Layout   A chunk is one block of a row, or 64 values if blocks are smaller. A tile holds the first chunk of
//          all its rows, then the second, and so on; rows and columns are padded with zero bytes. Inside,
//          16-byte piece p of row r is at 512 p + 16 r. What is left of the chunk follows in 4-byte words and
//          then a 2-byte unit, interleaved in the same way, so that no type grows.
// Why      The file's blocks are aligned to 2 bytes at best. Here a warp reads 512 adjacent bytes with each
//          load, and every field is at an offset known when compiling, so it is picked out of registers.
#pragma once
#include "common.cuh"

constexpr int CHUNK_VALUES = BLOCK_VALUES > 64 ? BLOCK_VALUES : 64;
constexpr int CHUNK_BYTES = CHUNK_VALUES / BLOCK_VALUES * BLOCK_BYTES;
constexpr int CHUNK_GROUPS = CHUNK_VALUES / 32;

// A span is what a thread loads at once: enough to keep memory busy, and few enough to stay in registers.
constexpr int SPAN_CHUNKS = CHUNK_VALUES * 4 <= 256 && CHUNK_BYTES <= 48 ? 4 : CHUNK_VALUES * 2 <= 256 && CHUNK_BYTES <= 72 ? 2 : 1;
constexpr int SPAN_VALUES = SPAN_CHUNKS * CHUNK_VALUES, SPAN_GROUPS = SPAN_VALUES / 32;

struct Chunk {
  u32 words[CHUNK_BYTES / 4 + 2];

  // The compiler drops the loads that go unused.
  METHOD void load(const u8* start, int lane) {
    constexpr int PIECES = CHUNK_BYTES / 16, WHOLE = CHUNK_BYTES / 4;
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
      const uint4 piece = load_once((const uint4*)start + 32 * p + lane);
      words[4 * p] = piece.x, words[4 * p + 1] = piece.y, words[4 * p + 2] = piece.z, words[4 * p + 3] = piece.w;
    }
#pragma unroll
    for (int w = 4 * PIECES; w < WHOLE; w++) words[w] = __ldg((const u32*)start + 32 * w + lane);
    words[WHOLE] = CHUNK_BYTES % 4 ? __ldg((const u16*)start + 64 * WHOLE + lane) : 0;
    words[WHOLE + 1] = 0;
  }
};

struct Span {
  Chunk chunks[SPAN_CHUNKS];
};

DEVICE int chunks_in(int columns) { return (columns + CHUNK_VALUES - 1) / CHUNK_VALUES; }
DEVICE int spans_in(int columns) { return (columns + SPAN_VALUES - 1) / SPAN_VALUES; }

struct Tile {
  const u8* start;
  int chunks;

  // `index` counts tiles through all experts.
  METHOD Tile(const u8* weights, i64 index, int columns)
      : start(weights + index * chunks_in(columns) * (32 * CHUNK_BYTES)), chunks(chunks_in(columns)) {}

  METHOD const u8* chunk_at(int index) const { return start + (i64)index * (32 * CHUNK_BYTES); }

  // Past the end of the row, its last chunk repeats; activations are zero there.
  METHOD Span span(int index, int lane) const {
    Span span;
#pragma unroll
    for (int c = 0; c < SPAN_CHUNKS; c++) span.chunks[c].load(chunk_at(c ? min(SPAN_CHUNKS * index + c, chunks - 1) : SPAN_CHUNKS * index), lane);
    return span;
  }

  // For a whole warp. A span past the end is ignored.
  METHOD void prefetch_span(int index) const {
    const int count = min(chunks - SPAN_CHUNKS * index, SPAN_CHUNKS);
    if (count > 0) prefetch(chunk_at(SPAN_CHUNKS * index), count * (32 * CHUNK_BYTES));
  }
};

// One block of a chunk, read by byte offsets into the file's layout.
struct Block {
  const Chunk& chunk;
  int start;

  METHOD u32 word(int field, int index = 0) const {
    const int at = start + field + 4 * index;
    return at % 4 ? __funnelshift_r(chunk.words[at / 4], chunk.words[at / 4 + 1], at % 4 * 8) : chunk.words[at / 4];
  }

  // `count` bits, from bit `first` of a field on.
  METHOD u32 bits(int field, int first, int count) const {
    const int at = 8 * (start + field) + first;
    const u32 low = chunk.words[at / 32];
    const u32 moved = at % 32 + count > 32 ? __funnelshift_r(low, chunk.words[at / 32 + 1], at % 32) : low >> at % 32;
    return moved & ((1u << count) - 1);
  }

  METHOD u32 byte(int field, int index) const { return bits(field, 8 * index, 8); }
  METHOD float half(int field) const { return half_to_float(bits(field, 0, 16)); }
};
