// All of attention in one launch, for steps in which each row is the next token of its own sequence.
//
// Blocks   [row][KV head][part][split]. A part is up to QUERIES heads of the group, and warp j readies the j-th.
// Threads  The warps of all splits take tiles of 16 earlier positions in turn. Each keeps a running softmax, with
//          the next tile's loads in flight. The order of a sum's terms is free, so a lane's 16 bytes of the cache
//          are fragments as they come, and never pass through shared memory.
// Scores   [query][position] = Q K^T. Lane 4 g + t loads values 8t to 8t + 7 of each 32, at positions g and g + 8.
// Sums     [value][query] = V^T P^T. It loads values 8g to 8g + 7 of each 64, at positions 2t, 2t + 1 and 8 more.
// The first tile is loaded while the kernel before this one still runs: earlier steps wrote it.
// The row's own key and value stay in registers, and join in split 0. The last split to finish merges them all.
#include "half_mma.cuh"
#include "heads.cuh"

constexpr int KEY_PIECES = KEY_SIZE / 32, VALUE_PIECES = (VALUE_SIZE + 63) / 64, PER_LANE = VALUE_SIZE / 32;
constexpr int RESULT = VALUE_SIZE + 2;  // weighted values, largest score, sum of weights

// One query's softmax over some positions. Lane l has values l, l + 32, ...
struct Softmax {
  float sums[PER_LANE], largest, total;

  // Adds up to 32 results that lie `stride` apart.
  template <class Float> METHOD void join(Float* results, int stride, int count) {
    const int lane = lane_id(), own = min(lane, count - 1) * stride;
    const float score = results[own + VALUE_SIZE], weight = results[own + VALUE_SIZE + 1];
    float batch[8][PER_LANE];
    const auto load_batch = [&](int first) {
#pragma unroll
      for (int n = 0; n < 8; n++)
#pragma unroll
        for (int c = 0; c < PER_LANE; c++) batch[n][c] = results[min(first + n, count - 1) * stride + 32 * c + lane];
    };
    load_batch(0);
    const float best = warp_max(fmaxf(largest, score)), fade = fast_exp2(largest - best);
    const float share = lane < count ? fast_exp2(score - best) : 0;
    total = fmaf(total, fade, warp_sum(weight * share)), largest = best;
#pragma unroll
    for (int c = 0; c < PER_LANE; c++) sums[c] *= fade;
    for (int first = 0; first < count; first += 8) {
      if (first) load_batch(first);
#pragma unroll
      for (int n = 0; n < 8; n++) {
        const float factor = __shfl_sync(ALL_LANES, share, first + n);
#pragma unroll
        for (int c = 0; c < PER_LANE; c++) sums[c] = fmaf(batch[n][c], factor, sums[c]);
      }
    }
  }
};

