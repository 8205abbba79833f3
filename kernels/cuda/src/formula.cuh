// A formula of reference/formulas.py, which rowwise.py writes in front of the kernel as these macros.
//
// PARAMETERS           The operands: a pointer and a row stride, or a float.
// READ(row, ...)       Fills in an `Operands` with four adjacent columns, of which those before `end` exist.
// RESULT, NORM_INPUT   Statements that return one value, from `at[read][i]` and the norm's `scale`.
// EPSILON              That of an RMS norm. Without it, what is summed is not squared, and `scale` is the mean.
// HEAD_SIZE            0 for whole rows.
#pragma once
#include "activation.cuh"
#include "quantized.cuh"

#ifdef EPSILON
#define ADD_TERM(value, sum) fmaf(value, value, sum)
#define SCALE_OF(mean) rms_scale(mean, EPSILON)
#else
#define ADD_TERM(value, sum) (value + sum)
#define SCALE_OF(mean) (mean)
#endif

struct Operands {
  float at[READS][4];

  METHOD float result(int i, float scale) const { RESULT }
  METHOD float norm_input(int i) const { NORM_INPUT }

  METHOD float summed(int column, int end, float sum) const {
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const float value = column + i < end ? norm_input(i) : 0;
      sum = ADD_TERM(value, sum);
    }
    return sum;
  }
};

DEVICE void fill(float value, float (&values)[4]) { values[0] = values[1] = values[2] = values[3] = value; }

// Value i of head h is at h * STRIDE + i * STEP.
template <int SIZE, int STRIDE, int STEP> DEVICE void read_heads(const float* row, int column, int end, float (&values)[4]) {
  if constexpr (SIZE % 4 != 0) {
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] = column + i < end ? row[(column + i) / SIZE * STRIDE + (column + i) % SIZE * STEP] : 0;
  } else if constexpr (STEP != 0) {
    read_floats(row + column / SIZE * STRIDE, column % SIZE, column < end ? SIZE : 0, values);
  } else {
    fill(column < end ? row[column / SIZE * STRIDE] : 0, values);
  }
}
