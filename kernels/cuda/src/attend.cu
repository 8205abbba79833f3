// Causal attention with a running softmax, so that scores are never stored.
//
// Blocks   (first row, rows, sequence) for each run of rows at consecutive positions. A block's queries are
//          numbered [row][head of the group], and cut into `parts` of QUERIES that share each key and value.
// Threads  One warp to each (KV head, block, part, split), with no barrier between warps. It takes 32 positions
//          at a time: for scores a lane has one position, and for the weighted sum two of each 64 values.
// Splits   take those runs of 32 in turn, which spreads one token's long context over the card.
// Partial  [row][head][split] of (weighted values, largest score, sum of weights), for merge.cu. A split that
//          starts past the block's last position writes nothing.
#include "kv_cache.cuh"

constexpr int PAIRS = (VALUE_ROOM + 63) / 64;
constexpr float NO_SCORE = -1e30f;  // finite, so that subtracting it from itself is not NaN

KERNEL attend(float* __restrict__ partial, const float* __restrict__ q, i64 q_stride, const float* __restrict__ turns,
              float scale, const u16* __restrict__ keys, const u16* __restrict__ values,
              const int* __restrict__ positions, const int* __restrict__ blocks, int block_count,
              const int* __restrict__ pages, int page_count, int kv_heads, int group, int parts, int splits) {
  start_kernel();
  __shared__ __align__(16) float all_queries[WARPS][QUERIES][KEY_ROOM];
  __shared__ __align__(16) float all_weights[WARPS][32][QUERIES];
  auto& queries = all_queries[warp_id()];
  auto& weights = all_weights[warp_id()];
  const int lane = lane_id(), unit = warp_in_grid();
  const int split = unit % splits, first = unit / splits % parts * QUERIES, head = unit / splits / parts / block_count;
  if (head >= kv_heads) return;
  const int* block = blocks + 3 * (unit / splits / parts % block_count);
  const int first_row = block[0], count = min(block[1] * group - first, QUERIES);
  if (count <= 0) return;
  const int last = positions[first_row] + (first + count - 1) / group;
  if (32 * split > last) return;
  pages += (i64)block[2] * page_count;

  int own_position[QUERIES];
  float largest[QUERIES], total[QUERIES] = {}, sums[QUERIES][PAIRS][2] = {};
#pragma unroll
  for (int j = 0; j < QUERIES; j++) {
    const int number = first + min(j, count - 1), row = first_row + number / group;
    const float* query = q + row * q_stride + (head * group + number % group) * KEY_SIZE;
    for (int i = lane; i < KEY_ROOM; i += 32) queries[j][i] = scale * rotated(query, turns, row, i);
    own_position[j] = positions[row], largest[j] = NO_SCORE;
  }

  for (int start = 32 * split; start <= last; start += 32 * splits) {
    const i64 slab = (i64)pages[start / PAGE] * kv_heads + head;
    const int length = min(last + 1 - start, 32);
    float scores[QUERIES] = {};
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < KEY_ROOM; i += 8) {
      u32 words[4];
      load_words<4>(words, keys + key_index(slab, start % PAGE + min(lane, length - 1), i));
#pragma unroll
      for (int d = 0; d < 8; d++) {
        const float key = half_to_float(words[d / 2] >> d % 2 * 16);
#pragma unroll
        for (int j = 0; j < QUERIES; j++) scores[j] = fmaf(key, queries[j][i + d], scores[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < QUERIES; j++) {
      const float score = start + lane <= own_position[j] ? scores[j] : minus_infinity();
      const float best = warp_max(fmaxf(largest[j], score)), fade = expf(largest[j] - best), weight = expf(score - best);
      weights[lane][j] = weight, largest[j] = best, total[j] = fmaf(total[j], fade, weight);
#pragma unroll
      for (int p = 0; p < PAIRS; p++) sums[j][p][0] *= fade, sums[j][p][1] *= fade;
    }
    __syncwarp();
#pragma unroll 4
    for (int position = 0; position < length; position++)
#pragma unroll
      for (int p = 0; p < PAIRS; p++) {
        const int i = min(64 * p + 2 * lane, VALUE_ROOM - 2);
        const u32 pair = *(const u32*)(values + value_index(slab, start % PAGE + position, i));
        const float low = half_to_float(pair), high = half_to_float(pair >> 16);
#pragma unroll
        for (int j = 0; j < QUERIES; j++) {
          sums[j][p][0] = fmaf(low, weights[position][j], sums[j][p][0]);
          sums[j][p][1] = fmaf(high, weights[position][j], sums[j][p][1]);
        }
      }
  }

#pragma unroll
  for (int j = 0; j < QUERIES; j++) {
    const float weight = warp_sum(total[j]);
    if (j >= count) continue;
    const i64 row = first_row + (first + j) / group, query_head = head * group + (first + j) % group;
    float* result = partial + ((row * kv_heads * group + query_head) * splits + split) * (VALUE_SIZE + 2);
#pragma unroll
    for (int n = 0; n < 2 * PAIRS; n++) {
      const int i = n / 2 * 64 + 2 * lane + n % 2;
      if (i < VALUE_SIZE) result[i] = sums[j][n / 2][n % 2];
    }
    if (lane == 0) result[VALUE_SIZE] = largest[j], result[VALUE_SIZE + 1] = weight;
  }
}
