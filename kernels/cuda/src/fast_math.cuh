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

DEVICE int arrive(int* counter) { return atomicAdd(counter, 1) + 1; }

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

#if __CUDA_ARCH__ >= 700
// Counts a block in, and gives the new count. With a barrier on each side, the block then sees all that the
// blocks before it wrote.
DEVICE int arrive(int* counter) {
  int before;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;" : "=r"(before) : "l"(counter) : "memory");
  return before + 1;
}
#endif

#endif
