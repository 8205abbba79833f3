// Before attend.cu or attend_prompt.cu: adds the step's keys and values to the cache, and readies its queries.
//
// Threads  One warp to each batch of heads of each row, since they rotate alike: the queries, the keys, the values.
//          A SHARED cache is another layer's to write.
// Queries  [row][head][Keys::ROOM] halves, and a factor for each [row][head].
#include "heads.cuh"

constexpr int HEADS = KV_HEADS * GROUP;
constexpr int QUERY_BATCHES = (HEADS + BATCH - 1) / BATCH, KEY_BATCHES = (KV_HEADS + BATCH - 1) / BATCH;
constexpr int BATCHES = QUERY_BATCHES + (SHARED ? 0 : LATENT ? 1 : 2) * KEY_BATCHES;

KERNEL store_kv(u16* queries, float* factors, HEAD_PARAMETERS, const int* cells, int rows) {
  start_kernel();
  const int row = (u32)warp_in_grid() / BATCHES, batch = (u32)warp_in_grid() % BATCHES;
  if (row >= rows) return;
  const u32 cell = SHARED ? 0 : cells[row];
  if ((int)cell < 0) return;  // a row of padding
  const i64 slab = (i64)(cell / PAGE) * KV_HEADS;
  if (batch < QUERY_BATCHES + KEY_BATCHES) {
    const bool is_query = batch < QUERY_BATCHES;
    const int first = BATCH * (is_query ? batch : batch - QUERY_BATCHES), count = (is_query ? HEADS : KV_HEADS) - first;
    const float* from = (is_query ? q + row * q_stride : k + row * k_stride) + first * KEY_SIZE;
    RotatedHead heads[BATCH];
#pragma unroll
    for (int n = 0; n < BATCH; n++) heads[n].load(from + min(n, count - 1) * KEY_SIZE);
    const Rotation rotation(is_query ? q_gain : k_gain, speeds, coordinates + 4 * row, magnitude);
#pragma unroll
    for (int n = 0; n < BATCH; n++) {
      if (n >= count) return;
      heads[n].apply(rotation, is_query ? q_epsilon : k_epsilon);
      if (is_query) {
        const i64 number = (i64)row * HEADS + first + n;
        const float factor = heads[n].store_query(queries + number * Keys::ROOM, scale);
        if (lane_id() == 0) factors[number] = factor;
      } else {
        Keys::store(heads[n].values, Keys::slab(keys, slab + first + n).at(cell % PAGE));
      }
    }
  } else if constexpr (!LATENT) {
    const int first = BATCH * (batch - QUERY_BATCHES - KEY_BATCHES), count = KV_HEADS - first;
    float heads[BATCH][Values::PER_LANE];
#pragma unroll
    for (int n = 0; n < BATCH; n++)
      load_head<LATENT ? KEY_SIZE : VALUE_SIZE>(heads[n], v + row * v_stride + (first + min(n, count - 1)) * VALUE_SIZE);
#pragma unroll
    for (int n = 0; n < BATCH; n++) {
      if (n >= count) return;
      transform<VALUE_BLOCK, false>(heads[n]);
      Values::store(heads[n], Values::slab(values, slab + first + n).at(cell % PAGE));
    }
  }
}
