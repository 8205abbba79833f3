// The type's unpack function, and what every template builds on it.
#pragma once
#include "unpack_k_quants.cuh"
#include "unpack_lattices.cuh"
#include "unpack_levels.cuh"
#include "unpack_uniform.cuh"

DEVICE Group group_of(const Span& span, int g) {
  const int first = 32 * g % CHUNK_VALUES;
  Group group;
  group.scale[1] = group.offset[0] = group.offset[1] = 0;
  unpack(Block{span.chunks[g / CHUNK_GROUPS], first / BLOCK_VALUES * BLOCK_BYTES}, first % BLOCK_VALUES / 32, group);
  return group;
}

// Word i with ZERO taken off its codes.
DEVICE u32 signed_word(const Group& group, int i) { return ZERO ? centred(group.words[i], ZERO) : group.words[i]; }

// Weight i of a group, with the same bits as the reference decoder.
DEVICE float weight_of(const Group& group, int i) {
#if TYPE_F32
  return __uint_as_float(group.words[i]);
#elif TYPE_F16 || TYPE_F8_E4M3
  return PLAIN_SCALE * half_to_float(group.words[i / 2] >> i % 2 * 16);
#elif TYPE_BF16
  return __uint_as_float(group.words[i / 2] >> i % 2 * 16 << 16);
#else
  const int part = i * PARTS / 32;
  // Under the exponent of 2^23 a byte's bits count ones, which is four times faster than converting it.
  constexpr int BIAS = ZERO || HAS_OFFSET ? 0 : 128;
  const u32 bits = pick_bytes(group.words[i / 4] ^ BIAS * EACH_BYTE, 0x4b000000u, 0x7440 + i % 4);
  const float scaled = group.scale[part] * (__uint_as_float(bits) - (8388608 + BIAS + ZERO));
  return HAS_OFFSET ? scaled + group.offset[part] : scaled;
#endif
}
