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

// The first line of a kernel that has nothing to do until those before it have finished.
DEVICE void start_kernel() { let_next_kernel_start(), wait_for_earlier_kernels(); }

// warp_id(), in a way that tells the compiler that all lanes agree. Branches on it then need no care.
DEVICE int uniform_warp_id() { return __shfl_sync(ALL_LANES, warp_id(), 0); }

// Over each run of `lanes` lanes. All of them get the result.
template <class T> DEVICE T warp_sum(T value, int lanes = 32) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
  return value;
}

template <class T> DEVICE T warp_max(T value, int lanes = 32) {
#pragma unroll
  for (int step = 1; step < lanes; step *= 2) {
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

DEVICE u32 pair_of_16_bits(float low, float high, bool is_bf16) {
#if __CUDA_ARCH__ >= 800
  return is_bf16 ? floats_to_bf16s(low, high) : floats_to_halves(low, high);
#else
  return is_bf16 ? float_to_bf16(low) | (u32)float_to_bf16(high) << 16 : float_to_half(low) | (u32)float_to_half(high) << 16;
#endif
}

// These move `COUNT` words in pieces of up to 16 bytes; the address must be aligned to match.
template <int COUNT> DEVICE void load_words(u32* words, const void* from) {
#pragma unroll
  for (int i = 0; i < COUNT / 4; i++) {
    const uint4 piece = ((const uint4*)from)[i];
    words[4 * i] = piece.x, words[4 * i + 1] = piece.y, words[4 * i + 2] = piece.z, words[4 * i + 3] = piece.w;
  }
}

template <int COUNT> DEVICE void store_words(void* to, const u32* words) {
  if constexpr (COUNT == 1) *(u32*)to = words[0];
  if constexpr (COUNT == 2) *(uint2*)to = make_uint2(words[0], words[1]);
  if constexpr (COUNT >= 4) {
#pragma unroll
    for (int i = 0; i < COUNT / 4; i++)
      ((uint4*)to)[i] = make_uint4(words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]);
  }
}

template <int COUNT> DEVICE void load_floats(float* values, const float* from) {
  u32 words[COUNT];
  load_words<COUNT>(words, from);
#pragma unroll
  for (int i = 0; i < COUNT / 4 * 4; i++) values[i] = __uint_as_float(words[i]);
}

template <int COUNT> DEVICE void store_floats(float* to, const float* values) {
  u32 words[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; i++) words[i] = __float_as_uint(values[i]);
  store_words<COUNT>(to, words);
}

template <int COUNT> DEVICE void store_16_bits(void* to, const float* values, bool is_bf16) {
  u32 words[COUNT / 2];
#pragma unroll
  for (int i = 0; i < COUNT / 2; i++) words[i] = pair_of_16_bits(values[2 * i], values[2 * i + 1], is_bf16);
  store_words<COUNT / 2>(to, words);
}

// These take a row of any width and alignment, and use 16-byte pieces where it allows. Past its end lie zeros.
template <int COUNT> DEVICE void read_floats(const float* row, int column, int width, float (&values)[COUNT]) {
  if (COUNT % 4 == 0 && column + COUNT <= width && (u64)(row + column) % 16 == 0) {
    load_floats<COUNT>(values, row + column);
  } else {
#pragma unroll
    for (int i = 0; i < COUNT; i++) values[i] = column + i < width ? row[column + i] : 0;
  }
}

DEVICE void write_floats(float* row, int column, int width, const float (&values)[4]) {
  if (column + 4 <= width && (u64)(row + column) % 16 == 0) return store_floats<4>(row + column, values);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (column + i < width) row[column + i] = values[i];
}
