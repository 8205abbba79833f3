// Attention over the cells that each row has chosen: those of whole blocks in the far cache, then the latest
// positions in the near one. merge.cu joins the splits.
//
// Warps    [row][split][KV head][team of TEAM query heads], so that a block's warps read the same cells. Splits
//          take turns at the cells. Lane l has values l, l + 32, ... of the cell, the queries and the sums.
// Partial  [row][head][split][weighted values, largest score, sum of weights], with scores as powers of 2.
// Oracle   attend in reference/sparse.py.
#include "cells.cuh"
#include "fast_math.cuh"

typedef Cell<KEY_SIZE, KEY_Q8> Key;
typedef Cell<VALUE_SIZE, VALUE_Q8> Value;
constexpr float LOG2_E = 1.442695041f, NO_SCORE = -1e30f;  // finite, so that subtracting it from itself is not NaN

KERNEL attend_cells(float* partial, u8* near_keys, u8* near_values, const int* near_tables, u8* far_keys, u8* far_values, const int* far_tables,
                    int table_size, STEP_PARAMETERS, const float* q, i64 q_stride, const float* chosen, i64 chosen_stride, const float* sinks,
                    int rows, int splits, int kv_heads, int group, int block, int far_ratio, int top, int window, int tail, float scale) {
  start_kernel();
  const u32 teams = (group + TEAM - 1) / TEAM, unit = (u32)warp_in_grid() / teams;
  const int head = unit % kv_heads, split = unit / kv_heads % splits, row = unit / kv_heads / splits, lane = lane_id();
  if (row >= rows) return;
  const int first = (u32)warp_in_grid() % teams * TEAM, members = min(group - first, TEAM), first_head = head * group + first;
  const int length = length_at(bounds, row), whole = length / block, per_block = far_ratio ? block / far_ratio : 0;
  const int far = (top ? min(whole, top) : whole) * per_block, count = far + (tail ? length % block : min(length, window));
  const int* near_table = table_of(row, blocks, block_count, near_tables, table_size);
  const int* far_table = table_of(row, blocks, block_count, far_tables, table_size);

  float queries[TEAM][Key::PER_LANE], sums[TEAM][Value::PER_LANE] = {}, largest[TEAM], total[TEAM];
#pragma unroll
  for (int j = 0; j < TEAM; j++) {
    const int own = first_head + min(j, members - 1);
#pragma unroll
    for (int c = 0; c < Key::PER_LANE; c++)
      queries[j][c] = 32 * c + lane < KEY_SIZE ? q[row * q_stride + own * KEY_SIZE + 32 * c + lane] * (scale * LOG2_E) : 0;
    largest[j] = sinks && !split ? sinks[own] * LOG2_E : NO_SCORE, total[j] = !split;
  }

  for (int index = split; index < count; index += splits) {
    const bool is_far = index < far;
    int number = length - count + index;
    if (is_far) {
      const int which = top ? max(min(__float2int_rn(chosen[row * chosen_stride + index / per_block]), whole - 1), 0) : index / per_block;
      number = which * per_block + index % per_block;
    }
    const int *table = is_far ? far_table : near_table, ratio = is_far ? far_ratio : 1;
    float key[Key::PER_LANE], value[Value::PER_LANE];
    Key::at(is_far ? far_keys : near_keys, table, kv_heads, head, ratio, number).spread(key);
    if (!LATENT) Value::at(is_far ? far_values : near_values, table, kv_heads, head, ratio, number).spread(value);
#pragma unroll
    for (int j = 0; j < TEAM; j++) {
      float score = 0;
#pragma unroll
      for (int c = 0; c < Key::PER_LANE; c++) score = fmaf(key[c], queries[j][c], score);
      score = warp_sum(score);
      if (score > largest[j]) {
        const float fade = fast_exp2(largest[j] - score);
        largest[j] = score, total[j] *= fade;
#pragma unroll
        for (int c = 0; c < Value::PER_LANE; c++) sums[j][c] *= fade;
      }
      const float weight = fast_exp2(score - largest[j]);
      total[j] += weight;
#pragma unroll
      for (int c = 0; c < Value::PER_LANE; c++) sums[j][c] = fmaf(LATENT ? key[c] : value[c], weight, sums[j][c]);
    }
  }

#pragma unroll
  for (int j = 0; j < TEAM; j++) {
    if (j >= members) continue;
    float* result = partial + (((i64)row * kv_heads * group + first_head + j) * splits + split) * (VALUE_SIZE + 2);
#pragma unroll
    for (int c = 0; c < Value::PER_LANE; c++)
      if (32 * c + lane < VALUE_SIZE) result[32 * c + lane] = sums[j][c];
    if (lane == 0) result[VALUE_SIZE] = largest[j], result[VALUE_SIZE + 1] = total[j];
  }
}
