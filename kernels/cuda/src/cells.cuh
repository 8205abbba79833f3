// A cache whose cells are read one by one. A page is [KV head][cell], and a cell is SIZE halves, or blocks of Q8_0.
// A cell stands for `ratio` positions, and lies in the page of the last of them.
#pragma once
#include "common.cuh"

template <int SIZE, bool Q8> struct Cell {
  static constexpr int BYTES = Q8 ? SIZE / 32 * 34 : 2 * SIZE, PER_LANE = (SIZE + 31) / 32;
  u8* bytes;

  static METHOD Cell at(u8* cache, const int* table, int kv_heads, int head, u32 ratio, u32 number) {
    const u32 last = (number + 1) * ratio - 1, per_page = (PAGE + ratio - 1) / ratio;
    return {cache + (((i64)table[last / PAGE] * kv_heads + head) * per_page + last % PAGE / ratio) * BYTES};
  }

  METHOD float value(int i) const {
    if (!Q8) return half_to_float(((const u16*)bytes)[i]);
    const u8* block = bytes + i / 32 * 34;
    return half_to_float(*(const u16*)block) * (signed char)block[2 + i % 32];
  }

  // For a whole warp. Lane l gets values l, l + 32, ..., or zeros.
  METHOD void spread(float (&values)[PER_LANE]) const {
#pragma unroll
    for (int c = 0; c < PER_LANE; c++) values[c] = 32 * c + lane_id() < SIZE ? value(32 * c + lane_id()) : 0;
  }
};

// The positions of its sequence up to and with a row.
DEVICE int length_at(const int* bounds, int row) { return bounds[2 * row + 1]; }

// The page table of a row's sequence. Blocks are (first row, rows, sequence), in the order of their rows.
DEVICE const int* table_of(int row, const int* blocks, int block_count, const int* tables, int table_size) {
  int low = 0;
  for (int high = block_count; high - low > 1;) {
    const int middle = (low + high) / 2;
    (blocks[3 * middle] <= row ? low : high) = middle;
  }
  return tables + (i64)blocks[3 * low + 2] * table_size;
}

#define STEP_PARAMETERS const int *bounds, const int *blocks, int block_count
