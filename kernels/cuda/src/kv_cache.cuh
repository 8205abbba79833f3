// The KV cache, in slabs of PAGE positions of one KV head: slab `page * KV heads + head`.
//
// f16      [position][ROOM] halves, padded with zeros.
// q8_0     [position][ROOM] codes, then [position][ROOM / 32] halves that scale them.
// q4_0     The same, with two codes to a byte, the first below, each raised by 8.
// Latent   There are only keys, and a value is the start of its key.
// Each KEY_BLOCK values of a key or query, and each VALUE_BLOCK of a value or result, go through a Hadamard transform.
// A cell past the end of its sequence may hold NaN, which not even a weight of 0 hides. So may a page that no row sees.
#pragma once
#include "fast_math.cuh"
#include "kv_rounding.cuh"

constexpr float NO_SCORE = -1e30f;  // finite, so that subtracting it from itself is not NaN
constexpr float LOG2_E = 1.442695041f;  // scores are kept as powers of 2

// A place in a slab. Offsets from it that the compiler knows cost no instruction.
template <int SIZE, int BITS> struct Cached {
  static constexpr int ROOM = (SIZE + 15) / 16 * 16, PER_LANE = (SIZE + 31) / 32, ROW_BYTES = ROOM * BITS / 8;
  static constexpr bool HOLDS_HALVES = BITS == 16;
  static constexpr int CELL_BYTES = ROW_BYTES + (HOLDS_HALVES ? 0 : ROOM / 16);
  u8* bytes;
  u16* scales;

  static METHOD Cached slab(u8* cache, i64 number) {
    u8* start = cache + number * (PAGE * CELL_BYTES);
    return {start, (u16*)(start + PAGE * ROW_BYTES)};
  }

  // One position by itself, in CELL_BYTES.
  static METHOD Cached cell(u8* start) { return {start, (u16*)(start + ROW_BYTES)}; }

  // That many positions and values on. Of two moves, one must be by a multiple of 32 values.
  METHOD Cached at(u32 position, u32 i = 0) const {
    return {bytes + (BITS == 4 ? position * ROW_BYTES + i / 2 : (position * ROOM + i) * (BITS / 8)), scales + (position * (ROOM / 32) + i / 32)};
  }

  // A whole warp asks for 16 positions to be brought to L2.
  METHOD void prefetch_tile() const {
    prefetch(bytes, 16 * ROW_BYTES);
    if (!HOLDS_HALVES) prefetch((const u8*)scales, ROOM);
  }

  // 8 values, for `halves`. The two are apart so that many loads can be in flight.
  METHOD uint4 load() const {
    if (HOLDS_HALVES) return *(const uint4*)bytes;
    if (BITS == 4) return make_uint4(*(const u32*)bytes, 0, *scales, 0);
    const uint2 codes = *(const uint2*)bytes;
    return make_uint4(codes.x, codes.y, *scales, 0);
  }

  static METHOD uint4 halves(uint4 loaded) {
    if (HOLDS_HALVES) return loaded;
    const u32 low = loaded.x & 0x0f0f0f0fu, high = loaded.x >> 4 & 0x0f0f0f0fu;
    const u32 x = BITS == 4 ? __byte_perm(low, high, 0x5140) : loaded.x ^ 0x80808080u;
    const u32 y = BITS == 4 ? __byte_perm(low, high, 0x7362) : loaded.y ^ 0x80808080u;
    // Those are the codes raised by 8 or 128. Under the byte 0x64, a byte b is the half 1024 + b.
    const auto pair = [&](u32 codes, u32 which) {
      const u32 raised = __byte_perm(codes, 0x64646464u, which);
      return multiply_half_pairs(subtract_half_pairs(raised, BITS == 4 ? 0x64086408u : 0x64806480u), loaded.z * 0x10001u);
    };
    return make_uint4(pair(x, 0x4140), pair(x, 0x4342), pair(y, 0x4140), pair(y, 0x4342));
  }

  METHOD float2 load_pair() const {
    if (HOLDS_HALVES) {
      const u32 both = *(const u32*)bytes;
      return make_float2(half_to_float(both), half_to_float(both >> 16));
    }
    const float scale = half_to_float(*scales);
    if (BITS == 4) return make_float2(scale * ((*bytes & 15) - 8), scale * ((*bytes >> 4) - 8));
    const u16 codes = *(const u16*)bytes;
    return make_float2(scale * (signed char)codes, scale * (signed char)(codes >> 8));
  }

  // A whole warp stores a head at each of `places`. Lane l has values l, l + 32, ...
  template <class... Places> static METHOD void store(const float (&head)[PER_LANE], Places... places) {
    constexpr float LIMIT = BITS == 8 ? 65024 : 65504;  // 127 times a half
    const int lane = lane_id();
#pragma unroll
    for (int c = 0; c < PER_LANE; c++) {
      const float bounded = fminf(fmaxf(head[c], -LIMIT), LIMIT), value = head[c] == head[c] ? bounded : head[c];
      if (BITS == 4) {
        float scale;
        const int code = to_nibble(value, scale) + 8, next = __shfl_xor_sync(ALL_LANES, code, 1);
        if (lane % 2 == 0) ((places.bytes[16 * c + lane / 2] = code | next << 4), ...);
        if (fabsf(scale) > LIMIT / 8) scale = scale < 0 ? -LIMIT / 8 : LIMIT / 8;  // `halves` must stay finite
        if (lane == 0) ((places.scales[c] = float_to_half(scale)), ...);
      } else if (BITS == 8) {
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

typedef Cached<KEY_SIZE, KEY_BITS> Keys;
typedef Cached<LATENT ? KEY_SIZE : VALUE_SIZE, VALUE_BITS> Values;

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
