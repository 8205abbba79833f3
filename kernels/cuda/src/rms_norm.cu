// out = x / sqrt(mean(x^2) + epsilon) * gain, with one block to each row. Its first 4,096 values stay in registers.
#include "activation.cuh"
#include "records.cuh"

constexpr int ROUND = 4 * THREADS, HELD = 4096 / ROUND;

KERNEL_WITH_ROOM(4) rms_norm(OUTPUT_PARAMETERS, const float* x, i64 x_stride, const float* gain, float epsilon) {
  start_kernel();
  __shared__ float parts[WARPS];
  const Output out = OUTPUT;
  const int first = 4 * threadIdx.x;
  x += blockIdx.x * x_stride;
  float held[HELD][4], gains[HELD][4], more[4], more_gains[4], squares = 0;
#pragma unroll
  for (int n = 0; n < HELD; n++) read_floats(x, first + n * ROUND, width, held[n]), read_floats(gain, first + n * ROUND, width, gains[n]);
  for (int column = first + HELD * ROUND; column < width; column += ROUND) {
    read_floats(x, column, width, more);
#pragma unroll
    for (int i = 0; i < 4; i++) squares = fmaf(more[i], more[i], squares);
  }
#pragma unroll
  for (int n = 0; n < 4 * HELD; n++) squares = fmaf(held[n / 4][n % 4], held[n / 4][n % 4], squares);
  squares = warp_sum(squares);
  if (lane_id() == 0) parts[warp_id()] = squares;
  __syncthreads();
  const float scale = rms_scale(warp_sum(parts[lane_id() % WARPS], WARPS) / width, epsilon);

  const auto finish = [&](int column, float (&values)[4], const float (&factors)[4]) {
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = column + i < width ? values[i] * scale * factors[i] : 0;
    out.write(blockIdx.x, column, values);
  };
#pragma unroll
  for (int n = 0; n < HELD; n++)
    if (first + n * ROUND < out.columns()) finish(first + n * ROUND, held[n], gains[n]);
  for (int column = first + HELD * ROUND; column < out.columns(); column += ROUND) {
    read_floats(x, column, width, more), read_floats(gain, column, width, more_gains);
    finish(column, more, more_gains);
  }
}
