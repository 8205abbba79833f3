// IQ1, IQ2 and IQ3, whose codes each pick 8 or 4 values from a grid.
#pragma once
#include "group.cuh"

#ifdef GRID
static __device__ const u32 __align__(8) grid[] = {GRID};

#define FOR_EACH_POINT(p) _Pragma("unroll") for (int p = 0; p < 4; p++)

DEVICE uint2 point_of_8(u32 index) { return ((const uint2*)grid)[index]; }

// No magnitude is zero, so adding one never carries into the next byte.
DEVICE void set_signed(Group& out, int p, uint2 magnitudes, u32 signs) {
  const u32 low = spread_bits(signs & 15), high = spread_bits(signs >> 4);
  out.words[2 * p] = (magnitudes.x ^ low * 255) + low;
  out.words[2 * p + 1] = (magnitudes.y ^ high * 255) + high;
}

// IQ1 adds an eighth to each value (-1, 0 or 1) or takes one off, so its codes count eighths.
DEVICE void set_shifted(Group& out, int p, uint2 point, bool is_negative) {
  const u32 zero = is_negative ? 9 : 7;
  out.words[2 * p] = centred(byte_fields(byte_fields(point.x, 0, 2) + EACH_BYTE, 0, 2, 3), zero);
  out.words[2 * p + 1] = centred(byte_fields(byte_fields(point.y, 0, 2) + EACH_BYTE, 0, 2, 3), zero);
}

// The eighth sign is not stored: it makes the number of minus signs even.
DEVICE u32 with_parity(u32 seven) { return seven | (__popc(seven) & 1) << 7; }

DEVICE float odd_scale(float d, u32 code, float unit) { return d * ((2 * code + 1) * unit); }
#endif

#if TYPE_IQ1_S
UNPACK(1, false) {
  FOR_EACH_POINT(p) {
    const u32 index = block.byte(AT_QS, 4 * g + p) | block.bits(AT_QH, 16 * g + 3 * p, 3) << 8;
    set_shifted(out, p, point_of_8(index), block.bits(AT_QH, 16 * g + 15, 1));
  }
  out.scale[0] = odd_scale(block.half(AT_D), block.bits(AT_QH, 16 * g + 12, 3), 0.125f);
}

#elif TYPE_IQ1_M
UNPACK(2, false) {
  u32 d = 0;  // a float16, spread over the top nibbles of four 16-bit words
  FOR_EACH_POINT(p) {
    const int n = 4 * g + p;
    const u32 index = block.byte(AT_QS, n) | block.bits(AT_QH, 4 * n, 3) << 8;
    set_shifted(out, p, point_of_8(index), block.bits(AT_QH, 4 * n + 3, 1));
    d |= block.bits(AT_SCALES, 16 * p + 12, 4) << 4 * p;
  }
  FOR_EACH_HALF(h)
  out.scale[h] = odd_scale(half_to_float(d), block.bits(AT_SCALES, g / 2 * 16 + g % 2 * 6 + 3 * h, 3), 0.125f);
}

#elif TYPE_IQ2_XXS
UNPACK(1, false) {
  const u32 rest = block.word(AT_QS, 2 * g + 1);
  FOR_EACH_POINT(p) set_signed(out, p, point_of_8(block.byte(AT_QS, 8 * g + p)), with_parity(rest >> 7 * p & 127));
  out.scale[0] = odd_scale(block.half(AT_D), rest >> 28, 0.125f);
}

#elif TYPE_IQ2_XS
UNPACK(2, false) {
  FOR_EACH_POINT(p) {
    const int first = 16 * (4 * g + p);
    set_signed(out, p, point_of_8(block.bits(AT_QS, first, 9)), with_parity(block.bits(AT_QS, first + 9, 7)));
  }
  FOR_EACH_HALF(h) out.scale[h] = odd_scale(block.half(AT_D), block.bits(AT_SCALES, 8 * g + 4 * h, 4), 0.125f);
}

#elif TYPE_IQ2_S
UNPACK(2, false) {
  FOR_EACH_POINT(p) {
    const int n = 4 * g + p;
    set_signed(out, p, point_of_8(block.byte(AT_QS, n) | block.bits(AT_QH, 2 * n, 2) << 8), block.byte(AT_SIGNS, n));
  }
  FOR_EACH_HALF(h) out.scale[h] = odd_scale(block.half(AT_D), block.bits(AT_SCALES, 8 * g + 4 * h, 4), 0.125f);
}

#elif TYPE_IQ3_XXS
UNPACK(1, false) {
  const u32 rest = block.word(AT_SCALES_AND_SIGNS, g);
  FOR_EACH_POINT(p) {
    const int n = 8 * g + 2 * p;
    const uint2 magnitudes = make_uint2(grid[block.byte(AT_QS, n)], grid[block.byte(AT_QS, n + 1)]);
    set_signed(out, p, magnitudes, with_parity(rest >> 7 * p & 127));
  }
  out.scale[0] = odd_scale(block.half(AT_D), rest >> 28, 0.25f);
}

#elif TYPE_IQ3_S
DEVICE u32 point_of_4(Block block, int n) { return grid[block.byte(AT_QS, n) | block.bits(AT_QH, n, 1) << 8]; }

UNPACK(1, false) {
  FOR_EACH_POINT(p) {
    const int n = 4 * g + p;
    set_signed(out, p, make_uint2(point_of_4(block, 2 * n), point_of_4(block, 2 * n + 1)), block.byte(AT_SIGNS, n));
  }
  out.scale[0] = odd_scale(block.half(AT_D), block.bits(AT_SCALES, 4 * g, 4), 1);
}
#endif
