// All of attention in one launch, for steps in which each row is the next token of its own sequence.
//
// Blocks   [row][KV head][part][split]. A part is up to QUERIES heads of the group, and warp j readies the j-th.
// Threads  The warps of all splits take tiles of 16 positions in turn. Each keeps a running softmax. The order of
//          a sum's terms is free, so a lane's 16 bytes of the cache are fragments as they come, and never pass
//          through shared memory.
// Scores   [query][position] = Q K^T. Lane 4 g + t loads values 8t to 8t + 7 of each 32, at positions g and g + 8.
// Sums     [value][query] = V^T P^T. It loads values 8g to 8g + 7 of each 64, at positions 2t, 2t + 1 and 8 more.
// Latency  The first tiles are sent for while the kernel before this one still runs: earlier steps wrote them.
//          The row's own key and value come through shared memory, and stand in for the cells past them too.
//          The last split to finish merges them all.
// SHARED   An earlier kernel of the step has written the cache, so nothing is loaded from it early, and nothing stored.
#include "half_mma.cuh"
#include "heads.cuh"

constexpr int KEY_PIECES = KEY_SIZE / 32, VALUE_PIECES = (VALUE_SIZE + 63) / 64;
constexpr int PARTS = (GROUP + QUERIES - 1) / QUERIES;
constexpr int KEY_WARP = WARPS - 1, VALUE_WARP = WARPS - 2;
constexpr int EARLY_TILES = 4;
constexpr int RESULT = VALUE_SIZE + 4;  // weighted values, largest score, sum of weights, padding

// Four values of one query's softmax over some positions.
struct Softmax {
  float4 sums = {0, 0, 0, 0};
  float largest = NO_SCORE, total = 0;

  // Adds up to 8 adjacent results.
  METHOD void join(const float* results, int count, int i) {
    float4 values[8];
    float2 tails[8];
    float best = largest;
#pragma unroll
    for (int n = 0; n < 8; n++) {
      values[n] = n < count ? *(const float4*)(results + n * RESULT + i) : make_float4(0, 0, 0, 0);
      tails[n] = n < count ? *(const float2*)(results + n * RESULT + VALUE_SIZE) : make_float2(NO_SCORE, 0);
      best = fmaxf(best, tails[n].x);
    }
    const float fade = fast_exp2(largest - best);
    sums = make_float4(sums.x * fade, sums.y * fade, sums.z * fade, sums.w * fade), total *= fade, largest = best;
#pragma unroll
    for (int n = 0; n < 8; n++) {
      const float share = fast_exp2(tails[n].x - best);
      sums.x += share * values[n].x, sums.y += share * values[n].y, sums.z += share * values[n].z, sums.w += share * values[n].w;
      total += share * tails[n].y;
    }
  }
};

// A lane's share of 16 positions.
struct Tile {
  uint4 keys[2][KEY_PIECES], values[4][VALUE_PIECES];

  // Those from position `first` of the tile on. With SAME, each is the position that the places name.
  template <bool SAME> METHOD void load(Keys key, Values value, int first) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    key = key.at(SAME ? 0 : g, 8 * t), value = value.at(SAME ? 0 : 2 * t);
#pragma unroll
    for (int n = 0; n < 2; n++)
#pragma unroll
      for (int c = 0; c < KEY_PIECES; c++)
        if (8 * n + g >= first) keys[n][c] = key.at(SAME ? 0 : 8 * n, 32 * c).load();
#pragma unroll
    for (int n = 0; n < 4; n++)
#pragma unroll
      for (int c = 0; c < VALUE_PIECES; c++) {
        const Values column = value.at(0, 64 * c + 64 <= VALUE_SIZE ? 8 * g : 8 * g % 32);
        if (n / 2 * 8 + 2 * t + n % 2 >= first) values[n][c] = column.at(SAME ? 0 : n / 2 * 8 + n % 2, 64 * c).load();
      }
  }
};

// A block's share of the work.
struct Share {
  u32 unit, split, used;  // only the first `used` splits have positions

  METHOD int first() const { return unit % PARTS * QUERIES; }
  METHOD int count() const { return min(GROUP - first(), QUERIES); }
  METHOD int head() const { return unit / PARTS % KV_HEADS; }
  METHOD int row() const { return unit / PARTS / KV_HEADS; }
};

