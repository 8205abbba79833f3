// Before attend.cu or attend_prompt.cu: adds the step's keys and values to the cache, and readies its queries.
//
// Threads  One warp to each head of each row: the queries, then the keys, then the values.
// Queries  [row][head][Keys::ROOM] halves, and a factor for each [row][head].
#include "heads.cuh"

KERNEL store_kv(u16* queries, float* factors, HEAD_PARAMETERS, u8* keys, u8* values, const int* positions,
                const int* cells, int rows, int kv_heads, int group) {
  start_kernel();
  const int heads = kv_heads * group, per_row = heads + (LATENT ? 1 : 2) * kv_heads;
  const int unit = warp_in_grid(), row = unit / per_row, head = unit % per_row;
  if (row >= rows) return;
  const int cell = cells[row], position = positions[row];
  const i64 slab = (i64)(cell / PAGE) * kv_heads;
  if (head < heads + kv_heads) {
    const bool is_query = head < heads;
    TurnedHead turned;
    turned.load(is_query ? q + row * q_stride + head * KEY_SIZE : k + row * k_stride + (head - heads) * KEY_SIZE);
    turned.find_factors(is_query ? q_gain : k_gain, speeds, position, magnitude);
    turned.turn(is_query ? q_epsilon : k_epsilon);
    if (is_query) {
      const i64 number = (i64)row * heads + head;
      const float factor = turned.store_query(queries + number * Keys::ROOM, scale);
      if (lane_id() == 0) factors[number] = factor;
    } else {
      Keys::store(turned.values, Keys::slab(keys, slab + head - heads).at(cell % PAGE));
    }
  } else if constexpr (!LATENT) {
    float value[Values::PER_LANE];
    load_head<LATENT ? KEY_SIZE : VALUE_SIZE>(value, v + row * v_stride + (head - heads - kv_heads) * VALUE_SIZE);
    Values::store(value, Values::slab(values, slab + head - heads - kv_heads).at(cell % PAGE));
  }
}
