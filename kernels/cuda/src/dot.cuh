// One row's group times one token's block of activations, in one thread: dp4a for quantized types, float32 for plain ones.
#pragma once
#include "quantized.cuh"
#include "weights.cuh"

constexpr int DOT_FORMAT = QUANTIZED ? INT8 : F32;

DEVICE float add_dot(float sum, const Group& group, const u32* x_block) {
  u32 x[value_words(DOT_FORMAT)];
  load_words<value_words(DOT_FORMAT)>(x, x_block);
  if constexpr (QUANTIZED) {
    const float4 factors = *(const float4*)(x_block + 8);
    float total = 0;
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      int dot = 0;
#pragma unroll
      for (int i = 8 / PARTS * part; i < 8 / PARTS * (part + 1); i++) dot = __dp4a((int)group.words[i], (int)x[i], dot);
      const float codes = code_sum(factors, part, PARTS), exact = ZERO ? fmaf(codes, -ZERO, dot) : dot;
      total = part ? fmaf(exact, group.scale[part], total) : exact * group.scale[part];
      if (HAS_OFFSET) total = fmaf(codes, group.offset[part], total);
    }
    return fmaf(total, factors.x, sum);
  } else {
    float dot = 0;
#pragma unroll
    for (int i = 0; i < value_words(DOT_FORMAT); i++) dot = fmaf(weight_of(group, i), __uint_as_float(x[i]), dot);
    return sum + dot;
  }
}
