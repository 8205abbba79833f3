// The numbers of a row's `top` best ranks in rising order, and -1 for each that it lacks. Ties go to the earlier.
//
// Blocks   One to a row. Four histograms find the lowest rank that wins, a byte at a time. Each thread then has
//          a run of ranks, and writes its winners after those of the threads before it.
#include "cells.cuh"

KERNEL index_choice(float* out, i64 out_stride, const u32* ranks, i64 rank_stride, const int* bounds, int first_row, int ratio, int top) {
  start_kernel();
  static_assert(THREADS == 256, "a thread to each value of a byte");
  __shared__ int counts[THREADS], equals[THREADS], found[2];
  const int row = first_row + blockIdx.x, count = length_at(bounds, row) / ratio, thread = threadIdx.x;
  out += row * out_stride, ranks += blockIdx.x * rank_stride;
  if (count <= top) {
    for (int i = thread; i < top; i += THREADS) out[i] = i < count ? i : -1;
    return;
  }
  u32 bar = 0;
  int ties = top;  // the places left for ranks that start as the bar does
  for (int shift = 24; shift >= 0; shift -= 8) {
    counts[thread] = 0;
    __syncthreads();
    for (int i = thread; i < count; i += THREADS)
      if ((ranks[i] ^ bar) >> shift >> 8 == 0) atomicAdd(&counts[ranks[i] >> shift & 255], 1);
    __syncthreads();
    int above = 0;
    for (int value = thread + 1; value < THREADS; value++) above += counts[value];
    if (above < ties && ties <= above + counts[thread]) found[0] = thread, found[1] = ties - above;
    __syncthreads();
    bar |= (u32)found[0] << shift, ties = found[1];
  }
  const int share = (count + THREADS - 1) / THREADS, begin = thread * share, end = min(begin + share, count);
  int above = 0, equal = 0;
  for (int i = begin; i < end; i++) above += ranks[i] > bar, equal += ranks[i] == bar;
  counts[thread] = above, equals[thread] = equal;
  __syncthreads();
  above = equal = 0;
  for (int other = 0; other < thread; other++) above += counts[other], equal += equals[other];
  int place = above + min(equal, ties);
  for (int i = begin; i < end; i++)
    if (ranks[i] > bar || (ranks[i] == bar && equal++ < ties)) out[place++] = i;
}
