// A warp readies one head of the step's queries, keys or values. Lane l has values l, l + 32, ..., or zeros.
//
// RoPE     rotates ROPE_PAIRS pairs from value ROPE_FIRST on. A pair's speed is in 2^-32 turns for each position,
//          so that the product wraps around exactly, however far the position is. With AXES, the speeds are followed
//          by which of a row's four coordinates each pair turns by. Otherwise it is the first.
#pragma once
#include "activation.cuh"
#include "kv_cache.cuh"

template <int SIZE> DEVICE void load_head(float (&head)[(SIZE + 31) / 32], const float* from) {
#pragma unroll
  for (int c = 0; c < (SIZE + 31) / 32; c++) head[c] = 32 * c + lane_id() < SIZE ? from[32 * c + lane_id()] : 0;
}

DEVICE bool rotates(int i) { return i >= ROPE_FIRST && i < ROPE_FIRST + 2 * ROPE_PAIRS; }
DEVICE bool is_second(int i) { return NEOX ? i - ROPE_FIRST >= ROPE_PAIRS : (i - ROPE_FIRST) & 1; }
DEVICE int partner(int i) { return i + (is_second(i) ? -1 : 1) * (NEOX ? ROPE_PAIRS : 1); }

// What multiplies each value, and its partner, at one position. With a gain, which takes NORMED, an RMS norm
// comes first. It needs nothing that an earlier kernel of the step writes.
struct Rotation {
  float own[Keys::PER_LANE], partners[Keys::PER_LANE];
  bool normed;

  Rotation() = default;
  METHOD Rotation(const float* gain, const u32* speeds, const int* coordinates, float magnitude) : normed(NORMED && gain) {
#pragma unroll
    for (int c = 0; c < Keys::PER_LANE; c++) {
      const int i = 32 * c + lane_id(), n = i - ROPE_FIRST;
      const int pair = NEOX ? n - is_second(i) * ROPE_PAIRS : n / 2;
      const u32 speed = rotates(i) ? speeds[pair] : 0;
      const int position = coordinates[AXES && rotates(i) ? speeds[ROPE_PAIRS + pair] : 0];
      const float angle = (int)(speed * (u32)position) * (6.283185307f / 4294967296.0f);
      own[c] = rotates(i) ? magnitude * fast_cos(angle) : 1;
      partners[c] = (is_second(i) ? magnitude : -magnitude) * fast_sin(angle);
      if (normed) own[c] *= i < KEY_SIZE ? gain[i] : 0, partners[c] *= rotates(i) ? gain[partner(i)] : 0;
    }
  }
};

// A query or a key.
struct RotatedHead {
  float values[Keys::PER_LANE], partners[Keys::PER_LANE];

  METHOD void load(const float* from) {
    load_head<KEY_SIZE>(values, from);
#pragma unroll
    for (int c = 0; c < Keys::PER_LANE; c++) partners[c] = rotates(32 * c + lane_id()) ? from[partner(32 * c + lane_id())] : 0;
  }

  METHOD void apply(const Rotation& rotation, float epsilon) {
    float squares = 0;
#pragma unroll
    for (int c = 0; c < Keys::PER_LANE; c++) squares = fmaf(values[c], values[c], squares);
    const float norm = rotation.normed ? rms_scale(warp_sum(squares) / KEY_SIZE, epsilon) : 1;
#pragma unroll
    for (int c = 0; c < Keys::PER_LANE; c++) values[c] = norm * fmaf(partners[c], rotation.partners[c], values[c] * rotation.own[c]);
    transform<KEY_BLOCK, false>(values);
  }

  // Stores a query as halves, over a power of two that keeps it in their range. Gives what its scores must be
  // multiplied by to make them powers of 2 of the softmax.
  METHOD float store_query(u16* halves, float scale) const {
    u32 largest = 0;
#pragma unroll
    for (int c = 0; c < Keys::PER_LANE; c++) largest = max(largest, __float_as_uint(values[c]) & 0x7fffffffu);
    const int exponent = min(max((int)(warp_max(largest) >> 23), 1), 253);
#pragma unroll
    for (int c = 0; c < Keys::PER_LANE; c++)
      if (32 * c + lane_id() < Keys::ROOM)
        halves[32 * c + lane_id()] = float_to_half(values[c] * __uint_as_float((254 - exponent) << 23));
    return __uint_as_float(exponent << 23) * (scale * LOG2_E);
  }
};

#define HEAD_PARAMETERS                                                                                        \
  const float *q, i64 q_stride, const float *k, i64 k_stride, const float *v, i64 v_stride, const float *q_gain, \
      float q_epsilon, const float *k_gain, float k_epsilon, const u32 *speeds, float magnitude, float scale,  \
      u8 *keys, u8 *values, const int *coordinates
