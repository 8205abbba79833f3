// The KV cache, in slabs of PAGE positions of one KV head: slab `page * KV heads + head`.
//
// f16      [position][ROOM] halves, padded with zeros.
// q8_0     [position][ROOM] codes, then [position][ROOM / 32] halves that scale them.
// Latent   There are only keys, and a value is the start of its key.
// A cell past the end of its sequence may hold NaN, which not even a weight of 0 hides. So may a page that no row sees.
#pragma once
#include "fast_math.cuh"

constexpr float NO_SCORE = -1e30f;  // finite, so that subtracting it from itself is not NaN
constexpr float LOG2_E = 1.442695041f;  // scores are kept as powers of 2

// A place in a slab. Offsets from it that the compiler knows cost no instruction.
template <int SIZE, bool Q8> struct Cached {
  static constexpr int ROOM = (SIZE + 15) / 16 * 16, PER_LANE = (SIZE + 31) / 32, VALUE_BYTES = Q8 ? 1 : 2;
  static constexpr int CELL_BYTES = Q8 ? ROOM + ROOM / 16 : 2 * ROOM;
  static constexpr bool HOLDS_HALVES = !Q8;
  u8* bytes;
  u16* scales;

  static METHOD Cached slab(u8* cache, i64 number) {
    u8* start = cache + number * (PAGE * CELL_BYTES);
    return {start, (u16*)(start + PAGE * ROOM)};
  }

  // One position by itself, in CELL_BYTES.
  static METHOD Cached cell(u8* start) { return {start, (u16*)(start + ROOM)}; }

  // That many positions and values on. Of two moves, one must be by a multiple of 32 values.
  METHOD Cached at(u32 position, u32 i = 0) const {
    return {bytes + (position * ROOM + i) * VALUE_BYTES, scales + (position * (ROOM / 32) + i / 32)};
  }

  // A whole warp asks for 16 positions to be brought to L2.
  METHOD void prefetch_tile() const {
    prefetch(bytes, 16 * ROOM * VALUE_BYTES);
    if (Q8) prefetch((const u8*)scales, ROOM);
  }

  // 8 values, for `halves`. The two are apart so that many loads can be in flight.
  METHOD uint4 load() const {
    if (!Q8) return *(const uint4*)bytes;
    const uint2 codes = *(const uint2*)bytes;
    return make_uint4(codes.x, codes.y, *scales, 0);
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

  METHOD float2 load_pair() const {
    if (!Q8) {
      const u32 both = *(const u32*)bytes;
      return make_float2(half_to_float(both), half_to_float(both >> 16));
    }
    const u16 codes = *(const u16*)bytes;
    const float scale = half_to_float(*scales);
    return make_float2(scale * (signed char)codes, scale * (signed char)(codes >> 8));
  }

  // A whole warp stores a head at each of `places`. Lane l has values l, l + 32, ...
  template <class... Places> static METHOD void store(const float (&head)[PER_LANE], Places... places) {
    constexpr float LIMIT = Q8 ? 65024 : 65504;  // 127 times a half
    const int lane = lane_id();
#pragma unroll
    for (int c = 0; c < PER_LANE; c++) {
      const float bounded = fminf(fmaxf(head[c], -LIMIT), LIMIT), value = head[c] == head[c] ? bounded : head[c];
      if (Q8) {
        const float largest = __uint_as_float(warp_max(__float_as_uint(value) & 0x7fffffffu));  // NaN wins
        const int code = __float2int_rn(value * (largest > 1e-36f ? __fdividef(127, largest) : 0));
        ((places.bytes[32 * c + lane] = code), ...);
        if (lane == 0) ((places.scales[c] = float_to_half(largest * (1.0f / 127))), ...);
      } else if (32 * c + lane < ROOM) {
        ((((u16*)places.bytes)[32 * c + lane] = float_to_half(value)), ...);
      }
    }
  }
};

typedef Cached<KEY_SIZE, KEY_Q8> Keys;
typedef Cached<LATENT ? KEY_SIZE : VALUE_SIZE, VALUE_Q8> Values;

#define SIGHT_PARAMETERS const int *bounds, const int *blocks, const int *pages, int table_stride, const float *sinks, float cap

// `cap * tanh(score / cap)`, of a score that is LOG2_E times as large.
DEVICE float capped(float score, float cap) {
  return cap * LOG2_E * (1 - __fdividef(2, fast_exp2(score * __fdividef(2, cap)) + 1));
}

// A running softmax starts from the head's sink, if `sinks` is given: a score of weight 1, with no value.
// Of the lanes whose totals are added up, one `counts` it.
DEVICE void start_softmax(float& largest, float& total, const float* sinks, int head, bool counts) {
  largest = sinks ? sinks[head] * LOG2_E : NO_SCORE, total = sinks && counts;
}
