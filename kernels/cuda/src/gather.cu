// out[i] = weights[numbers[i]], as float32: the token embedding.
//
// Threads  One to each span of each wanted row.
#include "weights.cuh"

KERNEL gather(float* __restrict__ out, i64 stride, const int* __restrict__ numbers, i64 count, const u8* weights, int columns) {
  start_kernel();
  const i64 index = thread_in_grid() / spans_in(columns);
  const int place = thread_in_grid() % spans_in(columns);
  if (index >= count) return;
  const Span span = Tile(weights, numbers[index] / 32, columns).span(place, numbers[index] % 32);
  float* start = out + index * stride + place * SPAN_VALUES;
  const int inside = columns - place * SPAN_VALUES;
#pragma unroll
  for (int g = 0; g < SPAN_GROUPS; g++) {
    if (32 * g >= inside) break;
    const Group group = group_of(span, g);
#pragma unroll
    for (int i = 0; i < 32; i++)
      if (QUANTIZED || 32 * g + i < inside) start[32 * g + i] = weight_of(group, i);
  }
}
