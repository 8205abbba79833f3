// Chooses each token's experts and their weights from the router's logits, with one warp to a token.
//
// The bias only chooses experts. With several groups, only the `groups_used` whose two best scores have the
// largest sum may be chosen from. Ties go to the lower index, and the ids are valid even if the logits are NaN.
#include "common.cuh"

// Gives the index of the largest score not yet taken, and marks it as taken with a NaN.
DEVICE int take_best(float* scores, int count) {
  float best = minus_infinity();
  int index = count;
  __syncwarp();
  for (int i = lane_id(); i < count; i += 32)
    if (scores[i] > best || (scores[i] == best && i < index)) best = scores[i], index = i;
  const float overall = warp_max(best);
  index = -warp_max(best == overall ? -index : -count);
  __syncwarp();
  if (lane_id() == 0) scores[index] = __uint_as_float(0x7fc00000u);
  __syncwarp();
  return index;
}

DEVICE float or_lowest(float score) { return score == score ? score : minus_infinity(); }

KERNEL route(int* __restrict__ ids, float* __restrict__ weights, const float* __restrict__ logits, i64 stride,
             const float* __restrict__ bias, i64 tokens, int used, int sigmoid, int groups_used, int normalise, float scale) {
  start_kernel();
  __shared__ float all_chances[WARPS][EXPERTS], all_scores[WARPS][EXPERTS], all_group_scores[WARPS][GROUPS];
  float *chances = all_chances[warp_id()], *scores = all_scores[warp_id()], *group_scores = all_group_scores[warp_id()];
  const i64 token = warp_in_grid();
  const int lane = lane_id();
  if (token >= tokens) return;
  logits += token * stride, ids += token * used, weights += token * used;

  float largest = minus_infinity(), total = 0;
  for (int i = lane; i < EXPERTS; i += 32) largest = fmaxf(largest, logits[i]);
  largest = warp_max(largest);
  for (int i = lane; i < EXPERTS; i += 32) total += expf(logits[i] - largest);
  total = warp_sum(total);
  for (int i = lane; i < EXPERTS; i += 32) {
    chances[i] = sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - largest) / total;
    scores[i] = or_lowest(chances[i] + (bias ? bias[i] : 0));
  }

  if (GROUPS > 1) {
    constexpr int SIZE = EXPERTS / GROUPS;
    __syncwarp();
    for (int group = lane; group < GROUPS; group += 32) {
      float best = minus_infinity(), second = best;
      for (int i = group * SIZE; i < (group + 1) * SIZE; i++) second = fmaxf(second, fminf(best, scores[i])), best = fmaxf(best, scores[i]);
      group_scores[group] = or_lowest(best + second);
    }
    for (int taken = 0; taken < groups_used; taken++) take_best(group_scores, GROUPS);
    for (int i = lane; i < EXPERTS; i += 32)
      if (group_scores[i / SIZE] == group_scores[i / SIZE]) scores[i] = minus_infinity();
  }

  float sum = 0;
  for (int slot = 0; slot < used; slot++) {
    const int expert = take_best(scores, EXPERTS);
    sum += chances[expert];
    if (lane == slot % 32) ids[slot] = expert;
  }
  const float factor = normalise ? scale / fmaxf(sum, 1.0f / 16384) : scale;
  for (int slot = lane; slot < used; slot += 32) weights[slot] = chances[ids[slot]] * factor;
}
