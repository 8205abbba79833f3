// How attend.cu and attend_prompt.cu share out a step.
//
// Blocks   (first row, rows, sequence) for each run of rows at consecutive positions. A block's queries are
//          numbered [row][head of the group], and cut into `parts` that share each key and value.
// Units    [block][part][KV head][split], from the last block on: it sees the most, so it should start first.
// Splits   take tiles of positions in turn, which spreads a few rows' long context over the card.
// Partial  [row][head][split] of (weighted values, largest score, sum of weights), for merge.cu.
#pragma once
#include "kv_cache.cuh"

#define BLOCK_PARAMETERS                                                                                   \
  const u16 *queries, const float *factors, u8 *keys, u8 *values, const int *positions, const int *blocks, \
      int block_count, const int *pages, int page_count, int kv_heads, int group, int window, int parts, int splits

struct Part {
  int head, split;
  int first_row, first_position, first, count;  // `count` queries from number `first` on; it may be 0 or less
  int heads, group;
  const int* pages;

  METHOD Part(int unit, int size, BLOCK_PARAMETERS) : heads(kv_heads * group), group(group) {
    split = unit % splits, head = unit / splits % kv_heads;
    const int number = block_count * parts - 1 - unit / splits / kv_heads;
    const int* block = blocks + 3 * (max(number, 0) / parts);
    first_row = block[0], first_position = positions[first_row], first = max(number, 0) % parts * size;
    count = number < 0 ? 0 : min(block[1] * group - first, size);
    this->pages = pages + (i64)block[2] * page_count;
  }

  // Queries past the last repeat it.
  METHOD int offset(int j) const { return (first + min(j, count - 1)) / group; }
  METHOD int position(int j) const { return first_position + offset(j); }
  METHOD int row(int j) const { return first_row + offset(j); }
  METHOD int query_head(int j) const { return head * group + (first + min(j, count - 1)) % group; }
  METHOD i64 query(int j) const { return (i64)row(j) * heads + query_head(j); }
};

#define PART(unit, size) \
  Part(unit, size, queries, factors, keys, values, positions, blocks, block_count, pages, page_count, kv_heads, group, window, parts, splits)
