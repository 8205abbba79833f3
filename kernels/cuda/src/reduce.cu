// Adds up the [split][row][width] parts of a split matmul, always in the same order.
#include "common.cuh"

KERNEL reduce(float* __restrict__ out, i64 stride, const float* __restrict__ addend, i64 addend_stride,
              const float* __restrict__ parts, i64 rows, int width, int splits) {
  start_kernel();
  const i64 row = thread_in_grid() / width, column = thread_in_grid() % width;
  if (row >= rows) return;
  float sum = 0;
  for (int split = 0; split < splits; split++) sum += parts[split * rows * width + thread_in_grid()];
  out[row * stride + column] = addend ? sum + addend[row * addend_stride + column] : sum;
}
