// Joins the splits of query_blocks.cuh into each row's attention output.
#include "fast_math.cuh"
#include "quantized.cuh"

KERNEL merge(OUTPUT_PARAMETERS, i64 rows, const float* partial, int value_size, int splits) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    const int size = value_size + 2;
    const float* results = partial + (row * (width / value_size) + column / value_size) * splits * size;
    float largest = minus_infinity(), sum = 0, total = 0;
#pragma unroll 8
    for (int split = 0; split < splits; split++) {
      const float* result = results + split * size;
      const float best = fmaxf(largest, result[value_size]);
      const float fade = fast_exp2(largest - best), share = fast_exp2(result[value_size] - best);
      sum = fmaf(result[column % value_size], share, sum * fade);
      total = fmaf(result[value_size + 1], share, total * fade), largest = best;
    }
    return sum / total;
  });
}
