// What attend_prompt.cu computes, with the warpgroup products of capability 9.0.
//
// Blocks   One to each unit of query_blocks.cuh. A warpgroup has 64 queries, and all values of their heads.
// Shared   The queries, two tiles of 64 keys, and two of their values. Each is halves in panels of 64 columns,
//          swizzled as ptx_hopper.cuh says. Keys and values lie alike, and wgmma transposes the values.
// Turns    The tensor cores compute a tile's scores, and then add the values of the tile before, whose weights are in
//          registers. Meanwhile the threads send for this tile's values and the next keys, and weigh the scores.
//          What they overwrite was last read a turn ago, so a turn needs one barrier.
#include "flash.cuh"
#include "ptx_hopper.cuh"

static_assert(TILE == 64 && SLICE == VALUE_SIZE && KEY_SIZE % 64 == 0 && VALUE_SIZE % 64 == 0);

template <int ROWS> struct Panels {
  static METHOD u32 at(u32 row, u32 column) { return (column / 64 * ROWS + row) * 64 + (column % 64 ^ row % 8 * 8); }
};

typedef u32 Weights[TILE / 16][4];

// The fence must follow the wait: until then, the copies have stored nothing.
DEVICE void finish_copies() { wait_for_copies(), publish_shared(), __syncthreads(); }

DEVICE void start_scores(Scores& scores, const u16* queries, const u16* keys) {
  const u64 a = descriptor(queries), b = descriptor(keys);
  wgmma_begin(scores);
#pragma unroll
  for (int i = 0; i < KEY_SIZE; i += 16) wgmma_f16(scores[0], a + Panels<QUERIES>::at(0, i) / 8, b + Panels<TILE>::at(0, i) / 8);
  wgmma_commit();
}

DEVICE void start_sums(Sums& sums, Weights& weights, const u16* values) {
  const u64 b = descriptor(values);
  wgmma_begin(sums, weights);
#pragma unroll
  for (int n = 0; n < TILE / 16; n++)
#pragma unroll
    for (int i = 0; i < VALUE_SIZE; i += 64) wgmma_f16_transposed(sums[i / 8], weights[n], b + Panels<TILE>::at(16 * n, i) / 8);
  wgmma_commit();
}

KERNEL_WITH_ROOM(1) attend_wgmma(OUTPUT_PARAMETERS, float* partial, BLOCK_PARAMETERS) {
  let_next_kernel_start();
  u16* query_tile = (u16*)aligned_dynamic_shared();
  const auto key_tile = [&](int turn) { return query_tile + (QUERIES + (turn & 1) * TILE) * KEY_SIZE; };
  const auto value_tile = [&](int turn) { return query_tile + (QUERIES + 2 * TILE) * KEY_SIZE + (turn & 1) * TILE * VALUE_SIZE; };
  const u16* own_queries = query_tile + Panels<QUERIES>::at(uniform_warp_id() / 4 * 64, 0);
  const Part part = PART(blockIdx.x, QUERIES);
  if (part.count <= 0) return wait_for_earlier_kernels();
  const int last = part.last_seen(QUERIES), step = TILE * splits;
  const auto slab_of = [&](int at) { return part.slab(min(at, last)); };
  int start = (part.first_seen(0) / TILE + part.split) * TILE, turn = 0;
  int slab = slab_of(start), next_slab = slab_of(start + step);
  wait_for_earlier_kernels();

  Softmax softmax(part, factors, sinks);
  Sums sums = {};
  Weights weights;
  const auto send_for_tiles = [&] {
    stage<VALUE_SIZE, Panels<TILE>>(value_tile(turn), Values::slab(values, slab), start, last);
    if (start + step <= last) stage<KEY_SIZE, Panels<TILE>>(key_tile(turn + 1), Keys::slab(keys, next_slab), start + step, last);
    slab = next_slab, next_slab = slab_of(start + 2 * step);
  };
  const auto end_turn = [&](const Scores& scores) {
#pragma unroll
    for (int n = 0; n < TILE / 16; n++) pack_weights(weights[n], scores, n);
    start += step, turn++;
    finish_copies();
  };
  if (start <= last) {
    stage_queries<Panels<QUERIES>>(query_tile, queries, part);
    stage<KEY_SIZE, Panels<TILE>>(key_tile(0), Keys::slab(keys, slab), start, last);
    finish_copies();
    Scores first = {};
    start_scores(first, own_queries, key_tile(0));
    send_for_tiles();
    wgmma_wait<0>(first);
    softmax.weigh(first, start, cap);
    end_turn(first);
#pragma unroll 1
    while (start <= last) {
      Scores scores = {};
      start_scores(scores, own_queries, key_tile(turn));
      start_sums(sums, weights, value_tile(turn - 1));
      send_for_tiles();
      wgmma_wait<1>(scores);
      softmax.weigh(scores, start, cap);
      wgmma_wait<0>(sums, weights);
      softmax.fade(sums);
      end_turn(scores);
    }
    start_sums(sums, weights, value_tile(turn - 1));
    wgmma_wait<0>(sums, weights);
    __syncthreads();  // the results take the place of the tiles
  }
  write_results(OUTPUT, partial, sums, softmax, part, splits);
}