// Merges the warps' results, and then the splits'. A thread has 4 values of one query.
DEVICE void finish(float* out, i64 out_stride, float* partial, int* arrivals, const float (&results)[QUERIES][WARPS][RESULT],
                   Share share, int splits) {
  __shared__ int arrived;
  const int j = 4 * threadIdx.x / VALUE_SIZE, i = 4 * threadIdx.x % VALUE_SIZE, used = share.used;
  const bool has_work = j < share.count();
  Softmax softmax;
  if (has_work) softmax.join(results[j][0], WARPS, i);
  if (used > 1) {
    partial += ((i64)share.unit * QUERIES + min(j, QUERIES - 1)) * splits * RESULT;
    float* own = partial + share.split * RESULT;
    if (has_work) *(float4*)(own + i) = softmax.sums;
    if (has_work && i == 0) *(float2*)(own + VALUE_SIZE) = make_float2(softmax.largest, softmax.total);
    __syncthreads();
    if (threadIdx.x == 0) arrived = arrive(arrivals + share.unit);
    __syncthreads();
    if (arrived < used) return;
    if (threadIdx.x == 0) arrivals[share.unit] = 0;
    softmax = Softmax();
#pragma unroll 1
    for (int done = 0; done < used && has_work; done += 8) softmax.join(partial + done * RESULT, used - done, i);
  }
  float sums[4] = {softmax.sums.x, softmax.sums.y, softmax.sums.z, softmax.sums.w};
  transform<VALUE_BLOCK, true>(sums);
  if (!has_work) return;
  const float factor = __fdividef(1, softmax.total);
  *(float4*)(out + share.row() * out_stride + (share.head() * GROUP + share.first() + j) * VALUE_SIZE + i) =
      make_float4(sums[0] * factor, sums[1] * factor, sums[2] * factor, sums[3] * factor);
}

