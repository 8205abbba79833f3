// The float16 KV cache, in pages of PAGE positions for each KV head. Sizes are padded with zeros.
//
// Keys     [page][head][KEY_ROOM / 8][position][8]: a warp reads 8 values of 32 positions in one load.
// Values   [page][head][position][VALUE_ROOM]
// Turns    For each row of the step, a cosine for every value of a head, then a signed sine.
#pragma once
#include "common.cuh"

constexpr int KEY_ROOM = (KEY_SIZE + 7) / 8 * 8, VALUE_ROOM = (VALUE_SIZE + 1) / 2 * 2;

// `slab` is page * KV heads + head.
DEVICE i64 key_index(i64 slab, int position, int i) { return (slab * KEY_ROOM + i / 8 * 8) * PAGE + position * 8 + i % 8; }
DEVICE i64 value_index(i64 slab, int position, int i) { return (slab * PAGE + position) * VALUE_ROOM + i; }

DEVICE float rotated(const float* head, const float* turns, i64 row, int i) {
  if (i >= KEY_SIZE) return 0;
  turns += row * 2 * KEY_SIZE;
  return fmaf(head[min(i ^ 1, KEY_SIZE - 1)], turns[KEY_SIZE + i], head[i] * turns[i]);
}
