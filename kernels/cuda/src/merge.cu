// Joins the splits of attend.cu into each row's attention output.
#include "records.cuh"

KERNEL merge(OUTPUT_PARAMETERS, i64 rows, const float* __restrict__ partial, const int* __restrict__ positions,
             int value_size, int splits) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    const int used = min(positions[row] / 32 + 1, splits), size = value_size + 2;
    const float* results = partial + (row * (width / value_size) + column / value_size) * splits * size;
    float largest = minus_infinity(), sum = 0, total = 0;
    for (int split = 0; split < used; split++) largest = fmaxf(largest, results[split * size + value_size]);
    for (int split = 0; split < used; split++) {
      const float* result = results + split * size;
      const float fade = expf(result[value_size] - largest);
      sum = fmaf(result[column % value_size], fade, sum), total = fmaf(result[value_size + 1], fade, total);
    }
    return sum / total;
  });
}
