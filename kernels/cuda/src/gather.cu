// out[i] = weights[numbers[i]], as float32: the token embedding.
//
// Threads  One to each chunk of each wanted row.
#include "weights.cuh"

KERNEL gather(float* __restrict__ out, i64 stride, const int* __restrict__ numbers, i64 count,
              const u8* __restrict__ weights, i64 columns, i64 chunks) {
  start_kernel();
  const i64 index = thread_in_grid() / chunks, place = thread_in_grid() % chunks;
  if (index >= count) return;
  const Chunk chunk(weights, numbers[index] / 32 * chunks + place, numbers[index] % 32);
  float* start = out + index * stride + place * CHUNK_VALUES;
  const int inside = min(columns - place * CHUNK_VALUES, (i64)CHUNK_VALUES);
#pragma unroll
  for (int g = 0; g < CHUNK_GROUPS; g++) {
    const Group group = group_of(chunk, g);
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (BLOCK_VALUES >= 64 || 32 * g + i < inside) start[32 * g + i] = weight_of(group, i);
  }
}
