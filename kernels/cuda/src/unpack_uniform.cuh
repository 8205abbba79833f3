// Plain types, and types with evenly spaced levels and one scale for the whole block.
#pragma once
#include "group.cuh"

#if TYPE_F8_E4M3
// The seven bits after the sign move down by one. Only NaN carries into the bit that this frees.
UNPACK(1, false, 0) {
#pragma unroll
  for (int i = 0; i < GROUP_WORDS; i++) {
    const u32 pair = pick_bytes(block.word(0, i / 2), 0, i % 2 ? 0x3424 : 0x1404), size = pair >> 1 & 0x3f803f80u;
    out.words[i] = (pair & 0x80008000u) | size | ((size + 0x00800080u) & 0x40004000u);
  }
  out.scale[0] = 1;
}

#elif BLOCK_VALUES == 1
UNPACK(1, false, 0) {
#pragma unroll
  for (int i = 0; i < GROUP_WORDS; i++) out.words[i] = block.word(0, i);
  out.scale[0] = 1;
}

#elif TYPE_Q1_0
UNPACK(1, false, 1) {
  FOR_EACH_WORD(i) out.words[i] = 2 * spread_nibble(block.word(AT_QS, g), i);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q2_0
UNPACK(1, false, 1) {
#pragma unroll
  for (int i = 0; i < 4; i++) {
    const u32 word = block.word(AT_QS, 2 * g + i / 2);
    u32 alternate[2];  // as selectors, nibbles become bytes
    FOR_EACH_HALF(h) alternate[h] = pick_bytes(0x03020100u, 0, (word >> 2 * h & 0x33333333u) >> i % 2 * 16);
    FOR_EACH_HALF(h) out.words[2 * i + h] = pick_bytes(alternate[0], alternate[1], h ? 0x7362 : 0x5140);
  }
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q4_0
UNPACK(1, false, 8) {
  FOR_EACH_WORD(i) out.words[i] = nibbles(block, AT_QS, i);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q4_1
UNPACK(1, true, 0) {
  FOR_EACH_WORD(i) out.words[i] = nibbles(block, AT_QS, i);
  out.scale[0] = block.half(AT_D), out.offset[0] = block.half(AT_M);
}

#elif TYPE_Q5_0
UNPACK(1, false, 16) {
  FOR_EACH_WORD(i) out.words[i] = nibbles(block, AT_QS, i) | spread_nibble(block.word(AT_QH), i) << 4;
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q5_1
UNPACK(1, true, 0) {
  FOR_EACH_WORD(i) out.words[i] = nibbles(block, AT_QS, i) | spread_nibble(block.word(AT_QH), i) << 4;
  out.scale[0] = block.half(AT_D), out.offset[0] = block.half(AT_M);
}

#elif TYPE_Q8_0 || TYPE_Q8_1
UNPACK(1, false, 0) {
  FOR_EACH_WORD(i) out.words[i] = block.word(AT_QS, i);
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_Q8_K
UNPACK(1, false, 0) {
  FOR_EACH_WORD(i) out.words[i] = block.word(AT_QS, 8 * g + i);
  out.scale[0] = __uint_as_float(block.word(AT_D));
}

#elif TYPE_TQ1_0
// Each byte is a fraction of 256. Tripling it drops its first base-3 digit; the third it lies in is the next.
DEVICE u32 base_three_digits(u32 word, int place) {
  const u32 power = place == 0 ? 1 : place == 1 ? 3 : place == 2 ? 9 : place == 3 ? 27 : 81, even = 0x00ff00ffu;
  const u32 low = ((word & even) * power & even) * 3, high = (pick_bytes(word, 0, 0x4341) * power & even) * 3;
  return pick_bytes(low, high, 0x7351);
}

UNPACK(1, false, 1) {
  FOR_EACH_WORD(i) {
    const int k = 8 * g + i;  // five digits of 32 bytes, five of the next 16, then four of the last 4
    out.words[i] = k < 40   ? base_three_digits(block.word(AT_QS, i), g)
                   : k < 60 ? base_three_digits(block.word(AT_QS, 8 + i % 4), (k - 40) / 4)
                            : base_three_digits(block.word(AT_QH), k - 60);
  }
  out.scale[0] = block.half(AT_D);
}

#elif TYPE_TQ2_0
UNPACK(1, false, 1) {
  FOR_EACH_WORD(i) out.words[i] = byte_fields(block.word(AT_QS, g / 4 * 8 + i), g % 4 * 2, 2);
  out.scale[0] = block.half(AT_D);
}
#endif
