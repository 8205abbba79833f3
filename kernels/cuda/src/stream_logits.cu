// Before stream_weights.cu: a row's product with each of the matrix's `count` rows, and then with itself.
// One block to each product, since the matrix has few rows and they are long.
#include "common.cuh"

KERNEL stream_logits(float* sums, const float* x, i64 x_stride, const float* matrix, int width, int count) {
  start_kernel();
  __shared__ float parts[WARPS];
  const int index = blockIdx.x % (count + 1);
  const float *row = x + blockIdx.x / (count + 1) * x_stride, *other = index < count ? matrix + (i64)index * width : row;
  float sum = 0;
#pragma unroll 4
  for (int column = 4 * threadIdx.x; column < width; column += 4 * THREADS) {
    float left[4], right[4];
    read_floats(row, column, width, left), read_floats(other, column, width, right);
#pragma unroll
    for (int i = 0; i < 4; i++) sum = fmaf(left[i], right[i], sum);
  }
  sum = warp_sum(sum);
  if (lane_id() == 0) parts[warp_id()] = sum;
  __syncthreads();
  if (threadIdx.x) return;
  for (int warp = 1; warp < WARPS; warp++) sum += parts[warp];
  sums[blockIdx.x] = sum;
}
