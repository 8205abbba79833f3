// The 4-bit types whose codes pick one of 16 levels, which byte permutes look up in four constants.
#pragma once
#include "group.cuh"

// Gives the levels of a word's four low nibbles, and of its four high ones.
DEVICE void look_up(u32 word, u32& low, u32& high, u32 a, u32 b, u32 c, u32 d) {
  const u32 halves = 0x32103210u | (word >> 1 & 0x44444444u);
  u32 mixed[2];
  FOR_EACH_HALF(h) {
    const u32 within = (word & 0x77777777u) >> 16 * h;
    mixed[h] = pick_bytes(pick_bytes(a, b, within), pick_bytes(c, d, within), halves >> 16 * h);
  }
  low = __byte_perm(mixed[0], mixed[1], 0x6420), high = __byte_perm(mixed[0], mixed[1], 0x7531);
}

#if TYPE_IQ4_NL || TYPE_IQ4_XS
UNPACK(1, false, 0) {
#pragma unroll
  for (int i = 0; i < 4; i++) look_up(block.word(AT_QS, 4 * g + i), out.words[i], out.words[i + 4], IQ4_LEVELS);
  out.scale[0] = block.half(AT_D);
#if TYPE_IQ4_XS
  out.scale[0] *= (int)(block.bits(AT_SCALES_L, 4 * g, 4) | block.bits(AT_SCALES_H, 2 * g, 2) << 4) - 32;
#endif
}

#elif TYPE_MXFP4
UNPACK(1, false, 0) {
#pragma unroll
  for (int i = 0; i < 4; i++) look_up(block.word(AT_QS, i), out.words[i], out.words[i + 4], FP4_LEVELS);
  const u32 e = block.byte(AT_E, 0);
  out.scale[0] = __uint_as_float(e < 2 ? 1u << (21 + e) : (e - 1) << 23);  // 2^(e - 128)
}

#elif TYPE_NVFP4
UNPACK(2, false, 0) {
  FOR_EACH_HALF(h) {
#pragma unroll
    for (int i = 0; i < 2; i++)
      look_up(block.word(AT_QS, 4 * g + 2 * h + i), out.words[4 * h + i], out.words[4 * h + i + 2], FP4_LEVELS);
    // E4M3, halved because the levels are doubled. Its NaN reads as zero.
    const u32 byte = block.byte(AT_D, 2 * g + h), e4m3 = byte & 127;
    out.scale[h] = byte == 127 ? 0 : e4m3 < 8 ? e4m3 * (1.0f / 1024) : __uint_as_float((e4m3 << 20) + (119u << 23));
  }
}
#endif