// Half of the registers are left for the kernels before and after it.
KERNEL_WITH_ROOM(KEY_SIZE > 128 || VALUE_SIZE > 128 ? 1 : 2)
attend_token(float* out, i64 out_stride, float* partial, int* arrivals, HEAD_PARAMETERS, SIGHT_PARAMETERS, int splits) {
  let_next_kernel_start();
  __shared__ __align__(16) u16 queries[QUERIES][KEY_SIZE + 32];  // the padding keeps two queries in different banks
  __shared__ __align__(16) float results[QUERIES][WARPS][RESULT];
  __shared__ __align__(16) u8 own_key[Keys::CELL_BYTES];
  __shared__ __align__(16) u8 own_value[Values::CELL_BYTES];
  __shared__ float factors[QUERIES];
  __shared__ Share kept_share;  // the loop has no registers to spare for these
  __shared__ u32 kept_length;
  const int lane = lane_id(), warp = warp_id(), g = lane / 4, t = lane % 4;
  Share share = {blockIdx.x / splits, blockIdx.x % splits, 0};
  const int split = share.split, head = share.head(), row = share.row(), count = share.count(), step = 16 * WARPS * splits;
  if (!blocks[3 * row + 1]) return wait_for_earlier_kernels();  // a row of padding
  pages += (i64)blocks[3 * row + 2] * table_stride;

  const int lowest = bounds[2 * row], position = bounds[2 * row + 1] - 1;
  const int rounds = (position - lowest / 16 * 16) / (16 * WARPS) + 1;
  share.used = min(rounds, splits);
  if (threadIdx.x == 0) kept_share = share, kept_length = position + 1 - lowest;
  const bool has_own = !SHARED && (rounds - 1) % splits == split;
  int start = (lowest / 16 + split * WARPS + warp) * 16;
  const auto slab_of = [&](int at) { return pages[(u32)min(at, position) / PAGE] * KV_HEADS + head; };
  const auto keys_at = [&](int slab, u32 at) { return Keys::slab(keys, slab).at(at % PAGE); };
  const auto values_at = [&](int slab, u32 at) { return Values::slab(values, slab).at(at % PAGE); };

  Tile tile;
  const int first_slab = slab_of(start);
  int slab = first_slab;
  if (!SHARED && start <= position) tile.load<false>(keys_at(slab, start), values_at(slab, start), 0);
#pragma unroll 1
  for (int at = SHARED ? start : start + step; at < position && at < start + EARLY_TILES * step; at += step)
    slab = slab_of(at), keys_at(slab, at).prefetch_tile(), values_at(slab, at).prefetch_tile();
  slab = slab_of(start + step);
  const int own_slab = slab_of(position);
  Rotation query_rotation, key_rotation;
  if (warp < count) query_rotation = Rotation(q_gain, speeds, coordinates + 4 * row, magnitude);
  if (!SHARED && warp == KEY_WARP) key_rotation = Rotation(k_gain, speeds, coordinates + 4 * row, magnitude);
  wait_for_earlier_kernels();
  if (split >= rounds) return;
  if (SHARED && start <= position) tile.load<false>(keys_at(first_slab, start), values_at(first_slab, start), 0);

  if (warp < count) {
    RotatedHead query;
    query.load(q + row * q_stride + (head * GROUP + share.first() + warp) * KEY_SIZE);
    query.apply(query_rotation, q_epsilon);
    const float factor = query.store_query(queries[warp], scale);
    if (lane == 0) factors[warp] = factor;
  }
  if (warp == KEY_WARP && has_own) {
    RotatedHead key;
    key.load(k + row * k_stride + head * KEY_SIZE);
    key.apply(key_rotation, k_epsilon);
    Keys::store(key.values, Keys::cell(own_key), keys_at(own_slab, position));
  }
  if (warp == VALUE_WARP && has_own) {
    float value[Values::PER_LANE];
    load_head<VALUE_SIZE>(value, v + row * v_stride + head * VALUE_SIZE);
    transform<VALUE_BLOCK, false>(value);
    Values::store(value, Values::cell(own_value), values_at(own_slab, position));
  }
  __syncthreads();

  const int own_query = min(g, count - 1);
  float largest, total, sums[VALUE_PIECES][4][4] = {};
  start_softmax(largest, total, split || warp ? nullptr : sinks, head * GROUP + share.first() + own_query, t == 0);
  while (start <= position) {
    if (start + 16 > position) {
      if (SHARED) tile.load<true>(keys_at(own_slab, position), values_at(own_slab, position), position - start);
      else tile.load<true>(Keys::cell(own_key), Values::cell(own_value), position - start);
    }
    float scores[2][4] = {};
#pragma unroll
    for (int c = 0; c < KEY_PIECES; c++) {
      const uint4 a = *(const uint4*)&queries[own_query][32 * c + 8 * t];
#pragma unroll
      for (int n = 0; n < 2; n++) {
        const uint4 b = Keys::halves(tile.keys[n][c]);
        multiply_halves(scores[n], a.x, 0, a.y, 0, b.x, b.y);
        multiply_halves(scores[n], a.z, 0, a.w, 0, b.z, b.w);
      }
    }

    float weights[4], best = largest;
#pragma unroll
    for (int n = 0; n < 4; n++) {
      const bool is_seen = (u32)(position - (start + n / 2 * 8 + 2 * t + n % 2)) < kept_length;
      const float score = scores[n / 2][n % 2] * factors[own_query];
      weights[n] = !is_seen ? minus_infinity() : CAPPED ? capped(score, cap) : score;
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
        const uint4 piece = Values::halves(tile.values[n][c]);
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
    if ((start += step) > position) break;
    tile.load<false>(keys_at(slab, start), values_at(slab, start), 0);
    slab = slab_of(start + step);
  }

  total = warp_sum(total, 4);
  if (t == 0 && g < count) *(float2*)&results[g][warp][VALUE_SIZE] = make_float2(largest, total);
#pragma unroll
  for (int n = 0; n < (QUERIES > 1 ? 2 : 1); n++)
#pragma unroll
    for (int c = 0; c < VALUE_PIECES; c++)
#pragma unroll
      for (int j = 0; j < 4; j++)
        if (2 * t + n < count && 64 * c + 8 * g < VALUE_SIZE)
          *(float2*)&results[2 * t + n][warp][64 * c + 8 * g + 2 * j] = make_float2(sums[c][j][n], sums[c][j][2 + n]);
  __syncthreads();

  finish(out, out_stride, partial, arrivals, results, kept_share, splits);
}
