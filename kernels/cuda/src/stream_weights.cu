// The weights with which a branch reads, writes and carries STREAMS residual streams, from stream_logits.cu.
// One thread to a row, with the square that Sinkhorn's method balances in its registers.
// Oracle   sinkhorn in reference/sparse.py.
#include "common.cuh"

constexpr int N = STREAMS, COUNT = N * (N + 2);

// Scales each line to a sum of nearly 1. Lines start `apart` values from each other, and go on in steps of `along`.
DEVICE void normalise(float (&square)[N * N], int apart, int along, float floor) {
#pragma unroll
  for (int line = 0; line < N; line++) {
    float sum = floor;
#pragma unroll
    for (int i = 0; i < N; i++) sum += square[line * apart + i * along];
    const float factor = __fdividef(1, sum);
#pragma unroll
    for (int i = 0; i < N; i++) square[line * apart + i * along] *= factor;
  }
}

KERNEL stream_weights(float* out, i64 out_stride, const float* sums, const float* scale, const float* base, int rows, int width, int iterations,
                      float floor, float epsilon) {
  start_kernel();
  const i64 row = thread_in_grid();
  if (row >= rows) return;
  out += row * out_stride, sums += row * (COUNT + 1);
  const float mean = sums[COUNT] / width, norm = rsqrtf(mean + epsilon) + (mean - mean);  // an overflow stays in sight, as NaN
  const auto logit = [&](int part, int i) { return fmaf(sums[part * N + i] * norm, scale[part], base[part * N + i]); };
  float square[N * N];
#pragma unroll
  for (int i = 0; i < N; i++) {
    out[i] = 1 / (1 + expf(-logit(0, i))) + floor, out[N + i] = 2 / (1 + expf(-logit(1, i)));
    float largest = minus_infinity();
#pragma unroll
    for (int j = 0; j < N; j++) largest = fmaxf(largest, square[i * N + j] = logit(2, i * N + j));
#pragma unroll
    for (int j = 0; j < N; j++) square[i * N + j] = expf(square[i * N + j] - largest);
  }
  normalise(square, N, 1, 0);
#pragma unroll
  for (int i = 0; i < N * N; i++) square[i] += floor;
  normalise(square, 1, N, floor);
  for (int round = 1; round < iterations; round++) normalise(square, N, 1, floor), normalise(square, 1, N, floor);
#pragma unroll
  for (int i = 0; i < N * N; i++) out[2 * N + i] = square[i];
}
