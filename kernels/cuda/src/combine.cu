// out[t] = addend[t] + the sum of weights[t][s] * results[t * used + s]: joins a token's experts.
#include "records.cuh"

KERNEL combine(OUTPUT_PARAMETERS, i64 rows, const float* results, i64 results_stride, const float* weights, int used,
               const float* addend, i64 addend_stride) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    float sum = 0;
    for (i64 pair = row * used; pair < (row + 1) * used; pair++) sum = fmaf(weights[pair], results[pair * results_stride + column], sum);
    return addend ? sum + addend[row * addend_stride + column] : sum;
  });
}
