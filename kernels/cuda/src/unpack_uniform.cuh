// Plain types, and types with evenly spaced levels and one scale for the whole block.
#pragma once
#include "group.cuh"

#if BLOCK_VALUES == 1
UNPACK(1, false) {
#pragma unroll
  for (int i = 0; i < GROUP_WORDS; i++) out.words[i] = block.word(0, i);
  out.scale[0] = 1;
}

#elif TYPE_Q1_0
UNPACK(1, false) {
  FOR_EACH_WORD(i) out.words[i] = centred(2 * spread_bits(block.bits(AT_QS, 32 * g + 4 * i, 4)), 1);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q2_0
UNPACK(1, false) {
  FOR_EACH_WORD(i) {
    const u32 byte = block.byte(AT_QS, 8 * g + i), halves = byte | byte << 12;
    out.words[i] = centred(byte_fields(halves | halves << 6, 0, 2), 1);
  }
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q4_0
UNPACK(1, false) {
  FOR_EACH_WORD(i) out.words[i] = centred(nibbles(block, AT_QS, i), 8);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q4_1
UNPACK(1, true) {
  FOR_EACH_WORD(i) out.words[i] = nibbles(block, AT_QS, i);
  out.scale[0] = block.half(AT_D), out.offset[0] = block.half(AT_M);
}

#elif TYPE_Q5_0
UNPACK(1, false) {
  FOR_EACH_WORD(i) out.words[i] = centred(nibbles(block, AT_QS, i) | spread_bits(block.bits(AT_QH, 4 * i, 4)) << 4, 16);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q5_1
UNPACK(1, true) {
  FOR_EACH_WORD(i) out.words[i] = nibbles(block, AT_QS, i) | spread_bits(block.bits(AT_QH, 4 * i, 4)) << 4;
  out.scale[0] = block.half(AT_D), out.offset[0] = block.half(AT_M);
}

#elif TYPE_Q8_0 || TYPE_Q8_1
UNPACK(1, false) {
  FOR_EACH_WORD(i) out.words[i] = block.word(AT_QS, i);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q8_K
UNPACK(1, false) {
  FOR_EACH_WORD(i) out.words[i] = block.word(AT_QS, 8 * g + i);
  out.scale[0] = __uint_as_float(block.word(AT_D));
}

#elif TYPE_TQ1_0
// Each byte is a fraction of 256. Tripling it drops its first base-3 digit; the third it lies in is the next.
DEVICE u32 base_three_digits(u32 word, int place) {
  const u32 power = place == 0 ? 1 : place == 1 ? 3 : place == 2 ? 9 : place == 3 ? 27 : 81, even = 0x00ff00ffu;
  const u32 low = ((word & even) * power & even) * 3, high = ((word >> 8 & even) * power & even) * 3;
  return (low >> 8 & even) | (high & ~even);
}

UNPACK(1, false) {
  FOR_EACH_WORD(i) {
    const int k = 8 * g + i;  // five digits of 32 bytes, five of the next 16, then four of the last 4
    const u32 digits = k < 40   ? base_three_digits(block.word(AT_QS, i), g)
                       : k < 60 ? base_three_digits(block.word(AT_QS, 8 + i % 4), (k - 40) / 4)
                                : base_three_digits(block.word(AT_QH), k - 60);
    out.words[i] = centred(digits, 1);
  }
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_TQ2_0
UNPACK(1, false) {
  FOR_EACH_WORD(i) out.words[i] = centred(byte_fields(block.word(AT_QS, g / 4 * 8 + i), g % 4 * 2, 2), 1);
  out.scale[0] = block.half(AT_D);
}
#endif
