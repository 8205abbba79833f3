// combine.cu for some of the pairs: those whose place is from `first` to `stop`, and so in `results` at place - first.
//
// Threads  One block to each 4 * THREADS columns of a token.
// Why      Experts that come a few at a time add to `out` in turn, as their own addend, so no buffer holds the results
//          of all pairs. A token with none of these pairs then costs no traffic. No atomics: the order is fixed.
#include "common.cuh"

KERNEL add_pairs(float* out, i64 stride, int width, const float* addend, i64 addend_stride, const float* results,
                 i64 results_stride, const int* places, int first, int stop, const int* ids, const float* weights, int used,
                 const float* biases) {
  start_kernel();
  const int parts = (width + 4 * THREADS - 1) / (4 * THREADS), start = blockIdx.x % parts * 4 * THREADS;
  const i64 token = blockIdx.x / parts;
  places += token * used, ids += token * used, weights += token * used;
  bool changes = addend != out;
  for (int rank = 0; rank < used; rank++) changes |= first <= places[rank] && places[rank] < stop;
  if (!changes) return;
  for (int column = start + threadIdx.x; column < min(start + 4 * THREADS, width); column += THREADS) {
    float sum = addend ? addend[token * addend_stride + column] : 0;
    for (int rank = 0; rank < used; rank++) {
      if (places[rank] < first || places[rank] >= stop) continue;
      const float bias = biases ? biases[(i64)ids[rank] * width + column] : 0;
      sum = fmaf(weights[rank], results[(places[rank] - first) * results_stride + column] + bias, sum);
    }
    out[token * stride + column] = sum;
  }
}
