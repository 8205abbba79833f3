// The arithmetic that the row-wise kernels share with the GEMV, which can do their work as it reads its input.
#pragma once
#include "common.cuh"

// SiLU, or the tanh form of GELU. Both are x times a sigmoid, since (1 + tanh u) / 2 is the sigmoid of 2 u.
DEVICE float activated(float x, bool is_gelu) {
  const float inner = is_gelu ? 1.5957691216f * x * (1 + 0.044715f * x * x) : x;
  return __fdividef(x, 1 + __expf(-inner));
}

// An overflowed mean would give a row of zeros; mean - mean makes it NaN, which is reported.
DEVICE float rms_scale(float mean_square, float epsilon) { return rsqrtf(mean_square + epsilon) + (mean_square - mean_square); }
