// What attend_prompt.cu and attend_wgmma.cu share: bringing tiles to shared memory, the running softmax, and the results.
//
// Fragments  A warp has WARP_QUERIES rows of scores and of sums. Element [n][2 h + e] of a lane's share belongs to row
//            own_row(h) and column own_column(n) + e. Lanes that differ only in the bits ROW_LANES have the same rows.
// Results    go to `partial` if there is one, and else straight to the output.
#pragma once
#include "quantized.cuh"
#include "query_blocks.cuh"
#if __CUDA_ARCH__ < 750
#include "flash_volta.cuh"
#else
#include "flash_mma.cuh"
#endif

constexpr int QUERIES = WARP_QUERIES * WARPS;

DEVICE void start_copy(u16* shared, const void* global) {
#if __CUDA_ARCH__ >= 800
  copy_async(shared, global);
#else
  *(uint4*)shared = *(const uint4*)global;
#endif
}

// Calls `move(row, column)` for each 8 values of ROWS x COLUMNS.
template <int ROWS, int COLUMNS, class Move> DEVICE void share_out(Move move) {
  constexpr int PIECES = COLUMNS / 8, ROUNDS = (ROWS * PIECES + THREADS - 1) / THREADS;
  constexpr int AT_ONCE = THREADS % PIECES == 0 && ROUNDS <= 8 ? ROUNDS : WARPS == 1 ? 8 : 2;
#pragma unroll AT_ONCE
  for (int round = 0; round < ROUNDS; round++) {
    const u32 piece = round * THREADS + threadIdx.x;
    if (ROWS * PIECES % THREADS && piece >= ROWS * PIECES) return;
    if (THREADS % PIECES) move(piece / PIECES, piece % PIECES * 8);
    else move(round * (THREADS / PIECES) + threadIdx.x / PIECES, threadIdx.x % PIECES * 8);  // the same, in fewer instructions
  }
}

// `Layout::at(row, column)` is where 8 values go in a tile.
template <class Layout> DEVICE void stage_queries(u16* tile, const u16* queries, const Part& part) {
  share_out<QUERIES, Keys::ROOM>([&](int j, int i) { start_copy(tile + Layout::at(j, i), queries + part.query(j) * Keys::ROOM + i); });
}

// Positions past the last repeat it.
template <int COLUMNS, class Layout, class Place> DEVICE void stage(u16* tile, Place slab, int start, int last, int first_column = 0) {
  const Place corner = slab.at((u32)start % PAGE, first_column);
  share_out<TILE, COLUMNS>([&](int row, int column) {
    const Place from = corner.at(min(row, last - start), column);
    u16* to = tile + Layout::at(row, column);
    if (Place::HOLDS_HALVES) start_copy(to, from.bytes);
    else *(uint4*)to = Place::halves(from.load());
  });
}

template <class Join> DEVICE float over_row(float value, Join join) {
#pragma unroll
  for (int bit = 1; bit < 32; bit *= 2)
    if (ROW_LANES & bit) value = join(value, __shfl_xor_sync(ALL_LANES, value, bit));
  return value;
}

// Of a lane's two rows.
struct Softmax {
  int firsts[2], lasts[2];
  float factors[2], largest[2], totals[2], fades[2];

  METHOD Softmax(const Part& part, const float* query_factors, const float* sinks) {
#pragma unroll
    for (int h = 0; h < 2; h++) {
      const int j = WARP_QUERIES * warp_id() + own_row(h);
      firsts[h] = part.first_seen(j), lasts[h] = part.last_seen(j), factors[h] = query_factors[part.query(j)];
      start_softmax(largest[h], totals[h], part.split ? nullptr : sinks, part.query_head(j), !(lane_id() & ROW_LANES));
    }
  }

  // Turns the scores of the tile at `start` into weights.
  template <int N> METHOD void weigh(float (&scores)[N][4], int start, float cap) {
#pragma unroll
    for (int n = 0; n < 4 * N; n++) {
      const float score = scores[n / 4][n % 4] * factors[n % 4 / 2];
      scores[n / 4][n % 4] = CAPPED ? capped(score, cap) : score;
    }
    if (start + TILE - 1 > lasts[0] || start < firsts[1]) {
#pragma unroll
      for (int n = 0; n < 4 * N; n++) {
        const int position = start + own_column(n / 4) + n % 2, h = n % 4 / 2;
        if (position < firsts[h] || position > lasts[h]) scores[n / 4][n % 4] = minus_infinity();
      }
    }
#pragma unroll
    for (int h = 0; h < 2; h++) {
      float best = largest[h];
#pragma unroll
      for (int n = 0; n < 2 * N; n++) best = fmaxf(best, scores[n / 2][2 * h + n % 2]);
      best = over_row(best, [](float a, float b) { return fmaxf(a, b); });
      fades[h] = fast_exp2(largest[h] - best);
      largest[h] = best, totals[h] *= fades[h];
#pragma unroll
      for (int n = 0; n < 2 * N; n++) {
        float& score = scores[n / 2][2 * h + n % 2];
        score = fast_exp2(score - best), totals[h] += score;
      }
    }
  }

  // Brings the sums of earlier tiles to the scale of the last weights.
  template <int N> METHOD void fade(float (&sums)[N][4]) const {
#pragma unroll
    for (int n = 0; n < 4 * N; n++) sums[n / 4][n % 4] *= fades[n % 4 / 2];
  }
};

// Each warp turns its sums from fragments into rows, in shared memory that the block must be done with.
template <int N>
DEVICE void write_results(Output out, float* partial, const float (&sums)[N][4], const Softmax& softmax, const Part& part, int splits,
                          int first_value = 0) {
  constexpr int PITCH = SLICE + 8;
  const int lane = lane_id(), own = WARP_QUERIES * warp_id(), count = min(part.count - own, WARP_QUERIES);
  const auto partial_of = [&](int j) { return partial + (part.query(own + j) * splits + part.split) * (VALUE_SIZE + 2); };
  float* staged = (float*)dynamic_shared() + own * PITCH;
#pragma unroll
  for (int h = 0; h < 2; h++) {
    const float total = over_row(softmax.totals[h], [](float a, float b) { return a + b; }), share = partial ? 1 : __fdividef(1, total);
#pragma unroll
    for (int n = 0; n < N; n++)
      *(float2*)(staged + own_row(h) * PITCH + own_column(n)) = make_float2(sums[n][2 * h] * share, sums[n][2 * h + 1] * share);
    if (partial && first_value == 0 && !(lane & ROW_LANES) && own_row(h) < count)
      *(float2*)(partial_of(own_row(h)) + VALUE_SIZE) = make_float2(softmax.largest[h], total);
  }
  __syncwarp();
#pragma unroll 2
  for (int first = 0; first < count * SLICE; first += 128) {
    const int j = min((int)((first + 4u * lane) / SLICE), count - 1), i = (first + 4u * lane) % SLICE;
    const float4 four = *(const float4*)(staged + j * PITCH + i);
    float results[4] = {four.x, four.y, four.z, four.w};
    transform<VALUE_BLOCK, true>(results);
    if (VALUE_SIZE % SLICE && first_value + i >= VALUE_SIZE) continue;
    if (partial) {
      float2* result = (float2*)(partial_of(j) + first_value + i);
      result[0] = make_float2(results[0], results[1]), result[1] = make_float2(results[2], results[3]);
    } else {
      out.write(part.row(own + j), part.query_head(own + j) * VALUE_SIZE + first_value + i, results);
    }
  }
}
