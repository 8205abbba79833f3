// The Hadamard transform and the 4-bit codes of reference/kv_cache.py. Each function takes a whole warp.
#pragma once
#include "common.cuh"

// BLOCK^-0.5
template <int BLOCK> constexpr float HADAMARD_NORM = 0.5f * HADAMARD_NORM<BLOCK / 4>;
template <> constexpr float HADAMARD_NORM<1> = 1;
template <> constexpr float HADAMARD_NORM<2> = 0.7071067812f;

// Of each BLOCK values. Lane l has values l, l + 32, ...; or if ADJACENT, the N from N l on.
template <int BLOCK, bool ADJACENT, int N> DEVICE void transform(float (&values)[N]) {
#pragma unroll
  for (int c = 0; c < N; c++) values[c] = BLOCK > 1 ? __fmul_rn(values[c], HADAMARD_NORM<BLOCK>) : values[c];
#pragma unroll
  for (int distance = 1; distance < BLOCK; distance *= 2) {
    const int lanes = ADJACENT ? distance / N : distance % 32, places = ADJACENT ? distance % N : distance / 32;
    float partners[N];
#pragma unroll
    for (int c = 0; c < N; c++) partners[c] = lanes ? __shfl_xor_sync(ALL_LANES, values[c], lanes) : values[(c ^ places) % N];
#pragma unroll
    for (int c = 0; c < N; c++) values[c] = (lane_id() & lanes) || (c & places) ? partners[c] - values[c] : partners[c] + values[c];
  }
}

// A lane's code from -8 to 7, and the scale of all 32.
DEVICE int to_nibble(float value, float& scale) {
  const u32 bits = __float_as_uint(value), largest = warp_max(bits << 1 | bits >> 31);  // NaN wins
  const float peak = __uint_as_float(largest >> 1 | largest << 31);
  const int fine = __float2int_rn(value * (fabsf(peak) > 1e-30f ? -2048 / peak : 0));
  const auto code_at = [&](int eighths) { return min(max((fine * eighths + (1 << 13)) >> 14, -8), 7); };
  int best = 64;
  float best_products = 256, best_squares = 1;
#pragma unroll
  for (int eighths = PEAKS_START; eighths < PEAKS_STOP; eighths += PEAKS_STEP) {
    const u32 code = code_at(eighths), both = warp_sum(code * fine << 12 | code * code);  // of 20 bits and 12
    const float products = both >> 12, squares = both & 0xfff;
    if (products * products * best_squares > best_products * best_products * squares)
      best = eighths, best_products = products, best_squares = squares;
  }
  scale = peak * (-1.0f / 2048) * (best_products / best_squares);
  return code_at(best);
}
