// How attend.cu and attend_prompt.cu share out a step.
//
// Blocks   (first row, rows, sequence) for each run of rows at consecutive positions. A block's queries are
//          numbered [row][head of the group], and cut into `parts` that share each key and value.
// Bounds   For each row, the first position that it sees, and the one after its last. In a block neither ever falls.
// Units    [block][part][KV head][split], from the last block on: it sees the most, so it should start first.
// Splits   take tiles of positions in turn, which spreads a few rows' long context over the card.
// Partial  [row][head][split] of (weighted values, largest score, sum of weights), for merge.cu.
#pragma once
#include "kv_cache.cuh"

#define BLOCK_PARAMETERS                    \
  const u16 *queries, const float *factors, u8 *keys, u8 *values, SIGHT_PARAMETERS, int block_count, int parts, int splits

struct Part {
  int head, split;
  int first_row, first, count;  // `count` queries from number `first` on; it may be 0 or less
  const int *bounds, *own_pages;

  METHOD Part(u32 unit, int size, const int* bounds, const int* blocks, int block_count, const int* pages, int table_stride,
              u32 parts, u32 splits)
      : bounds(bounds) {
    split = unit % splits, head = unit / splits % KV_HEADS;
    const int number = block_count * parts - 1 - unit / splits / KV_HEADS;
    const int* block = blocks + 3 * (max(number, 0) / parts);
    first_row = block[0], first = max(number, 0) % parts * size;
    count = number < 0 ? 0 : min(block[1] * GROUP - first, size);
    own_pages = pages + (i64)block[2] * table_stride;
  }

  // Queries past the last repeat it.
  METHOD u32 number(int j) const { return first + min(j, count - 1); }
  METHOD int row(int j) const { return first_row + number(j) / GROUP; }
  METHOD int first_seen(int j) const { return bounds[2 * row(j)]; }
  METHOD int last_seen(int j) const { return bounds[2 * row(j) + 1] - 1; }
  METHOD int query_head(int j) const { return head * GROUP + number(j) % GROUP; }
  METHOD i64 query(int j) const { return row(j) * (KV_HEADS * GROUP) + query_head(j); }
  METHOD int slab(u32 position) const { return own_pages[position / PAGE] * KV_HEADS + head; }
};

#define PART(unit, size) Part(unit, size, bounds, blocks, block_count, pages, table_stride, parts, splits)
