// The score of each block that a row may choose: the sum over the heads of weight * relu(q . key).
//
// Blocks   [row][part]. Parts take turns at runs of THREADS keys. A row that may choose all it has scores none.
// Threads  One to a key, which it holds in registers. Heads pass through shared memory, where all read the same.
// Ranks    [row from `first_row` on][block]: integers in the order of the scores.
// Oracle   best_blocks in reference/sparse.py.
#include "cells.cuh"

constexpr int ROOM = (KEY_SIZE + 7) / 8 * 8, AT_ONCE = 4096 / ROOM;

KERNEL index_scores(u32* ranks, i64 rank_stride, u8* cache, const int* tables, int table_size, STEP_PARAMETERS, const float* q, i64 q_stride,
                    const float* weights, i64 weight_stride, int first_row, int parts, int heads, int ratio, int top) {
  start_kernel();
  __shared__ __align__(16) float queries[AT_ONCE][ROOM];
  const int row = first_row + blockIdx.x / parts, count = length_at(bounds, row) / ratio;
  if (count <= top) return;
  const int* table = table_of(row, blocks, block_count, tables, table_size);
  for (int first = blockIdx.x % parts * THREADS; first < count; first += parts * THREADS) {
    const int number = min(first + (int)threadIdx.x, count - 1);
    const auto cell = Cell<KEY_SIZE, KEY_Q8>::at(cache, table, 1, 0, ratio, number);
    float key[ROOM], score = 0;
    if constexpr (!KEY_Q8 && KEY_SIZE == ROOM) {
      u32 words[ROOM / 2];
      load_words<ROOM / 2>(words, cell.bytes);
#pragma unroll
      for (int i = 0; i < ROOM; i++) key[i] = half_to_float(words[i / 2] >> i % 2 * 16);
    } else {
#pragma unroll
      for (int i = 0; i < ROOM; i++) key[i] = i < KEY_SIZE ? cell.value(i) : 0;
    }
    for (int start = 0; start < heads; start += AT_ONCE) {
      const int held = min(heads - start, AT_ONCE);
      __syncthreads();
      for (int n = threadIdx.x; n < held * ROOM; n += THREADS)
        queries[n / ROOM][n % ROOM] = n % ROOM < KEY_SIZE ? q[row * q_stride + (start + n / ROOM) * KEY_SIZE + n % ROOM] : 0;
      __syncthreads();
      for (int head = 0; head < held; head++) {
        float four[4], sums[4] = {};
#pragma unroll
        for (int i = 0; i < ROOM; i++) {
          if (i % 4 == 0) load_floats<4>(four, &queries[head][i]);
          sums[i % 4] = fmaf(key[i], four[i % 4], sums[i % 4]);
        }
        const float weight = weights ? weights[row * weight_stride + start + head] : 1;
        score = fmaf(fmaxf(sums[0] + sums[1] + (sums[2] + sums[3]), 0), weight, score);
      }
    }
    const u32 bits = __float_as_uint(score);
    if (first + threadIdx.x < count) ranks[blockIdx.x / parts * rank_stride + number] = bits >> 31 ? ~bits : bits | 0x80000000u;
  }
}
