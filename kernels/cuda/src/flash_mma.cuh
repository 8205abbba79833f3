// A warp's two products of attention from capability 7.5 on, with the fragments of half_mma.cuh. wgmma has those too.
#pragma once
#include "half_mma.cuh"
#include "kv_cache.cuh"

static_assert(WARP_QUERIES == 16);
constexpr int ROW_LANES = 3;
constexpr int KEY_PITCH = Keys::ROOM + 8, VALUE_PITCH = SLICE + 8;  // the padding spreads ldmatrix over the banks

typedef float Scores[TILE / 8][4];
typedef float Sums[SLICE / 8][4];

DEVICE int own_row(int h) { return lane_id() / 4 + 8 * h; }
DEVICE int own_column(int n) { return 8 * n + lane_id() % 4 * 2; }

// The weights of positions 16 n to 16 n + 15, as the A of a product.
DEVICE void pack_weights(u32 (&a)[4], const Scores& weights, int n) {
#pragma unroll
  for (int i = 0; i < 4; i++) a[i] = half_pair(weights[2 * n + i / 2][i % 2 * 2], weights[2 * n + i / 2][i % 2 * 2 + 1]);
}

struct Products {
  static constexpr bool HOLDS_QUERIES = Keys::ROOM <= 128 && SLICE <= 128;  // in registers
  const u16 *query_at, *key_at, *value_at;
  u32 held[HOLDS_QUERIES ? Keys::ROOM / 16 : 1][4];

  // The warp's queries have arrived.
  METHOD Products(const u16* queries, const u16* keys, const u16* values, u16*) {
    const int lane = lane_id();
    query_at = queries + lane % 16 * KEY_PITCH + lane / 16 * 8;
    key_at = keys + (lane / 16 * 8 + lane % 8) * KEY_PITCH + lane / 8 % 2 * 8;
    value_at = values + lane % 16 * VALUE_PITCH + lane / 16 * 8;
    if (HOLDS_QUERIES) {
#pragma unroll
      for (int c = 0; c < Keys::ROOM / 16; c++) load_fragments(held[c], query_at + 16 * c);
    }
  }

  METHOD void score(Scores& scores) {
#pragma unroll(HOLDS_QUERIES ? Keys::ROOM / 16 : 2)
    for (int c = 0; c < Keys::ROOM / 16; c++) {
      u32(&a)[4] = held[HOLDS_QUERIES ? c : 0];
      if (!HOLDS_QUERIES) load_fragments(a, query_at + 16 * c);
#pragma unroll
      for (int n = 0; n < TILE / 16; n++) {
        u32 b[4];
        load_fragments(b, key_at + 16 * n * KEY_PITCH + 16 * c);
        multiply_halves(scores[2 * n], a[0], a[1], a[2], a[3], b[0], b[1]);
        multiply_halves(scores[2 * n + 1], a[0], a[1], a[2], a[3], b[2], b[3]);
      }
    }
  }

  METHOD void add_values(Sums& sums, const Scores& weights) const {
#pragma unroll
    for (int n = 0; n < TILE / 16; n++) {
      u32 a[4];
      pack_weights(a, weights, n);
#pragma unroll
      for (int c = 0; c < SLICE / 16; c++) {
        u32 b[4];
        load_fragments_transposed(b, value_at + 16 * n * VALUE_PITCH + 16 * c);
        multiply_halves(sums[2 * c], a[0], a[1], a[2], a[3], b[0], b[1]);
        multiply_halves(sums[2 * c + 1], a[0], a[1], a[2], a[3], b[2], b[3]);
      }
    }
  }
};
