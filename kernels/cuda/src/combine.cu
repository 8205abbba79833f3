// out[t] = addend[t] + the sum of weights[t][s] * (results[t * used + s] + biases[ids[t][s]]):
// joins a token's experts.
#include "quantized.cuh"

KERNEL combine(OUTPUT_PARAMETERS, i64 rows, const float* results, i64 results_stride, const float* weights, int used,
               const float* addend, i64 addend_stride, const float* biases, const int* ids) {
  start_kernel();
  OUTPUT.write_fours(rows, [&](i64 row, int column, float (&sums)[4]) {
    if (addend) read_floats(addend + row * addend_stride, column, width, sums);
    for (int first = 0; first < used; first += 4) {
      float values[4][4], shares[4];  // four experts' loads are in flight together
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const i64 pair = row * used + min(first + n, used - 1);
        shares[n] = first + n < used ? weights[pair] : 0;
        read_floats(results + pair * results_stride, column, width, values[n]);
      }
#pragma unroll
      for (int n = 0; n < 16; n++) sums[n % 4] = fmaf(shares[n / 4], values[n / 4][n % 4], sums[n % 4]);
    }
    for (int slot = 0; biases && slot < used; slot++) {
      float values[4];
      read_floats(biases + (i64)ids[row * used + slot] * width, column, width, values);
#pragma unroll
      for (int n = 0; n < 4; n++) sums[n] = fmaf(weights[row * used + slot], values[n], sums[n]);
    }
  });
}
