// Single instructions that attention needs, with what stands in for them on a CPU.
#pragma once
#include "common.cuh"

#ifdef QK_EMULATED

DEVICE float fast_exp2(float x) { return __builtin_exp2f(x); }
DEVICE float fast_sin(float x) { return __builtin_sinf(x); }
DEVICE float fast_cos(float x) { return __builtin_cosf(x); }

DEVICE u32 multiply_half_pairs(u32 left, u32 right) {
  return float_to_half(half_to_float(left) * half_to_float(right)) |
         (u32)float_to_half(half_to_float(left >> 16) * half_to_float(right >> 16)) << 16;
}

#else

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 2^-21 from -pi to pi.
DEVICE float fast_sin(float x) { return __sinf(x); }
DEVICE float fast_cos(float x) { return __cosf(x); }

DEVICE u32 multiply_half_pairs(u32 left, u32 right) {
  u32 result;
  asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(left), "r"(right));
  return result;
}

#endif
