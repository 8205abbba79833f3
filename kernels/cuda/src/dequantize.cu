// Tiled weights to contiguous rows of f32 (kind 0), f16 (1) or bf16 (2).
//
// Threads  One warp to each chunk of each tile. A lane unpacks its own row; the warp then turns each 32 x 32
//          square in shared memory, so that a store covers 32 adjacent values.
#include "weights.cuh"

KERNEL dequantize(void* __restrict__ out, int kind, const u8* __restrict__ weights, i64 rows, i64 columns, i64 chunks) {
  start_kernel();
  __shared__ float squares[WARPS][32][33];
  const int lane = lane_id();
  const i64 first_row = warp_in_grid() / chunks * 32, first_column = warp_in_grid() % chunks * CHUNK_VALUES;
  if (first_row >= rows) return;
  const int row_count = min(rows - first_row, (i64)32);
  const Chunk chunk(weights, warp_in_grid(), lane);
#pragma unroll
  for (int g = 0; g < CHUNK_GROUPS; g++) {
    const Group group = group_of(chunk, g);
#pragma unroll
    for (int i = 0; i < 32; i++) squares[warp_id()][lane][i] = weight_of(group, i);
    __syncwarp();
    const i64 column = first_column + 32 * g + lane;
#pragma unroll 4
    for (int row = 0; row < (column < columns ? row_count : 0); row++) {
      const float value = squares[warp_id()][row][lane];
      const i64 at = (first_row + row) * columns + column;
      if (kind == 0) ((float*)out)[at] = value;
      else ((u16*)out)[at] = kind == 1 ? float_to_half(value) : float_to_bf16(value);
    }
    __syncwarp();
  }
}
