// A warp's two products of attention on Volta, whose mma is four 8 x 8 products, one to each quad pair (sums_volta.cuh).
//
// Lanes    A quad pair has 8 of the warp's queries. The SIDES pairs with the same ones take turns of 8 columns: of
//          positions for the scores, and of values for the sums. So 8 queries keep all four busy when decoding.
// Loads    There is no ldmatrix, and no need of it: a lane's operand is adjacent values of one query, key or value.
// Weights  A lane computes a few of two rows, and then needs all of one. They change hands in shared memory.
#pragma once
#include "kv_cache.cuh"

constexpr int SIDES = 32 / WARP_QUERIES, TURN = 8 * SIDES;
constexpr int ROW_LANES = 2 | 4 * (SIDES - 1);
constexpr int KEY_PITCH = Keys::ROOM + 8, VALUE_PITCH = SLICE + 16, WEIGHT_PITCH = TILE + 8;  // spread over the banks
static_assert(TILE % TURN == 0 && SLICE % TURN == 0);

typedef float Scores[2 * TILE / TURN][4];
typedef float Sums[2 * SLICE / TURN][4];

DEVICE int first_row() { return lane_id() / 4 % 4 / SIDES * 8; }
DEVICE int first_column() { return lane_id() / 4 % SIDES * 8; }
DEVICE int own_row(int h) { return first_row() + lane_id() / 16 * 4 + 2 * h + lane_id() % 2; }
DEVICE int own_column(int n) { return n / 2 * TURN + first_column() + n % 2 * 4 + (lane_id() & 2); }

template <int N> DEVICE auto& of_turn(float (&fragments)[N][4], int turn) { return *(float(*)[8])fragments[2 * turn]; }

struct Products {
  const u16 *query_at, *key_at, *value_at, *weight_at;
  u16* own_weights;

  // `spare` has WEIGHT_PITCH halves for each query of the block.
  METHOD Products(const u16* queries, const u16* keys, const u16* values, u16* spare) {
    const int lane = lane_id(), member = lane % 4 + lane / 16 * 4;
    own_weights = spare + warp_id() * WARP_QUERIES * WEIGHT_PITCH;
    query_at = queries + (first_row() + member) * KEY_PITCH;
    weight_at = own_weights + (first_row() + member) * WEIGHT_PITCH;
    key_at = keys + (first_column() + member) * KEY_PITCH;
    value_at = values + lane % 4 * VALUE_PITCH + first_column() + lane / 16 * 4;
  }

  METHOD void score(Scores& scores) const {
#pragma unroll 4
    for (int i = 0; i < Keys::ROOM; i += 8) {
      const uint4 a = *(const uint4*)(query_at + i);
#pragma unroll
      for (int turn = 0; turn < TILE / TURN; turn++) {
        const uint4 b = *(const uint4*)(key_at + turn * TURN * KEY_PITCH + i);
        mma_m8n8k4_f16(of_turn(scores, turn), a.x, a.y, b.x, b.y);
        mma_m8n8k4_f16(of_turn(scores, turn), a.z, a.w, b.z, b.w);
      }
    }
  }

  // A barrier must lie between two calls.
  METHOD void add_values(Sums& sums, const Scores& weights) const {
#pragma unroll
    for (int n = 0; n < 2 * TILE / TURN; n++)
#pragma unroll
      for (int h = 0; h < 2; h++)
        store_16_bits<2>(own_weights + own_row(h) * WEIGHT_PITCH + own_column(n), weights[n] + 2 * h, false);
    __syncwarp();
#pragma unroll 2
    for (int position = 0; position < TILE; position += 4) {
      const uint2 a = *(const uint2*)(weight_at + position);
#pragma unroll
      for (int turn = 0; turn < SLICE / TURN; turn++) {
        const uint2 b = *(const uint2*)(value_at + position * VALUE_PITCH + turn * TURN);
        mma_m8n8k4_f16_transposed(of_turn(sums, turn), a.x, a.y, b.x, b.y);
      }
    }
  }
};
