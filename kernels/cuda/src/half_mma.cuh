// Products of halves on tensor cores, from capability 7.5 on. Lane 4 g + t of a warp holds, of 16 x 16 A, rows g
// and g + 8; of 16 x 8 B, column g; both at 2t, 2t + 1 and 8 more of the summed axis. Of C it holds
// columns 2t and 2t + 1 of rows g and g + 8.
#pragma once
#include "common.cuh"

DEVICE void multiply_halves(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  mma_m16n8k16_f16(c, a0, a1, a2, a3, b0, b1);
#else
  mma_m16n8k8_f16(c, a0, a1, b0);
  mma_m16n8k8_f16(c, a2, a3, b1);
#endif
}

DEVICE u32 half_pair(float low, float high) { return pair_of_16_bits(low, high, false); }

// Over the four lanes that hold one row of C.
DEVICE float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
  return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}
