// Sorts (token, expert) pairs by expert, and cuts each expert's run into batches for gemm.cu. One block.
//
// The order within an expert varies from run to run, but no pair's result depends on its place.
#include "common.cuh"

KERNEL group_pairs(int* __restrict__ order, int* __restrict__ batches, int batch_limit, int batch_size,
                   const int* __restrict__ experts, int pairs) {
  start_kernel();
  __shared__ int counts[EXPERTS], starts[EXPERTS], first_batches[EXPERTS + 1];
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) atomicAdd(&counts[experts[pair]], 1);
  __syncthreads();
  if (threadIdx.x == 0) {
    int start = 0, batch = 0;
    for (int expert = 0; expert < EXPERTS; expert++) {
      starts[expert] = start, first_batches[expert] = batch;
      start += counts[expert], batch += (counts[expert] + batch_size - 1) / batch_size;
    }
    first_batches[EXPERTS] = batch;
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS)
    for (int done = 0; done < counts[expert]; done += batch_size) {
      int* batch = batches + 3 * (first_batches[expert] + done / batch_size);
      batch[0] = expert, batch[1] = starts[expert] + done, batch[2] = min(counts[expert] - done, batch_size);
    }
  for (int i = 3 * first_batches[EXPERTS] + threadIdx.x; i < 3 * batch_limit; i += THREADS) batches[i] = 0;
  __syncthreads();
  for (int pair = threadIdx.x; pair < pairs; pair += THREADS) order[atomicAdd(&starts[experts[pair]], 1)] = pair;
}
