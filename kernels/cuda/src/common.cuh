// Small pieces that most kernels use. Every launch has one dimension and whole warps.
#pragma once
#include "ptx.cuh"

#define METHOD __device__ __forceinline__

constexpr u32 ALL_LANES = 0xffffffffu;
constexpr int WARPS = THREADS / 32;

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE int warp_id() { return threadIdx.x / 32; }
DEVICE i64 thread_in_grid() { return (i64)blockIdx.x * THREADS + threadIdx.x; }
DEVICE i64 warp_in_grid() { return (i64)blockIdx.x * WARPS + warp_id(); }
DEVICE float minus_infinity() { return __uint_as_float(0xff800000u); }

// Over each run of `lanes` lanes. All of them get the result.
template <class T> DEVICE T warp_sum(T value, int lanes = 32) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <class T> DEVICE T warp_max(T value) {
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const T other = __shfl_xor_sync(ALL_LANES, value, step);
    value = other > value ? other : value;
  }
  return value;
}

// Rounds to nearest even in integers, since cards below sm_80 have no bf16 instruction.
DEVICE u16 float_to_bf16(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Moves `COUNT` words in 16-byte pieces; the address must be aligned to match.
template <int COUNT> DEVICE void load_words(u32* words, const void* from) {
#pragma unroll
  for (int i = 0; i < COUNT / 4; i++) {
    const uint4 piece = ((const uint4*)from)[i];
    words[4 * i] = piece.x, words[4 * i + 1] = piece.y, words[4 * i + 2] = piece.z, words[4 * i + 3] = piece.w;
  }
}

template <int COUNT> DEVICE void store_words(void* to, const u32* words) {
#pragma unroll
  for (int i = 0; i < COUNT / 4; i++)
    ((uint4*)to)[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
}
