// What 32 weights of a row unpack to, and the bit operations that get them there.
#pragma once
#include "tiles.cuh"

constexpr bool QUANTIZED = BLOCK_VALUES > 1;
constexpr int GROUP_WORDS = QUANTIZED ? 8 : BLOCK_BYTES == 4 ? 32 : 16;
constexpr float PLAIN_SCALE = BLOCK_BYTES == 1 ? 256 : 1;  // F8_E4M3 unpacks to float16 that are so much too small
constexpr u32 EACH_BYTE = 0x01010101u;

// A weight is scale * (code - ZERO) + offset. Index 1 serves the last 16 weights, in types that declare two PARTS.
struct Group {
  u32 words[GROUP_WORDS];  // byte codes, under 128 or else signed; for a plain type, the values as stored
  float scale[2];
  float offset[2];
};

// From each byte take `bits` bits starting at bit `shift`, and move them to bit `to`.
DEVICE u32 byte_fields(u32 word, int shift, int bits, int to = 0) {
  return (shift >= to ? word >> (shift - to) : word << (to - shift)) & (((1u << bits) - 1) << to) * EACH_BYTE;
}

// Subtracts `zero` from four codes under 128, with no borrow between bytes.
DEVICE u32 centred(u32 codes, u32 zero) { return (codes + (128 - zero) * EACH_BYTE) ^ 128 * EACH_BYTE; }

// Moves four bits to the lowest bit of four bytes.
DEVICE u32 spread_bits(u32 four) { return four * 0x00204081u & EACH_BYTE; }

// Bits 4 i to 4 i + 3 of a word, as the lowest bit of four bytes.
DEVICE u32 spread_nibble(u32 word, int i) { return spread_bits(pick_bytes(byte_fields(word, i % 2 * 4, 4), 0, 0x4440 + i / 2)); }

// Word i of 32 codes that are stored as the low nibbles of 16 bytes, then the high ones.
DEVICE u32 nibbles(Block block, int field, int i) { return byte_fields(block.word(field, i % 4), i / 4 * 4, 4); }

#define FOR_EACH_WORD(i) _Pragma("unroll") for (int i = 0; i < 8; i++)
#define FOR_EACH_HALF(h) _Pragma("unroll") for (int h = 0; h < 2; h++)

// Each type defines one of these. It gives group g of a block, where g is known when compiling. Taking ZERO off
// a whole dot product is cheaper than taking it off each code.
#define UNPACK(parts, has_offset, zero)     \
  constexpr int PARTS = parts, ZERO = zero; \
  constexpr bool HAS_OFFSET = has_offset;   \
  DEVICE void unpack(Block block, int g, Group& out)