KERNEL_WITH_ROOM(1) attend_token(float* out, i64 out_stride, float* partial, int* arrivals, HEAD_PARAMETERS, u8* keys, u8* values,
                                 const int* positions, const int* cells, const int* pages, int page_count, int kv_heads,
                                 int group, int window, int splits) {
  let_next_kernel_start();
  __shared__ __align__(16) u16 queries[QUERIES][KEY_SIZE + 32];  // the padding keeps two queries in different banks
  __shared__ __align__(16) float results[QUERIES][WARPS][RESULT];
  __shared__ float factors[QUERIES];
  __shared__ int arrived;
  const int lane = lane_id(), warp = warp_id(), g = lane / 4, t = lane % 4;
  const int parts = (group + QUERIES - 1) / QUERIES, split = blockIdx.x % splits, unit = blockIdx.x / splits;
  const int first = unit % parts * QUERIES, head = unit / parts % kv_heads, row = unit / parts / kv_heads;
  const int count = min(group - first, QUERIES), query_head = head * group + first + warp, step = 16 * WARPS * splits;
  pages += (i64)row * page_count;

  const int position = positions[row], cell = cells[row];
  const int lowest = first_seen(position, window);
  int start = (lowest / 16 + split * WARPS + warp) * 16;
  const auto slab_of = [&](int at) { return (i64)pages[min(at / PAGE, page_count - 1)] * kv_heads + head; };
  i64 slab = slab_of(start);

  uint4 key_pieces[2][KEY_PIECES], value_pieces[4][VALUE_PIECES];
  const auto load_keys = [&](int at) {
#pragma unroll
    for (int n = 0; n < 2; n++)
#pragma unroll
      for (int c = 0; c < KEY_PIECES; c++)
        key_pieces[n][c] = Keys(keys, slab).load((u32)min(at + 8 * n + g, position - 1) % PAGE, 32 * c + 8 * t);
  };
  const auto load_values = [&](int at) {
#pragma unroll
    for (int n = 0; n < 4; n++)
#pragma unroll
      for (int c = 0; c < VALUE_PIECES; c++)
        value_pieces[n][c] = Values(values, slab).load((u32)min(at + n / 2 * 8 + 2 * t + n % 2, position - 1) % PAGE,
                                                       min(64 * c + 8 * g, VALUE_SIZE - 8));
  };
  if (start < position) load_keys(start), load_values(start);
  const int used = min(max((position - lowest / 16 * 16 + 16 * WARPS - 1) / (16 * WARPS), 1), splits);
  slab = slab_of(start + step);
  TurnedHead query, key;
  if (warp < count) query.find_factors(q_gain, speeds, position, magnitude), key.find_factors(k_gain, speeds, position, magnitude);
  wait_for_earlier_kernels();
  if (split >= used) return;

  Softmax softmax;
  if (warp < count) {
    query.load(q + row * q_stride + query_head * KEY_SIZE), key.load(k + row * k_stride + head * KEY_SIZE);
    load_head<VALUE_SIZE>(softmax.sums, v + row * v_stride + head * VALUE_SIZE);
    const i64 own_slab = (i64)(cell / PAGE) * kv_heads + head;
    const bool stores = split == 0 && first + warp == 0;
    query.turn(q_epsilon), key.turn(k_epsilon);
    const float factor = query.store_query(queries[warp], scale);
    if (lane == 0) factors[warp] = factor;
    Keys(keys, own_slab).round_and_store(key.values, cell % PAGE, stores);
    Values(values, own_slab).round_and_store(softmax.sums, cell % PAGE, stores);
    float score = 0;
#pragma unroll
    for (int c = 0; c < KEY_PIECES; c++) score = fmaf(query.values[c], key.values[c], score);
    score = warp_sum(score) * (scale * 1.442695041f);
    softmax.largest = split ? minus_infinity() : score, softmax.total = 1;
  }
  __syncthreads();

  const int own_query = min(g, count - 1);
  const float factor = factors[own_query];
  float largest = NO_SCORE, total = 0, sums[VALUE_PIECES][4][4] = {};
  for (; start < position; start += step) {
    float scores[2][4] = {};
#pragma unroll
    for (int c = 0; c < KEY_PIECES; c++) {
      const uint4 a = *(const uint4*)&queries[own_query][32 * c + 8 * t];
#pragma unroll
      for (int n = 0; n < 2; n++) {
        const uint4 b = Keys::halves(key_pieces[n][c]);
        multiply_halves(scores[n], a.x, 0, a.y, 0, b.x, b.y);
        multiply_halves(scores[n], a.z, 0, a.w, 0, b.z, b.w);
      }
    }
    const bool goes_on = start + step < position;
    if (goes_on) load_keys(start + step);

    float weights[4], best = largest;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const int at = start + n / 2 * 8 + 2 * t + n % 2;
      weights[n] = at >= lowest && at < position ? scores[n / 2][n % 2] * factor : minus_infinity();
      best = fmaxf(best, weights[n]);
    }
    best = row_max(best);
    const float fade = fast_exp2(largest - best);
    largest = best, total *= fade;
#pragma unroll
    for (int n = 0; n < 4; n++) weights[n] = fast_exp2(weights[n] - best), total += weights[n];
    const float fades[2] = {__shfl_sync(ALL_LANES, fade, 8 * t), __shfl_sync(ALL_LANES, fade, 8 * t + 4)};
    const u32 b0 = half_pair(weights[0], weights[1]), b1 = half_pair(weights[2], weights[3]);

#pragma unroll
    for (int c = 0; c < VALUE_PIECES; c++) {
      u32 words[4][4];
#pragma unroll
      for (int n = 0; n < 4; n++) {
        const uint4 piece = Values::halves(value_pieces[n][c]);
        words[0][n] = piece.x, words[1][n] = piece.y, words[2][n] = piece.z, words[3][n] = piece.w;
      }
#pragma unroll
      for (int j = 0; j < 4; j++) {
#pragma unroll
        for (int n = 0; n < 4; n++) sums[c][j][n] *= fades[n % 2];
        const u32* w = words[j];  // values 2j and 2j + 1 become rows g and g + 8
        multiply_halves(sums[c][j], __byte_perm(w[0], w[1], 0x5410), __byte_perm(w[0], w[1], 0x7632),
                        __byte_perm(w[2], w[3], 0x5410), __byte_perm(w[2], w[3], 0x7632), b0, b1);
      }
    }
    if (goes_on) load_values(start + step), slab = slab_of(start + 2 * step);
  }

  total = warp_sum(total, 4);
  if (t == 0 && g < count) results[g][warp][VALUE_SIZE] = largest, results[g][warp][VALUE_SIZE + 1] = total;
#pragma unroll
  for (int n = 0; n < 2; n++)
#pragma unroll
    for (int c = 0; c < VALUE_PIECES; c++)
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (2 * t + n < count && 64 * c + 8 * g < VALUE_SIZE)
          *(float2*)&results[2 * t + n][warp][64 * c + 8 * g + 2 * j] = make_float2(sums[c][j][n], sums[c][j][2 + n]);
  __syncthreads();
  if (warp < count) softmax.join(results[warp][0], RESULT, WARPS);

  if (used > 1) {
    partial += ((i64)unit * QUERIES + min(warp, count - 1)) * splits * RESULT;
    if (warp < count) {
      float* own = partial + split * RESULT;
#pragma unroll
      for (int c = 0; c < PER_LANE; c++) own[32 * c + lane] = softmax.sums[c], softmax.sums[c] = 0;
      if (lane == 0) own[VALUE_SIZE] = softmax.largest, own[VALUE_SIZE + 1] = softmax.total;
    }
    __syncthreads();
    if (threadIdx.x == 0) {
      __threadfence();
      arrived = atomicAdd(arrivals + unit, 1) + 1;
      __threadfence();
    }
    __syncthreads();
    if (arrived < used) return;
    if (threadIdx.x == 0) arrivals[unit] = 0;
    softmax.largest = NO_SCORE, softmax.total = 0;
    if (warp < count) softmax.join((const volatile float*)partial, RESULT, used);
  }
  if (warp < count) {
    const float share = 1 / softmax.total;
#pragma unroll
    for (int c = 0; c < PER_LANE; c++) out[row * out_stride + query_head * VALUE_SIZE + 32 * c + lane] = softmax.sums[c] * share;
  }
}
