// Attention of many queries on tensor cores, with a running softmax in float32, so that scores are never stored.
//
// Blocks   One to each unit of query_blocks.cuh and each SLICE of the values. Registers hold no more than 256 of
//          them, so wider values compute their scores again.
// Threads  A warp has 16 queries. All share a tile of TILE keys, and one of their values, as halves in shared
//          memory. The values arrive while the scores are computed, and the next keys while they are weighed.
// Shared   Queries, keys, values; rows are padded by 16 bytes, which spreads ldmatrix over the banks. At the
//          end, each warp turns its results from fragments into rows there.
// Results  go to `partial` if there is one, and else straight to the output. A head of 72 runs as one of 80, with zeros.
#include "half_mma.cuh"
#include "query_blocks.cuh"
#include "quantized.cuh"

constexpr int QUERIES = 16 * WARPS, SLICES = (VALUE_SIZE + SLICE - 1) / SLICE, KEY_ROOM = Keys::ROOM;
constexpr int KEY_PITCH = KEY_ROOM + 8, VALUE_PITCH = SLICE + 8;
constexpr bool HOLDS_QUERIES = KEY_ROOM <= 128 && SLICE <= 128;  // in registers

DEVICE void start_copy(u16* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  copy_async(shared, global);
#else
  *(uint4*)shared = *(const uint4*)global;
#endif
}

DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  wait_for_copies();
#endif
  __syncthreads();
}

// Calls `move(row, column)` for each 8 values of ROWS x COLUMNS.
template <int ROWS, int COLUMNS, class Move> DEVICE void share_out(Move move) {
  constexpr int PIECES = COLUMNS / 8, ROUNDS = (ROWS * PIECES + THREADS - 1) / THREADS;
#pragma unroll(THREADS % PIECES == 0 && ROUNDS <= 8 ? ROUNDS : 2)
  for (int round = 0; round < ROUNDS; round++) {
    const u32 piece = round * THREADS + threadIdx.x;
    if (ROWS * PIECES % THREADS && piece >= ROWS * PIECES) return;
    if (THREADS % PIECES) move(piece / PIECES, piece % PIECES * 8);
    else move(round * (THREADS / PIECES) + threadIdx.x / PIECES, threadIdx.x % PIECES * 8);  // the same, in fewer instructions
  }
}

// Positions past the last repeat it.
template <int COLUMNS, class Place> DEVICE void stage(u16* tile, Place slab, int start, int last, int first_column) {
  const Place corner = slab.at((u32)start % PAGE, first_column);
  share_out<TILE, COLUMNS>([&](int row, int column) {
    const Place from = corner.at(min(row, last - start), column);
    u16* to = tile + row * (COLUMNS + 8) + column;
    if (Place::HOLDS_HALVES) start_copy(to, from.bytes);
    else *(uint4*)to = Place::halves(from.load());
  });
}

