// y = factor * x + addend, where the addend may be absent. With a cap, out = cap * tanh(y / cap).
#include "records.cuh"

KERNEL add(OUTPUT_PARAMETERS, i64 rows, const float* x, i64 x_stride, const float* addend, i64 addend_stride, float factor, float cap) {
  start_kernel();
  OUTPUT.write_fours(rows, [&](i64 row, int column, float (&values)[4]) {
    float added[4] = {};
    read_floats(x + row * x_stride, column, width, values);
    if (addend) read_floats(addend + row * addend_stride, column, width, added);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float y = fmaf(factor, values[i], added[i]);
      values[i] = cap ? cap * tanhf(y / cap) + (y - y) : y;  // y - y keeps an overflow in sight, as NaN
    }
  });
}
