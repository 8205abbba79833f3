// The type's unpack function, and what every template builds on it.
#pragma once
#include "unpack_k_quants.cuh"
#include "unpack_lattices.cuh"
#include "unpack_levels.cuh"
#include "unpack_uniform.cuh"

DEVICE Group group_of(const Chunk& chunk, int g) {
  Group group;
  group.scale[1] = group.offset[0] = group.offset[1] = 0;
  unpack(Block{chunk, 32 * g / BLOCK_VALUES * BLOCK_BYTES}, 32 * g % BLOCK_VALUES / 32, group);
  return group;
}

// Weight i of a group, with the same bits as the reference decoder.
DEVICE float weight_of(const Group& group, int i) {
#if TYPE_F32
  return __uint_as_float(group.words[i]);
#elif TYPE_F16
  return half_to_float(group.words[i / 2] >> i % 2 * 16);
#elif TYPE_BF16
  return __uint_as_float(group.words[i / 2] >> i % 2 * 16 << 16);
#else
  const int part = i * PARTS / 32;
  const float scaled = group.scale[part] * (signed char)(group.words[i / 4] >> i % 4 * 8);
  return HAS_OFFSET ? scaled + group.offset[part] : scaled;
#endif
}
