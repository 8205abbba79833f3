// Chooses each token's experts and their weights from the router's logits, with one block to a token.
//
// Each expert finds its own rank, so no choice waits for the one before it. The bias only chooses experts. With
// several groups, only the `groups_used` whose two best scores have the largest sum may be chosen from, or with
// GROUPS_BY_BEST those with the best scores. Ties go to the lower index, and the ids are valid even if the logits
// are NaN.
#include "common.cuh"

constexpr int GROUP_SIZE = EXPERTS / GROUPS;

template <int COUNT> DEVICE int rank_of(const float (&scores)[COUNT], int own) {
  const float score = scores[own];
  int rank = 0;
#pragma unroll 32
  for (int i = 0; i < COUNT; i++) rank += i < own ? scores[i] >= score : scores[i] > score;
  return rank;
}

DEVICE float or_lowest(float score) { return score == score ? score : minus_infinity(); }

KERNEL route(int* ids, float* weights, const float* logits, i64 stride, const float* bias, i64 bias_stride, int used,
             int given, int sigmoid, int groups_used, int normalise, float scale) {
  start_kernel();
  __shared__ __align__(16) float scores[EXPERTS];
  __shared__ float probabilities[EXPERTS], chosen[EXPERTS], group_scores[GROUPS];
  const i64 token = blockIdx.x;
  logits += token * stride, ids += token * used, weights += token * used;

  float largest = minus_infinity(), total = 0;
  if (!sigmoid && !given) {
    for (int i = lane_id(); i < EXPERTS; i += 32) largest = fmaxf(largest, logits[i]);
    largest = warp_max(largest);
    for (int i = lane_id(); i < EXPERTS; i += 32) total += expf(logits[i] - largest);
    total = warp_sum(total);
  }
  for (int i = threadIdx.x; i < EXPERTS; i += THREADS) {
    probabilities[i] = given ? logits[i] : sigmoid ? 1 / (1 + expf(-logits[i])) : expf(logits[i] - largest) / total;
    scores[i] = or_lowest(probabilities[i] + (bias ? bias[token * bias_stride + i] : 0));
  }
  __syncthreads();

  if (GROUPS > 1) {
    for (int group = threadIdx.x; group < GROUPS; group += THREADS) {
      float best = minus_infinity(), second = best;
      for (int i = group * GROUP_SIZE; i < (group + 1) * GROUP_SIZE; i++)
        second = fmaxf(second, fminf(best, scores[i])), best = fmaxf(best, scores[i]);
      group_scores[group] = or_lowest(GROUPS_BY_BEST ? best : best + second);
    }
    __syncthreads();
    for (int i = threadIdx.x; i < EXPERTS; i += THREADS)
      if (rank_of(group_scores, i / GROUP_SIZE) >= groups_used) scores[i] = minus_infinity();
    __syncthreads();
  }

  for (int i = threadIdx.x; i < EXPERTS; i += THREADS) {
    const int rank = rank_of(scores, i);
    if (rank < used) ids[rank] = i, chosen[rank] = probabilities[i];
  }
  __syncthreads();
  for (int slot = threadIdx.x; slot < used; slot += THREADS) {
    float sum = 0;
    for (int other = 0; other < used; other++) sum += chosen[other];
    weights[slot] = chosen[slot] * (normalise ? scale / fmaxf(sum, 1.0f / 16384) : scale);
  }
}
