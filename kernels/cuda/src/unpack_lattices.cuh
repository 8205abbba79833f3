// IQ1, IQ2 and IQ3, whose codes each pick 8 or 4 values from a grid.
//
// A point of the grid is one word. In IQ3 its bytes are the values. In IQ1 and IQ2 its nibbles each select one of
// three GRID_LEVELS, so that a byte permute gives four values together with their signs.
#pragma once
#include "group.cuh"

#ifdef GRID
static __device__ const u32 __align__(16) grid[] = {GRID};

#ifdef GRID_IN_SHARED
__shared__ __align__(16) u32 shared_grid[sizeof(grid) / 4];
DEVICE u32 point(u32 index) { return shared_grid[index]; }
#else
DEVICE u32 point(u32 index) { return __ldg(grid + index); }
#endif

#define FOR_EACH_POINT(p) _Pragma("unroll") for (int p = 0; p < 4; p++)

#ifdef GRID_LEVELS
constexpr __device__ u32 level_bytes(int factor, int shift, int a, int b, int c) {
  return (u8)(factor * a + shift) | (u8)(factor * b + shift) << 8 | (u8)(factor * c + shift) << 16;
}

// Bit i of `signs` moves to bit 2 of nibble i. Taking even and odd bits apart keeps carries away from those.
DEVICE void set_signed(Group& out, int p, u32 entry, u32 signs) {
  const u32 selectors = entry | ((signs & 0x55) * 0x104104u & 0x04040404u) | ((signs & 0xaa) * 0x820820u & 0x40404040u);
  FOR_EACH_HALF(h)
  out.words[2 * p + h] = pick_bytes(level_bytes(1, 0, GRID_LEVELS), level_bytes(-1, 0, GRID_LEVELS), selectors >> 16 * h);
}

// IQ1 adds an eighth to each value (-1, 0 or 1) or takes one off, so its codes count eighths.
DEVICE void set_shifted(Group& out, int p, u32 entry, bool is_negative) {
  const u32 levels = is_negative ? level_bytes(8, -1, GRID_LEVELS) : level_bytes(8, 1, GRID_LEVELS);
  FOR_EACH_HALF(h) out.words[2 * p + h] = pick_bytes(levels, 0, entry >> 16 * h);
}
#else
// No magnitude is zero, so adding one never carries into the next byte.
DEVICE void set_signed(Group& out, int p, uint2 magnitudes, u32 signs) {
  const u32 low = spread_bits(signs & 15), high = spread_bits(signs >> 4);
  out.words[2 * p] = (magnitudes.x ^ low * 255) + low;
  out.words[2 * p + 1] = (magnitudes.y ^ high * 255) + high;
}
#endif

// The eighth sign is not stored: it makes the number of minus signs even.
DEVICE u32 with_parity(u32 seven) { return (seven + 128 * __popc(seven)) & 255; }

DEVICE float odd_scale(float d, u32 code, float unit) { return d * fmaf(code, 2 * unit, unit); }
#endif

// A kernel that defines GRID_IN_SHARED calls this in all threads before it unpacks. Scattered reads are faster there.
DEVICE void copy_grid_to_shared() {
#if defined(GRID) && defined(GRID_IN_SHARED)
  for (int i = threadIdx.x; i < sizeof(grid) / 16; i += blockDim.x) ((uint4*)shared_grid)[i] = __ldg((const uint4*)grid + i);
  __syncthreads();
#endif
}

#if TYPE_IQ1_S
UNPACK(1, false, 0) {
  FOR_EACH_POINT(p) {
    const u32 index = block.byte(AT_QS, 4 * g + p) | block.bits(AT_QH, 16 * g + 3 * p, 3) << 8;
    set_shifted(out, p, point(index), block.bits(AT_QH, 16 * g + 15, 1));
  }
  out.scale[0] = odd_scale(block.half(AT_D), block.bits(AT_QH, 16 * g + 12, 3), 0.125f);
}

#elif TYPE_IQ1_M
UNPACK(2, false, 0) {
  u32 d = 0;  // a float16, spread over the top nibbles of four 16-bit words
  FOR_EACH_POINT(p) {
    const int n = 4 * g + p;
    const u32 index = block.byte(AT_QS, n) | block.bits(AT_QH, 4 * n, 3) << 8;
    set_shifted(out, p, point(index), block.bits(AT_QH, 4 * n + 3, 1));
    d |= block.bits(AT_SCALES, 16 * p + 12, 4) << 4 * p;
  }
  FOR_EACH_HALF(h)
  out.scale[h] = odd_scale(half_to_float(d), block.bits(AT_SCALES, g / 2 * 16 + g % 2 * 6 + 3 * h, 3), 0.125f);
}

#elif TYPE_IQ2_XXS
UNPACK(1, false, 0) {
  const u32 rest = block.word(AT_QS, 2 * g + 1);
  FOR_EACH_POINT(p) set_signed(out, p, point(block.byte(AT_QS, 8 * g + p)), with_parity(rest >> 7 * p & 127));
  out.scale[0] = odd_scale(block.half(AT_D), rest >> 28, 0.125f);
}

#elif TYPE_IQ2_XS
UNPACK(2, false, 0) {
  FOR_EACH_POINT(p) {
    const int first = 16 * (4 * g + p);
    set_signed(out, p, point(block.bits(AT_QS, first, 9)), with_parity(block.bits(AT_QS, first + 9, 7)));
  }
  FOR_EACH_HALF(h) out.scale[h] = odd_scale(block.half(AT_D), block.bits(AT_SCALES, 8 * g + 4 * h, 4), 0.125f);
}

#elif TYPE_IQ2_S
UNPACK(2, false, 0) {
  FOR_EACH_POINT(p) {
    const int n = 4 * g + p;
    set_signed(out, p, point(block.byte(AT_QS, n) | block.bits(AT_QH, 2 * n, 2) << 8), block.byte(AT_SIGNS, n));
  }
  FOR_EACH_HALF(h) out.scale[h] = odd_scale(block.half(AT_D), block.bits(AT_SCALES, 8 * g + 4 * h, 4), 0.125f);
}

#elif TYPE_IQ3_XXS
UNPACK(1, false, 0) {
  const u32 rest = block.word(AT_SCALES_AND_SIGNS, g);
  FOR_EACH_POINT(p) {
    const int n = 8 * g + 2 * p;
    const uint2 magnitudes = make_uint2(point(block.byte(AT_QS, n)), point(block.byte(AT_QS, n + 1)));
    set_signed(out, p, magnitudes, with_parity(rest >> 7 * p & 127));
  }
  out.scale[0] = odd_scale(block.half(AT_D), rest >> 28, 0.25f);
}

#elif TYPE_IQ3_S
DEVICE u32 point_of_4(Block block, int n) { return point(block.byte(AT_QS, n) | block.bits(AT_QH, n, 1) << 8); }

UNPACK(1, false, 0) {
  FOR_EACH_POINT(p) {
    const int n = 4 * g + p;
    set_signed(out, p, make_uint2(point_of_4(block, 2 * n), point_of_4(block, 2 * n + 1)), block.byte(AT_SIGNS, n));
  }
  out.scale[0] = odd_scale(block.half(AT_D), block.bits(AT_SCALES, 4 * g, 4), 1);
}
#endif
