// The GEMM's sums without tensor cores: a lane keeps its own row for every token.
#pragma once
#include "dot.cuh"

struct Sums {
  static constexpr int SCRATCH_WORDS = 4;
  float sums[TOKENS] = {};

  METHOD void add(const Group& group, const u32* x, u32* scratch) {
#pragma unroll
    for (int t = 0; t < TOKENS; t++) sums[t] = add_dot(sums[t], group, x + t * X_STRIDE);
  }

  template <class Visit> METHOD void each(Visit visit) {
#pragma unroll
    for (int t = 0; t < TOKENS; t++) visit(lane_id(), t, sums[t]);
  }
};
