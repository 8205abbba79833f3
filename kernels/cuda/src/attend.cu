// Attention without tensor cores, for old cards and odd head sizes. A running softmax keeps scores from being stored.
//
// Threads  One warp to each unit of query_blocks.cuh, with no barrier between warps. It takes 32 positions at a
//          time: for scores a lane has one position, and for the weighted sum two of each 64 values.
#include "query_blocks.cuh"

constexpr int PAIRS = (VALUE_SIZE + 63) / 64;

KERNEL attend(float* partial, BLOCK_PARAMETERS) {
  start_kernel();
  __shared__ __align__(16) float all_queries[WARPS][QUERIES][Keys::ROOM];
  __shared__ __align__(16) float all_weights[WARPS][32][QUERIES];
  auto& own_queries = all_queries[warp_id()];
  auto& weights = all_weights[warp_id()];
  const int lane = lane_id();
  const Part part = PART(warp_in_grid(), QUERIES);
  if (part.count <= 0) return;
  const int lowest = part.first_seen(0), last = part.last_seen(QUERIES);

  int own_firsts[QUERIES], own_lasts[QUERIES];
  float largest[QUERIES], total[QUERIES], sums[QUERIES][PAIRS][2] = {};
#pragma unroll
  for (int j = 0; j < QUERIES; j++) {
    const i64 query = part.query(j);
    for (int i = lane; i < Keys::ROOM; i += 32) own_queries[j][i] = factors[query] * half_to_float(queries[query * Keys::ROOM + i]);
    own_firsts[j] = part.first_seen(j), own_lasts[j] = part.last_seen(j);
    start_softmax(largest[j], total[j], part.split ? nullptr : sinks, part.query_head(j), lane == 0);
  }

  for (int start = 32 * (lowest / 32 + part.split); start <= last; start += 32 * splits) {
    const int slab = part.slab(start);
    const int length = min(last + 1 - start, 32);
    float scores[QUERIES] = {};
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < Keys::ROOM; i += 8) {
      const uint4 piece = Keys::halves(Keys::slab(keys, slab).at(start % PAGE + min(lane, length - 1), i).load());
      const u32 words[4] = {piece.x, piece.y, piece.z, piece.w};
#pragma unroll
      for (int d = 0; d < 8; d++) {
        const float key = half_to_float(words[d / 2] >> d % 2 * 16);
#pragma unroll
        for (int j = 0; j < QUERIES; j++) scores[j] = fmaf(key, own_queries[j][i + d], scores[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < QUERIES; j++) {
      const bool is_seen = start + lane >= own_firsts[j] && start + lane <= own_lasts[j];
      const float score = !is_seen ? minus_infinity() : CAPPED ? capped(scores[j], cap) : scores[j];
      const float best = warp_max(fmaxf(largest[j], score)), fade = fast_exp2(largest[j] - best), weight = fast_exp2(score - best);
      weights[lane][j] = weight, largest[j] = best, total[j] = fmaf(total[j], fade, weight);
#pragma unroll
      for (int p = 0; p < PAIRS; p++) sums[j][p][0] *= fade, sums[j][p][1] *= fade;
    }
    __syncwarp();
#pragma unroll 4
    for (int position = 0; position < length; position++)
#pragma unroll
      for (int p = 0; p < PAIRS; p++) {
        const float2 pair = Values::slab(values, slab).at(start % PAGE + position, min(64 * p + 2 * lane, Values::ROOM - 2)).load_pair();
#pragma unroll
        for (int j = 0; j < QUERIES; j++) {
          sums[j][p][0] = fmaf(pair.x, weights[position][j], sums[j][p][0]);
          sums[j][p][1] = fmaf(pair.y, weights[position][j], sums[j][p][1]);
        }
      }
  }

#pragma unroll
  for (int j = 0; j < QUERIES; j++) {
    const float weight = warp_sum(total[j]);
    if (j >= part.count) continue;
#pragma unroll
    for (int p = 0; p < PAIRS; p++) transform<VALUE_BLOCK, true>(sums[j][p]);
    float* result = partial + (part.query(j) * splits + part.split) * (VALUE_SIZE + 2);
#pragma unroll
    for (int n = 0; n < 2 * PAIRS; n++) {
      const int i = n / 2 * 64 + 2 * lane + n % 2;
      if (i < VALUE_SIZE) result[i] = sums[j][n / 2][n % 2];
    }
    if (lane == 0) result[VALUE_SIZE] = largest[j], result[VALUE_SIZE + 1] = weight;
  }
}
