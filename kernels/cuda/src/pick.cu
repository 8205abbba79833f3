// out[i] = x[numbers[i]], or x[i] without `numbers`. With only a quantized output, it readies a matmul.
#include "quantized.cuh"

KERNEL pick(OUTPUT_PARAMETERS, i64 rows, const float* x, i64 x_stride, const int* numbers) {
  start_kernel();
  OUTPUT.write_fours(rows, [&](i64 row, int column, float (&values)[4]) {
    read_floats(x + (numbers ? numbers[row] : row) * x_stride, column, width, values);
  });
}
