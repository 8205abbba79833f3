// The K-quants: 256 values in groups of 16 or 32, whose scales are quantized in turn.
#pragma once
#include "group.cuh"

#if TYPE_Q2_K
UNPACK(2, true, 0) {
  FOR_EACH_WORD(i) out.words[i] = byte_fields(block.word(AT_QS, g / 4 * 8 + i), g % 4 * 2, 2);
  FOR_EACH_HALF(h) {
    out.scale[h] = block.half(AT_D) * block.bits(AT_SCALES, 16 * g + 8 * h, 4);
    out.offset[h] = -block.half(AT_DMIN) * block.bits(AT_SCALES, 16 * g + 8 * h + 4, 4);
  }
}

#elif TYPE_Q3_K
UNPACK(2, false, 4) {
  FOR_EACH_WORD(i) {
    const u32 low = byte_fields(block.word(AT_QS, g / 4 * 8 + i), g % 4 * 2, 2);
    out.words[i] = low | byte_fields(block.word(AT_HMASK, i), g, 1, 2);
  }
  FOR_EACH_HALF(h) {
    const int n = 2 * g + h;
    const int low = block.bits(AT_SCALES, n % 8 * 8 + n / 8 * 4, 4);
    const int high = block.bits(AT_SCALES, 64 + n % 4 * 8 + n / 4 * 2, 2);
    out.scale[h] = block.half(AT_D) * ((low | high << 4) - 32);
  }
}

#elif TYPE_Q4_K || TYPE_Q5_K
// Groups 0-3 have six bits of a byte each. Groups 4-7 have a nibble, topped by the two spare bits.
DEVICE u32 six_bits(Block block, int g, int is_minimum) {
  const int early = 32 * is_minimum + g % 4 * 8;
  if (g < 4) return block.bits(AT_SCALES, early, 6);
  return block.bits(AT_SCALES, 64 + g % 4 * 8 + 4 * is_minimum, 4) | block.bits(AT_SCALES, early + 6, 2) << 4;
}

UNPACK(1, true, 0) {
  FOR_EACH_WORD(i) {
    out.words[i] = byte_fields(block.word(AT_QS, g / 2 * 8 + i), g % 2 * 4, 4);
#if TYPE_Q5_K
    out.words[i] |= byte_fields(block.word(AT_QH, i), g, 1, 4);
#endif
  }
  out.scale[0] = block.half(AT_D) * six_bits(block, g, 0);
  out.offset[0] = -block.half(AT_DMIN) * six_bits(block, g, 1);
}

#elif TYPE_Q6_K
UNPACK(2, false, 32) {
  FOR_EACH_WORD(i) {
    const u32 low = byte_fields(block.word(AT_QL, g / 4 * 16 + g % 2 * 8 + i), g % 4 / 2 * 4, 4);
    out.words[i] = low | byte_fields(block.word(AT_QH, g / 4 * 8 + i), g % 4 * 2, 2, 4);
  }
  FOR_EACH_HALF(h) out.scale[h] = block.half(AT_D) * (signed char)block.byte(AT_SCALES, 2 * g + h);
}
#endif
