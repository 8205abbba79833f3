// Activations as the matmuls take them. A row is padded with zeros to a multiple of 256 values.
//
// Blocks   Each 32 values become a block: the values, then four floats. These are their scale, and the sums of
//          all the codes, the first 16 and the last 16, which multiply a weight type's offset. Every group has
//          its own scale and nothing else is kept in 16 bits, so no activation overflows. A NaN or infinity
//          reaches the result.
// Panels   For wgmma.cu: bf16, as [256 rows][64 columns] for each such part of the whole. Within a row, 16-byte
//          piece p lies at p ^ row % 8, which is how the tensor cores want it in shared memory.
#pragma once
#include "common.cuh"

// The same order as FORMATS in quantized.py.
enum Format { NOT_QUANTIZED, INT8, INT8_AS_F16, F16, BF16, F32, PANELS };

constexpr int PANEL_ROWS = 256;

constexpr __device__ int value_words(int format) { return format == INT8 ? 8 : format == F32 ? 32 : 16; }
constexpr __device__ int x_block_words(int format) { return value_words(format) + 4; }
DEVICE int padded_width(int width) { return (width + 255) / 256 * 256; }

// The sum that goes with part `part` of `parts`.
DEVICE float code_sum(float4 factors, int part, int parts) { return parts == 1 ? factors.y : part ? factors.w : factors.z; }

// A whole warp calls this. Each run of 32 / COUNT lanes has one block, and COUNT adjacent values in each lane.
template <int COUNT> DEVICE void write_x_block(u32* x_block, int format, const float (&values)[COUNT]) {
  constexpr int LANES = 32 / COUNT;
  const int place = lane_id() % LANES;
  u32 largest = 0;  // as an integer, NaN is the largest
#pragma unroll
  for (int i = 0; i < COUNT; i++) largest = max(largest, __float_as_uint(values[i]) & 0x7fffffffu);
  largest = warp_max(largest, LANES);
  float scale = 1, scaled[COUNT];
  int half_sum = 0;
  if (format == INT8 || format == INT8_AS_F16) {
    constexpr float ROUNDER = 12582912;  // beside 1.5 * 2^23, the lowest bits of a float are a rounded integer
    // The fast division gives 0 for the largest divisors, which a quarter stays under.
    const float magnitude = __uint_as_float(largest), inverse = magnitude > 1e-36f ? __fdividef(127.0f / 4, magnitude / 4) : 0;
    u32 bits[COUNT], words[COUNT / 4];
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      bits[i] = __float_as_uint(fmaf(values[i], inverse, ROUNDER)), scaled[i] = __uint_as_float(bits[i]) - ROUNDER;
#pragma unroll
    for (int w = 0; w < COUNT / 4; w++) {
      const u32* four = bits + 4 * w;
      words[w] = pick_bytes(pick_bytes(four[0], four[1], 0x40), pick_bytes(four[2], four[3], 0x40), 0x5410);
      half_sum = __dp4a((int)words[w], 0x01010101, half_sum);
    }
    scale = magnitude * (1.0f / 127), half_sum = warp_sum(half_sum, LANES / 2);
    if (format == INT8) store_words<COUNT / 4>(x_block + COUNT / 4 * place, words);
  } else {
    const u32 exponent = format == F16 ? min(max((int)(largest >> 23), 1), 253) : 127;  // a power of two loses nothing
    scale = __uint_as_float(exponent << 23);
#pragma unroll
    for (int i = 0; i < COUNT; i++) scaled[i] = values[i] * __uint_as_float((254 - exponent) << 23);
  }
  if (format == F32) store_floats<COUNT>((float*)x_block + COUNT * place, scaled);
  else if (format != INT8) store_16_bits<COUNT>(x_block + COUNT / 2 * place, scaled, format == BF16);
  const int last_sum = __shfl_xor_sync(ALL_LANES, half_sum, LANES / 2);
  if (place == 0) *(float4*)(x_block + value_words(format)) = make_float4(scale, half_sum + last_sum, half_sum, last_sum);
}

// Where a row-wise kernel's result goes: floats, quantized activations or both. A warp writes 128 adjacent columns at a time.
struct Output {
  float* floats;
  i64 stride;
  u32* quantized;
  int format;
  int width;

  // What the warps of a row must cover between them.
  METHOD int columns() const { return format == NOT_QUANTIZED ? (width + 127) / 128 * 128 : padded_width(width); }

  // A whole warp calls this, each lane with 4 values from `column` on. Those past the width must be zeros.
  METHOD void write(i64 row, int column, const float (&values)[4]) const {
    if (floats) write_floats(floats + row * stride, column, width, values);
    if (format == PANELS) {
      const i64 panel = row / PANEL_ROWS * (columns() / 64) + column / 64;
      const int word = (column % 64 / 2) ^ (row % 8 * 4);
      store_16_bits<4>(quantized + (panel * PANEL_ROWS + row % PANEL_ROWS) * 32 + word, values, true);
    } else if (format != NOT_QUANTIZED) {
      write_x_block(quantized + (row * (columns() / 32) + column / 32) * x_block_words(format), format, values);
    }
  }

  // For a launch with one thread to each 4 columns of each row. `compute(row, column, values)` fills in 4.
  template <class Compute> METHOD void write_fours(i64 rows, Compute compute) const {
    const u32 warps = columns() / 128, row = (u32)warp_in_grid() / warps;
    const int column = (u32)warp_in_grid() % warps * 128 + 4 * lane_id();
    if (row >= rows) return;
    float values[4] = {};
    if (column < width) compute((i64)row, column, values);
    write(row, column, values);
  }

  // The same, where `compute(row, column)` gives one value.
  template <class Compute> METHOD void write_all(i64 rows, Compute compute) const {
    write_fours(rows, [&](i64 row, int column, float (&values)[4]) {
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (column + i < width) values[i] = compute(row, column + i);
    });
  }
};

#define OUTPUT_PARAMETERS float *floats, i64 stride, u32 *quantized, int format, int width
#define OUTPUT Output{floats, stride, quantized, format, width}
