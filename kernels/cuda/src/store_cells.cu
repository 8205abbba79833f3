// Adds to a cache of cells.cuh the rows that end a block. One warp to each KV head of each row.
#include "cells.cuh"

KERNEL store_cells(u8* cache, const int* tables, int table_size, STEP_PARAMETERS, const float* x, i64 x_stride, int rows, int kv_heads,
                   int ratio) {
  start_kernel();
  const int row = (u32)warp_in_grid() / kv_heads, head = (u32)warp_in_grid() % kv_heads, lane = lane_id();
  if (row >= rows || !length_at(bounds, row) || length_at(bounds, row) % ratio) return;  // padding has no length
  const int* table = table_of(row, blocks, block_count, tables, table_size);
  u8* cell = Cell<KEY_SIZE, KEY_Q8>::at(cache, table, kv_heads, head, ratio, (length_at(bounds, row) - 1) / ratio).bytes;
  constexpr float LIMIT = KEY_Q8 ? 127 * 65504.0f : 65504;
  for (int i = lane; i < KEY_SIZE; i += 32) {
    const float given = x[row * x_stride + head * KEY_SIZE + i], value = given == given ? fminf(fmaxf(given, -LIMIT), LIMIT) : given;
    if (KEY_Q8) {
      const float largest = __uint_as_float(warp_max(__float_as_uint(value) & 0x7fffffffu));  // NaN wins
      u8* block = cell + i / 32 * 34;
      block[2 + lane] = __float2int_rn(value * (largest > 1e-36f ? 127 / largest : 0));
      if (lane == 0) *(u16*)block = float_to_half(largest * (1.0f / 127));
    } else {
      ((u16*)cell)[i] = float_to_half(value);
    }
  }
}
