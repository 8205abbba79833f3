// Each column's weighted mean over a row's block so far, as a running softmax.
//
// State    [slot][half][largest score, sum of weights, weighted sum][column]
// Blocks   [chain][THREADS columns]. A thread takes its column through the chain's rows.
// Oracle   pool in reference/sparse.py.
#include "cells.cuh"
#include "state_runs.cuh"

KERNEL pool_blocks(float* out, i64 out_stride, float* state, const Chain* chains, const RowPlace* places, const int* bounds, const float* x,
                   i64 x_stride, const float* scores, i64 score_stride, const float* bias, int width, int ratio) {
  start_kernel();
  const u32 blocks_across = (width + THREADS - 1) / THREADS;
  const int column = blockIdx.x % blocks_across * THREADS + threadIdx.x;
  if (column >= width) return;
  const Chain chain = chains[blockIdx.x / blocks_across];
  const auto stored = [&](i64 slot, int part) -> float& { return state[(slot * 3 * HALVES + part) * width + column]; };
  float kept[3 * HALVES];
#pragma unroll
  for (int part = 0; part < 3 * HALVES; part++) kept[part] = chain.source < 0 ? 0 : stored(chain.source, part);
  for (int row = chain.first; row < chain.end; row++) {
    const int place = (length_at(bounds, row) - 1) % ratio, slot = slot_to_write(places, row);
#pragma unroll
    for (int part = 3 * HALVES - 1; part >= 0; part--)
      if (place == 0) kept[part] = part < 3 ? 0 : kept[part % 3];
#pragma unroll
    for (int half = 0; half < HALVES; half++) {
      const int own = half * width + column;
      float &largest = kept[3 * half], &total = kept[3 * half + 1], &sum = kept[3 * half + 2];
      const float score = scores ? scores[row * score_stride + own] + bias[place * HALVES * width + own] : 0;
      const float before = total > 0 ? largest : score;
      largest = fmaxf(before, score);
      const float fade = expf(before - largest), weight = expf(score - largest);
      total = fmaf(total, fade, weight), sum = fmaf(x[row * x_stride + own], weight, sum * fade);
    }
    out[row * out_stride + column] = kept[3 * HALVES - 1] / kept[3 * HALVES - 2];
#pragma unroll
    for (int part = 0; part < 3 * HALVES; part++)
      if (slot >= 0) stored(slot, part) = kept[part];
  }
}
