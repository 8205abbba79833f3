// The KV cache, in slabs of PAGE positions of one KV head: slab `page * KV heads + head`.
//
// f16      [position][ROOM] halves, padded with zeros.
// q8_0     [position][ROOM] codes, then [position][ROOM / 32] halves that scale them.
// Latent   There are only keys, and a value is the start of its key.
// A cell that no step has written may hold NaN, so a position past the end reads the last one instead.
#pragma once
#include "fast_math.cuh"

constexpr float NO_SCORE = -1e30f;  // finite, so that subtracting it from itself is not NaN

template <int SIZE, bool Q8> struct Slab {
  static constexpr int ROOM = (SIZE + 7) / 8 * 8, PER_LANE = (SIZE + 31) / 32;
  static constexpr int BYTES = PAGE * (Q8 ? ROOM + ROOM / 16 : 2 * ROOM);
  static constexpr bool HOLDS_HALVES = !Q8;
  u8* bytes;

  METHOD Slab(u8* cache, i64 number) : bytes(cache + number * BYTES) {}
  METHOD u8* at(int position, int i) const { return bytes + (position * ROOM + i) * (Q8 ? 1 : 2); }
  METHOD u16* scale_at(int position, int i) const { return (u16*)(bytes + PAGE * ROOM) + position * (ROOM / 32) + i / 32; }

  // Values i to i + 7, for `halves`. The two are apart so that many loads can be in flight.
  METHOD uint4 load(int position, int i) const {
    if (!Q8) return *(const uint4*)at(position, i);
    const uint2 codes = *(const uint2*)at(position, i);
    return make_uint4(codes.x, codes.y, *scale_at(position, i), 0);
  }

  static METHOD uint4 halves(uint4 loaded) {
    if (!Q8) return loaded;
    // Under the byte 0x64, a code with its sign bit flipped is the half 1152 + code.
    const auto pair = [&](u32 codes, u32 which) {
      const u32 raised = __byte_perm(codes ^ 0x80808080u, 0x64646464u, which);
      return multiply_half_pairs(subtract_half_pairs(raised, 0x64806480u), loaded.z * 0x10001u);
    };
    return make_uint4(pair(loaded.x, 0x4140), pair(loaded.x, 0x4342), pair(loaded.y, 0x4140), pair(loaded.y, 0x4342));
  }

  // Values i and i + 1.
  METHOD float2 pair(int position, int i) const {
    if (!Q8) {
      const u32 both = *(const u32*)at(position, i);
      return make_float2(half_to_float(both), half_to_float(both >> 16));
    }
    const u16 codes = *(const u16*)at(position, i);
    const float scale = half_to_float(*scale_at(position, i));
    return make_float2(scale * (signed char)codes, scale * (signed char)(codes >> 8));
  }

  // A whole warp rounds a head to what the cache holds, and stores it if asked. Lane l has values l, l + 32, ...
  METHOD void round_and_store(float (&head)[PER_LANE], int position, bool store) const {
    constexpr float LIMIT = Q8 ? 65024 : 65504;  // 127 times a half
#pragma unroll
    for (int c = 0; c < PER_LANE; c++) {
      const int i = 32 * c + lane_id();
      const float value = head[c] > LIMIT ? LIMIT : head[c] < -LIMIT ? -LIMIT : head[c];
      if (Q8) {
        const float largest = __uint_as_float(warp_max(__float_as_uint(value) & 0x7fffffffu));  // NaN wins
        const u16 scale = float_to_half(largest / 127);
        const int code = __float2int_rn(value * (largest > 1e-36f ? 127 / largest : 0));
        head[c] = half_to_float(scale) * code;
        if (store) *(signed char*)at(position, i) = code;
        if (store && lane_id() == 0) *scale_at(position, i) = scale;
      } else {
        const u16 bits = float_to_half(value);
        head[c] = half_to_float(bits);
        if (store && i < ROOM) *(u16*)at(position, i) = bits;
      }
    }
  }
};

typedef Slab<KEY_SIZE, KEY_Q8> Keys;
typedef Slab<LATENT ? KEY_SIZE : VALUE_SIZE, VALUE_Q8> Values;

// The first position that a row sees. Without a window, `window` is the largest int.
DEVICE int first_seen(int position, int window) { return max(position - window + 1, 0); }
