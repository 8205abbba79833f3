// Attention of many queries on tensor cores, with a running softmax in float32, so that scores are never stored.
//
// Blocks   One to each unit of query_blocks.cuh and each SLICE of the values. Registers hold no more than 256 of
//          them, so wider values compute their scores again.
// Threads  A warp has WARP_QUERIES queries. All share a tile of TILE keys, and one of their values, as halves in shared
//          memory. The values arrive while the scores are computed, and the next keys while they are weighed.
// Shared   Queries, keys, values, in padded rows; then what `Products` needs.
// A head of 72 runs as one of 80, with zeros.
#include "flash.cuh"

constexpr int SLICES = (VALUE_SIZE + SLICE - 1) / SLICE;

template <int PITCH> struct Padded {
  static METHOD int at(int row, int column) { return row * PITCH + column; }
};

DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  wait_for_copies();
#endif
  __syncthreads();
}

KERNEL attend_prompt(OUTPUT_PARAMETERS, float* partial, BLOCK_PARAMETERS) {
  let_next_kernel_start();
  u16 *query_tile = (u16*)dynamic_shared(), *key_tile = query_tile + QUERIES * KEY_PITCH, *value_tile = key_tile + TILE * KEY_PITCH;
  const int own = WARP_QUERIES * warp_id(), first_value = blockIdx.x % SLICES * SLICE;
  const Part part = PART(blockIdx.x / SLICES, QUERIES);
  if (part.count <= 0) return wait_for_earlier_kernels();
  const int last = part.last_seen(QUERIES), step = TILE * splits;
  const auto slab_of = [&](int at) { return part.slab(min(at, last)); };
  int start = (part.first_seen(0) / TILE + part.split) * TILE;
  int slab = slab_of(start);
  wait_for_earlier_kernels();

  stage_queries<Padded<KEY_PITCH>>(query_tile, queries, part);
  if (start <= last) stage<Keys::ROOM, Padded<KEY_PITCH>>(key_tile, Keys::slab(keys, slab), start, last);
  Softmax softmax(part, factors, sinks);
  const int earliest = part.first_seen(own), latest = part.last_seen(own + WARP_QUERIES - 1);
  finish_copies();

  Products products(query_tile + own * KEY_PITCH, key_tile, value_tile, value_tile + TILE * VALUE_PITCH);
  Sums sums = {};
  for (; start <= last; start += step) {
    stage<SLICE, Padded<VALUE_PITCH>>(value_tile, Values::slab(values, slab), start, last, first_value);
    slab = slab_of(start + step);
    const bool sees_any = own < part.count && start <= latest && start + TILE > earliest;
    Scores scores = {};
    if (sees_any) products.score(scores);
    finish_copies();
    if (start + step <= last) stage<Keys::ROOM, Padded<KEY_PITCH>>(key_tile, Keys::slab(keys, slab), start + step, last);
    if (sees_any) softmax.weigh(scores, start, cap), softmax.fade(sums), products.add_values(sums, scores);
    finish_copies();
  }
  __syncthreads();  // a split with no tile has not waited since it read its queries
  write_results(OUTPUT, partial, sums, softmax, part, splits, first_value);
}
