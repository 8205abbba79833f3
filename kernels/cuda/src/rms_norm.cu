// out = a formula that holds a norm of the whole row, with one block to each row.
//
// The operands of the first HELD rounds stay in registers: 4,096 columns for a plain norm.
#include "formula.cuh"

constexpr int ROUND = 4 * THREADS;

KERNEL_WITH_ROOM(4) rms_norm(OUTPUT_PARAMETERS, PARAMETERS) {
  start_kernel();
  __shared__ float parts[WARPS];
  const Output out = OUTPUT;
  const i64 row = blockIdx.x;
  const int first = 4 * threadIdx.x;
  Operands held[HELD], more;
  float sum = 0;
#pragma unroll
  for (int n = 0; n < HELD; n++) READ(row, first + n * ROUND, width, held[n]);
  for (int column = first + HELD * ROUND; column < width; column += ROUND) {
    READ(row, column, width, more);
    sum = more.summed(column, width, sum);
  }
#pragma unroll
  for (int n = 0; n < HELD; n++) sum = held[n].summed(first + n * ROUND, width, sum);
  sum = warp_sum(sum);
  if (lane_id() == 0) parts[warp_id()] = sum;
  __syncthreads();
  const float scale = SCALE_OF(warp_sum(parts[lane_id() % WARPS], WARPS) / width);

  const auto finish = [&](int column, const Operands& operands) {
    float values[4];
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = column + i < width ? operands.result(i, scale) : 0;
    out.write(row, column, values);
  };
#pragma unroll
  for (int n = 0; n < HELD; n++)
    if (first + n * ROUND < out.columns()) finish(first + n * ROUND, held[n]);
  for (int column = first + HELD * ROUND; column < out.columns(); column += ROUND) {
    READ(row, column, width, more);
    finish(column, more);
  }
}
