// Rotates each row's keys, and adds them and its values to the cache. One thread takes one value of each.
#include "kv_cache.cuh"

DEVICE u16 saturated_half(float x) { return float_to_half(x > 65504 ? 65504 : x < -65504 ? -65504 : x); }

KERNEL store_kv(u16* __restrict__ keys, u16* __restrict__ values, const float* __restrict__ k, i64 k_stride,
                const float* __restrict__ v, i64 v_stride, const float* __restrict__ turns,
                const int* __restrict__ cells, int rows, int kv_heads) {
  start_kernel();
  constexpr int ROOM = KEY_ROOM > VALUE_ROOM ? KEY_ROOM : VALUE_ROOM;
  const int i = thread_in_grid() % ROOM, head = thread_in_grid() / ROOM % kv_heads;
  const i64 row = thread_in_grid() / ROOM / kv_heads;
  if (row >= rows) return;
  const i64 slab = (i64)(cells[row] / PAGE) * kv_heads + head;
  const int position = cells[row] % PAGE;
  if (i < KEY_ROOM)
    keys[key_index(slab, position, i)] = saturated_half(rotated(k + row * k_stride + head * KEY_SIZE, turns, row, i));
  if (i < VALUE_ROOM)
    values[value_index(slab, position, i)] = i < VALUE_SIZE ? saturated_half(v[row * v_stride + head * VALUE_SIZE + i]) : 0;
}
