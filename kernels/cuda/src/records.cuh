// Activations as the matmuls take them: each 32 values become a record, and a row is padded to 64 values.
//
// A record is the values, then four floats: their scale, and the scaled sums of the first 16, the last 16 and
// all 32, which multiply a weight type's offset. Every group has its own scale and nothing else is kept in 16
// bits, so no activation overflows. A NaN or infinity reaches the result.
#pragma once
#include "common.cuh"

// The same order as FORMATS in rowwise.py.
enum Format { NO_RECORDS, INT8, INT8_AS_F16, F16, BF16, F32 };

constexpr __device__ int value_words(int format) { return format == INT8 ? 8 : format == F32 ? 32 : 16; }
constexpr __device__ int record_words(int format) { return value_words(format) + 4; }

// The sum that goes with part `part` of `parts`.
DEVICE float scaled_sum(float4 factors, int part, int parts) { return parts == 1 ? factors.w : part ? factors.z : factors.y; }

// A whole warp calls this, with one value in each lane.
DEVICE void write_record(u32* record, int format, float value) {
  const int lane = lane_id();
  const u32 largest = warp_max(__float_as_uint(value) & 0x7fffffffu);  // as an integer, NaN is the largest
  float scale = 1;
  int half_sum = 0;
  if (format == INT8 || format == INT8_AS_F16) {
    const float magnitude = __uint_as_float(largest);
    const int code = __float2int_rn(value * (magnitude > 1e-36f ? 127 / magnitude : 0));
    scale = magnitude * (1.0f / 127), half_sum = warp_sum(code, 16);
    if (format == INT8) ((signed char*)record)[lane] = code;
    else ((u16*)record)[lane] = float_to_half(code);
  } else if (format == F16) {
    scale = __uint_as_float(min(max((int)(largest >> 23), 1), 253) << 23);  // a power of two costs no precision
    ((u16*)record)[lane] = float_to_half(value / scale);
  } else if (format == BF16) {
    ((u16*)record)[lane] = float_to_bf16(value);
  } else {
    record[lane] = __float_as_uint(value);
  }
  const int last_sum = __shfl_sync(ALL_LANES, half_sum, 16);
  if (lane == 0)
    *(float4*)(record + value_words(format)) =
        make_float4(scale, scale * half_sum, scale * last_sum, scale * (half_sum + last_sum));
}

// Where a row-wise kernel's result goes: floats, records or both. A warp writes one group at a time.
struct Output {
  float* floats;
  i64 stride;
  u32* records;
  int format;
  int width;

  METHOD int groups() const { return (width + 63) / 64 * 2; }

  METHOD void write(i64 row, int group, float value) const {
    const int column = 32 * group + lane_id();
    if (floats && column < width) floats[row * stride + column] = value;
    if (format != NO_RECORDS)
      write_record(records + (row * groups() + group) * record_words(format), format, column < width ? value : 0);
  }

  // For a launch with one warp to each group of each row. `compute(row, column)` gives a value.
  template <class Compute> METHOD void write_all(i64 rows, Compute compute) const {
    const i64 row = warp_in_grid() / groups();
    const int group = warp_in_grid() % groups(), column = 32 * group + lane_id();
    if (row < rows) write(row, group, column < width ? compute(row, column) : 0);
  }
};

#define OUTPUT_PARAMETERS float *floats, i64 stride, u32 *records, int format, int width
#define OUTPUT Output{floats, stride, records, format, width}
