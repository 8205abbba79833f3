// out = x / sqrt(mean(x^2) + epsilon) * gain, with one block to each row.
#include "records.cuh"

KERNEL rms_norm(OUTPUT_PARAMETERS, const float* __restrict__ x, i64 x_stride, const float* __restrict__ gain, float epsilon) {
  __shared__ float parts[WARPS];
  const Output out = OUTPUT;
  x += blockIdx.x * x_stride;
  float squares = 0;
  for (int column = threadIdx.x; column < width; column += THREADS) squares = fmaf(x[column], x[column], squares);
  squares = warp_sum(squares);
  if (lane_id() == 0) parts[warp_id()] = squares;
  __syncthreads();
  const float mean = warp_sum(lane_id() < WARPS ? parts[lane_id()] : 0.0f) / width;
  // An overflowed mean would give a row of zeros; mean - mean makes it NaN, which is reported.
  const float scale = rsqrtf(mean + epsilon) + (mean - mean);
  for (int group = warp_id(); group < out.groups(); group += WARPS) {
    const int column = 32 * group + lane_id();
    out.write(blockIdx.x, group, column < width ? x[column] * scale * gain[column] : 0);
  }
}
