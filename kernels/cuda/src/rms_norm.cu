// out = x / sqrt(mean(x^2) + epsilon) * gain, with one block to each row.
#include "activation.cuh"
#include "records.cuh"

KERNEL rms_norm(OUTPUT_PARAMETERS, const float* __restrict__ x, i64 x_stride, const float* __restrict__ gain, float epsilon) {
  start_kernel();
  __shared__ float parts[WARPS];
  const Output out = OUTPUT;
  x += blockIdx.x * x_stride;
  float squares = 0;
  for (int column = threadIdx.x; column < width; column += THREADS) squares = fmaf(x[column], x[column], squares);
  squares = warp_sum(squares);
  if (lane_id() == 0) parts[warp_id()] = squares;
  __syncthreads();
  const float mean = warp_sum(lane_id() < WARPS ? parts[lane_id()] : 0.0f) / width;
  const float scale = rms_scale(mean, epsilon);
  for (int column = 4 * threadIdx.x; column < out.columns(); column += 4 * THREADS) {
    float values[4], gains[4];
    read_floats(x, column, width, values), read_floats(gain, column, width, gains);
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = column + i < width ? values[i] * scale * gains[i] : 0;
    out.write(blockIdx.x, column, values);
  }
}
