// out = activation(gate) * up
#include "activation.cuh"
#include "records.cuh"

KERNEL gated(OUTPUT_PARAMETERS, i64 rows, const float* gate, i64 gate_stride, const float* up, i64 up_stride, int gelu) {
  start_kernel();
  OUTPUT.write_fours(rows, [&](i64 row, int column, float (&values)[4]) {
    float gates[4];
    read_floats(gate + row * gate_stride, column, width, gates), read_floats(up + row * up_stride, column, width, values);
#pragma unroll
    for (int i = 0; i < 4; i++) values[i] *= activated(gates[i], gelu);
  });
}
