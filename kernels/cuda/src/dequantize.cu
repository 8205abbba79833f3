// Tiled weights to contiguous rows of f32 (kind 0), f16 (1) or bf16 (2).
//
// Threads  One warp to each span of each tile. A lane unpacks its own row. The warp then turns 64 columns at a
//          time in shared memory, so that its stores fill whole cache lines.
#include "weights.cuh"

constexpr int COLUMNS = 64, ROW_LANES = COLUMNS / 4;

DEVICE void write_four(void* out, int kind, i64 at, const float* shared, int count, bool is_aligned) {
  const float4 four = *(const float4*)shared;
  const float values[4] = {four.x, four.y, four.z, four.w};
  if (is_aligned && kind == 0) return store_floats<4>((float*)out + at, values);
  if (is_aligned) return store_16_bits<4>((u16*)out + at, values, kind == 2);
#pragma unroll 1
  for (int i = 0; i < min(count, 4); i++)
    if (kind == 0) ((float*)out)[at + i] = shared[i];
    else ((u16*)out)[at + i] = pair_of_16_bits(shared[i], 0, kind == 2);
}

// `out` is aligned to 16 bytes.
KERNEL dequantize(void* __restrict__ out, int kind, const u8* weights, i64 rows, int columns) {
  start_kernel();
  __shared__ __align__(16) float turned[WARPS][32][COLUMNS + 4];
  const int lane = lane_id(), place = warp_in_grid() % spans_in(columns);
  const i64 tile = warp_in_grid() / spans_in(columns);
  if (32 * tile >= rows) return;
  const int row_count = min(rows - 32 * tile, (i64)32), own = lane % ROW_LANES * 4;
  const Span span = Tile(weights, tile, columns).span(place, lane);
#pragma unroll
  for (int first = 0; first < SPAN_VALUES; first += COLUMNS) {
#pragma unroll
    for (int g = 0; g < COLUMNS / 32; g++) {
      const Group group = group_of(span, first / 32 + g);
      float values[32];
#pragma unroll
      for (int i = 0; i < 32; i++) values[i] = weight_of(group, i);
      store_floats<32>(&turned[warp_id()][lane][32 * g], values);
    }
    __syncwarp();
    const int column = place * SPAN_VALUES + first + own, stop = column < columns ? row_count : 0;
#pragma unroll 4
    for (int row = lane / ROW_LANES; row < stop; row += 32 / ROW_LANES)
      write_four(out, kind, (32 * tile + row) * columns + column, &turned[warp_id()][row][own], columns - column,
                 QUANTIZED || columns % 4 == 0);
    __syncwarp();
  }
}
