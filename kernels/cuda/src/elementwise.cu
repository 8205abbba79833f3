// out = a formula of its operands, which may hold a norm of each head. rms_norm.cu has norms of whole rows.
//
// Threads  One to each 4 columns, so a warp has 128 adjacent ones.
// Norms    Heads that tile those 128 are summed by their own lanes. Otherwise each warp sum every head that it
//          touches: reading a head again from the cache costs less than a barrier and fewer blocks would.
#include "formula.cuh"

KERNEL elementwise(OUTPUT_PARAMETERS, i64 rows, PARAMETERS) {
  start_kernel();
  const Output out = OUTPUT;
  const u32 warps = out.columns() / 128;
  const i64 row = (u32)warp_in_grid() / warps;
  const int first = (u32)warp_in_grid() % warps * 128, column = first + 4 * lane_id();
  if (row >= rows) return;
  Operands own;
  READ(row, column, width, own);
  float scales[4] = {}, values[4];
#if NORMED && HEAD_SIZE % 4 == 0 && 128 % HEAD_SIZE == 0
  fill(SCALE_OF(warp_sum(own.summed(column, width, 0), HEAD_SIZE / 4) / HEAD_SIZE), scales);
#elif NORMED
  for (int start = first / HEAD_SIZE * HEAD_SIZE; start < min(first + 128, width); start += HEAD_SIZE) {
    const int end = start + HEAD_SIZE;
    float sum = 0;
#pragma unroll 4
    for (int offset = 0; offset < HEAD_SIZE; offset += 128) {
      const int other = start + offset + 4 * lane_id();
      Operands more;
      READ(row, other, end, more);
      sum = more.summed(other, end, sum);
    }
    const float scale = SCALE_OF(warp_sum(sum) / HEAD_SIZE);
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (column + i >= start) scales[i] = scale;
  }
#endif
#pragma unroll
  for (int i = 0; i < 4; i++) values[i] = column + i < width ? own.result(i, scales[i]) : 0;
  out.write(row, column, values);
}
