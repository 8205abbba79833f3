// out = left + right
#include "records.cuh"

KERNEL add(OUTPUT_PARAMETERS, i64 rows, const float* left, i64 left_stride, const float* right, i64 right_stride) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    return left[row * left_stride + column] + right[row * right_stride + column];
  });
}
