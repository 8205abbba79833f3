// The GEMM's sums on Volta's fp16 tensor cores.
//
// Exact    Codes of weights and activations are small integers, which float16 holds exactly. Scales are
//          applied to each group's float32 sum, so nothing overflows and the result is that of int8.
// Layout   m8n8k4 is four 8 x 8 products, each fed by lanes 4q..4q+3 and 4q+16..4q+19, one row of A and one
//          token of B to a lane. So a lane passes its own row straight from registers. Sum i then belongs to
//          the row of lane (lane & ~2) | (i & 2), and to token (i & 5) | (lane & 2).
#pragma once
#include "quantized.cuh"
#include "weights.cuh"

// Two of a word's signed bytes as float16. Under the exponent of 1024, a byte's bits count ones.
DEVICE u32 codes_as_halves(u32 word, int pair) {
  return subtract_half_pairs(__byte_perm(word ^ 128 * EACH_BYTE, 0x64646464u, pair ? 0x4342 : 0x4140), 0x64806480u);
}

struct Sums {
  static constexpr int SCRATCH_WORDS = 4;
  float sums[TOKENS / 8][8] = {};

  METHOD void add(const Group& group, const u32* x, u32* scratch) {
    constexpr int WORDS = 16 / PARTS;
    const int lane = lane_id();
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      u32 a[WORDS];
#pragma unroll
      for (int i = 0; i < WORDS; i++)
        a[i] = QUANTIZED ? codes_as_halves(signed_word(group, (part * WORDS + i) / 2), i % 2) : group.words[i % GROUP_WORDS];
      float scale[2], offset[2];
      FOR_EACH_HALF(h) {
        scale[h] = QUANTIZED ? __shfl_sync(ALL_LANES, group.scale[part], (lane & ~2) | 2 * h) : PLAIN_SCALE;
        offset[h] = HAS_OFFSET ? __shfl_sync(ALL_LANES, group.offset[part], (lane & ~2) | 2 * h) : 0;
      }
#pragma unroll
      for (int n = 0; n < TOKENS / 8; n++) {
        u32 b[WORDS];
        load_words<WORDS>(b, x + (8 * n + lane % 4 + lane / 16 * 4) * X_STRIDE + part * WORDS);
        float c[8] = {};
#pragma unroll
        for (int i = 0; i < WORDS; i += 2) mma_m8n8k4_f16(c, a[i], a[i + 1], b[i], b[i + 1]);
#pragma unroll
        for (int i = 0; i < 8; i++) {
          const float4 factors = *(const float4*)(x + token_of(n, i) * X_STRIDE + 16);
          sums[n][i] = fmaf(c[i], scale[i / 2 % 2] * factors.x, sums[n][i]);
          if (HAS_OFFSET) sums[n][i] = fmaf(offset[i / 2 % 2], factors.x * code_sum(factors, part, PARTS), sums[n][i]);
        }
      }
    }
  }

  static METHOD int token_of(int n, int i) { return 8 * n + (i & 5) + (lane_id() & 2); }

  template <class Visit> METHOD void each(Visit visit) {
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n++)
#pragma unroll
      for (int i = 0; i < 8; i++) visit((lane_id() & ~2) | (i & 2), token_of(n, i), sums[n][i]);
  }
};