KERNEL attend_prompt(OUTPUT_PARAMETERS, float* partial, BLOCK_PARAMETERS) {
  let_next_kernel_start();
  u16 *query_tile = (u16*)dynamic_shared(), *key_tile = query_tile + QUERIES * KEY_PITCH, *value_tile = key_tile + TILE * KEY_PITCH;
  const int lane = lane_id(), g = lane / 4, t = lane % 4, own = 16 * warp_id(), first_value = blockIdx.x % SLICES * SLICE;
  const Part part = PART(blockIdx.x / SLICES, QUERIES);
  if (part.count <= 0) return wait_for_earlier_kernels();
  const int last = part.last_seen(QUERIES), step = TILE * splits;
  const auto slab_of = [&](int at) { return part.slab(min(at, last)); };
  int start = (part.first_seen(0) / TILE + part.split) * TILE;
  int slab = slab_of(start);
  wait_for_earlier_kernels();

  share_out<QUERIES, KEY_ROOM>([&](int j, int i) { start_copy(query_tile + j * KEY_PITCH + i, queries + part.query(j) * KEY_ROOM + i); });
  if (start <= last) stage<KEY_ROOM>(key_tile, Keys::slab(keys, slab), start, last, 0);
  const int own_firsts[2] = {part.first_seen(own + g), part.first_seen(own + g + 8)};
  const int own_lasts[2] = {part.last_seen(own + g), part.last_seen(own + g + 8)};
  const float own_factors[2] = {factors[part.query(own + g)], factors[part.query(own + g + 8)]};
  const int earliest = part.first_seen(own), latest = part.last_seen(own + 15);
  finish_copies();

  const u16* query_at = query_tile + (own + lane % 16) * KEY_PITCH + lane / 16 * 8;
  const u16* key_at = key_tile + (lane / 16 * 8 + lane % 8) * KEY_PITCH + lane / 8 % 2 * 8;
  const u16* value_at = value_tile + lane % 16 * VALUE_PITCH + lane / 16 * 8;
  u32 held[HOLDS_QUERIES ? KEY_ROOM / 16 : 1][4];
  if (HOLDS_QUERIES) {
#pragma unroll
    for (int c = 0; c < KEY_ROOM / 16; c++) load_fragments(held[c], query_at + 16 * c);
  }

  float largest[2], totals[2], sums[SLICE / 8][4] = {};
#pragma unroll
  for (int h = 0; h < 2; h++) start_softmax(largest[h], totals[h], part.split ? nullptr : sinks, part.query_head(own + g + 8 * h), t == 0);
  for (; start <= last; start += step) {
    stage<SLICE>(value_tile, Values::slab(values, slab), start, last, first_value);
    slab = slab_of(start + step);
    const bool sees_any = own < part.count && start <= latest && start + TILE > earliest;
    float scores[TILE / 8][4] = {};
    if (sees_any) {
#pragma unroll(HOLDS_QUERIES ? KEY_ROOM / 16 : 2)
      for (int c = 0; c < KEY_ROOM / 16; c++) {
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
    finish_copies();
    if (start + step <= last) stage<KEY_ROOM>(key_tile, Keys::slab(keys, slab), start + step, last, 0);

    if (sees_any) {
#pragma unroll
      for (int n = 0; n < TILE / 2; n++) {
        const float score = scores[n / 4][n % 4] * own_factors[n % 4 / 2];
        scores[n / 4][n % 4] = CAPPED ? capped(score, cap) : score;
      }
      if (start + TILE - 1 > own_lasts[0] || start < own_firsts[1]) {
#pragma unroll
        for (int n = 0; n < TILE / 2; n++) {
          const int position = start + n / 4 * 8 + 2 * t + n % 2, h = n % 4 / 2;
          if (position < own_firsts[h] || position > own_lasts[h]) scores[n / 4][n % 4] = minus_infinity();
        }
      }
#pragma unroll
      for (int h = 0; h < 2; h++) {
        float best = largest[h];
#pragma unroll
        for (int n = 0; n < TILE / 4; n++) best = fmaxf(best, scores[n / 2][2 * h + n % 2]);
        best = row_max(best);
        const float fade = fast_exp2(largest[h] - best);
        largest[h] = best, totals[h] *= fade;
#pragma unroll
        for (int n = 0; n < TILE / 4; n++) {
          float& score = scores[n / 2][2 * h + n % 2];
          score = fast_exp2(score - best), totals[h] += score;
        }
#pragma unroll
        for (int n = 0; n < SLICE / 4; n++) sums[n / 2][2 * h + n % 2] *= fade;
      }
#pragma unroll
      for (int n = 0; n < TILE / 16; n++) {
        const float *low = scores[2 * n], *high = scores[2 * n + 1];
        const u32 a[4] = {half_pair(low[0], low[1]), half_pair(low[2], low[3]), half_pair(high[0], high[1]), half_pair(high[2], high[3])};
#pragma unroll
        for (int c = 0; c < SLICE / 16; c++) {
          u32 b[4];
          load_fragments_transposed(b, value_at + 16 * n * VALUE_PITCH + 16 * c);
          multiply_halves(sums[2 * c], a[0], a[1], a[2], a[3], b[0], b[1]);
          multiply_halves(sums[2 * c + 1], a[0], a[1], a[2], a[3], b[2], b[3]);
        }
      }
    }
    finish_copies();
  }
  __syncthreads();  // a split with no tile has not waited since it read its queries

  float* staged = (float*)dynamic_shared() + own * VALUE_PITCH;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float total = warp_sum(totals[h], 4), share = partial ? 1 : __fdividef(1, total);
#pragma unroll
    for (int n = 0; n < SLICE / 8; n++)
      *(float2*)(staged + (g + 8 * h) * VALUE_PITCH + 8 * n + 2 * t) = make_float2(sums[n][2 * h] * share, sums[n][2 * h + 1] * share);
    if (partial && first_value == 0 && t == 0 && own + g + 8 * h < part.count)
      *(float2*)(partial + (part.query(own + g + 8 * h) * splits + part.split) * (VALUE_SIZE + 2) + VALUE_SIZE) = make_float2(largest[h], total);
  }
  __syncwarp();
  const Output out = OUTPUT;
  const int count = min(part.count - own, 16);
#pragma unroll 2
  for (int first = 0; first < count * SLICE; first += 128) {
    const int j = min((int)((first + 4u * lane) / SLICE), count - 1), i = (first + 4u * lane) % SLICE;
    const float4 four = *(const float4*)(staged + j * VALUE_PITCH + i);
    float results[4] = {four.x, four.y, four.z, four.w};
    transform<VALUE_BLOCK, true>(results);
    if (VALUE_SIZE % SLICE && first_value + i >= VALUE_SIZE) continue;
    if (partial) {
      float2* result = (float2*)(partial + (part.query(own + j) * splits + part.split) * (VALUE_SIZE + 2) + first_value + i);
      result[0] = make_float2(results[0], results[1]), result[1] = make_float2(results[2], results[3]);
    } else {
      out.write(part.row(own + j), part.query_head(own + j) * VALUE_SIZE + first_value + i, results);
    }
  }
}
