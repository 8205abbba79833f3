// The GEMM's sums on the tensor cores of sm_75 and later: int8 for quantized types, and a plain type's own floats.
//
// Layout   Lanes write their rows to the warp's scratch and read them back as fragments. With g = lane / 4 and
//          t = lane % 4, every shape takes words t, t + 4, ... of rows g and g + 8 and of token g, and sum i
//          belongs to row g + 8 (i / 2) and token 2 t + i % 2.
// Banks    Rows and tokens are an odd number of 16-byte pieces apart, so fragment loads do not collide.
#pragma once
#include "quantized.cuh"
#include "weights.cuh"

constexpr int PART_STEPS = GROUP_WORDS / PARTS / 4;  // a step is four words of each row

// TF32 keeps 11 bits, which would change a router's choices. So a float is a rounded head and the rest, and
// three products of those keep about 21.
DEVICE u32 tf32_part(u32 bits, bool is_rest) {
  const u32 head = (bits + 0x1000) & 0xffffe000u;
  return is_rest ? __float_as_uint(__uint_as_float(bits) - __uint_as_float(head)) : head;
}

// The products of 16 rows and 8 tokens over one part of a group.
DEVICE void multiply(float (&c)[4], const u32 (&a)[PART_STEPS][2], const u32 (&b)[PART_STEPS]) {
#if BLOCK_VALUES > 1
  int dots[4] = {};
#if __CUDA_ARCH__ >= 800
  constexpr int LAST = PART_STEPS - 1;
  if (PARTS == 1) mma_m16n8k32_s8(dots, a[0][0], a[0][1], a[LAST][0], a[LAST][1], b[0], b[LAST]);
  else mma_m16n8k16_s8(dots, a[0][0], a[0][1], b[0]);
#else
#pragma unroll
  for (int k = 0; k < PART_STEPS; k++) FOR_EACH_HALF(h) mma_m8n8k16_s8(dots[2 * h], dots[2 * h + 1], a[k][h], b[k]);
#endif
#pragma unroll
  for (int i = 0; i < 4; i++) c[i] = dots[i];
#else
  c[0] = c[1] = c[2] = c[3] = 0;
#pragma unroll
  for (int k = 0; k < PART_STEPS; k += 2) {
#if TYPE_F32
#pragma unroll
    for (int term = 0; term < 3; term++)
      mma_m16n8k8_tf32(c, tf32_part(a[k][0], term == 0), tf32_part(a[k][1], term == 0), tf32_part(a[k + 1][0], term == 0),
                       tf32_part(a[k + 1][1], term == 0), tf32_part(b[k], term == 1), tf32_part(b[k + 1], term == 1));
#elif TYPE_BF16
    mma_m16n8k16_bf16(c, a[k][0], a[k][1], a[k + 1][0], a[k + 1][1], b[k], b[k + 1]);
#elif __CUDA_ARCH__ >= 800
    mma_m16n8k16_f16(c, a[k][0], a[k][1], a[k + 1][0], a[k + 1][1], b[k], b[k + 1]);
#else
    FOR_EACH_HALF(h) mma_m16n8k8_f16(c, a[k + h][0], a[k + h][1], b[k + h]);
#endif
  }
#endif
}

struct Sums {
  static constexpr int ROW_WORDS = GROUP_WORDS + 4, SCRATCH_WORDS = 32 * ROW_WORDS;
  float sums[TOKENS / 8][2][4] = {};

  METHOD void add(const Group& group, const u32* x, u32* scratch) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    u32* mine = scratch + lane_id() * ROW_WORDS;
    u32 words[GROUP_WORDS], fragments[2][GROUP_WORDS / 8][4];
#pragma unroll
    for (int i = 0; i < GROUP_WORDS; i++) words[i] = signed_word(group, i);
    __syncwarp();
    store_words<GROUP_WORDS>(mine, words);
    if (QUANTIZED) *(float4*)(mine + GROUP_WORDS) = make_float4(group.scale[0], group.offset[0], group.scale[1], group.offset[1]);
    __syncwarp();
    FOR_EACH_HALF(m) {
#pragma unroll
      for (int k = 0; k < GROUP_WORDS / 8; k++)
        load_fragments(fragments[m][k], scratch + (16 * m + lane_id() % 16) * ROW_WORDS + 8 * k + lane_id() / 16 * 4);
    }
#pragma unroll
    for (int part = 0; part < PARTS; part++) {
      const int first = 4 * PART_STEPS * part + t;
      u32 a[2][PART_STEPS][2];
      float2 row_factors[2][2];
      FOR_EACH_HALF(m) FOR_EACH_HALF(h) {
#pragma unroll
        for (int k = PART_STEPS * part; k < PART_STEPS * (part + 1); k++) a[m][k % PART_STEPS][h] = fragments[m][k / 2][k % 2 * 2 + h];
        const u32* row = scratch + (16 * m + 8 * h + g) * ROW_WORDS;
        row_factors[m][h] = QUANTIZED ? ((const float2*)(row + GROUP_WORDS))[part] : make_float2(PLAIN_SCALE, 0);
      }
#pragma unroll
      for (int n = 0; n < TOKENS / 8; n++) {
        u32 b[PART_STEPS];
#pragma unroll
        for (int k = 0; k < PART_STEPS; k++) b[k] = x[(8 * n + g) * X_STRIDE + first + 4 * k];
        float4 factors[2];
        FOR_EACH_HALF(h) factors[h] = *(const float4*)(x + (8 * n + 2 * t + h) * X_STRIDE + GROUP_WORDS);
        FOR_EACH_HALF(m) {
          float c[4];
          multiply(c, a[m], b);
#pragma unroll
          for (int i = 0; i < 4; i++) {
            float product = c[i] * row_factors[m][i / 2].x;
            if (HAS_OFFSET) product = fmaf(row_factors[m][i / 2].y, code_sum(factors[i % 2], part, PARTS), product);
            sums[n][m][i] = fmaf(product, factors[i % 2].x, sums[n][m][i]);
          }
        }
      }
    }
  }

  template <class Visit> METHOD void each(Visit visit) {
#pragma unroll
    for (int n = 0; n < TOKENS / 8; n++) FOR_EACH_HALF(m) {
#pragma unroll
      for (int i = 0; i < 4; i++) visit(16 * m + i / 2 * 8 + lane_id() / 4, 8 * n + lane_id() % 4 * 2 + i % 2, sums[n][m][i]);
    }
  }
};
