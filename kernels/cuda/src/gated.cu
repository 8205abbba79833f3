// out = activation(gate) * up, where the activation is SiLU or the tanh form of GELU.
#include "records.cuh"

KERNEL gated(OUTPUT_PARAMETERS, i64 rows, const float* gate, i64 gate_stride, const float* up, i64 up_stride, int gelu) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    // Both are x times a sigmoid, since (1 + tanh u) / 2 is the sigmoid of 2 u.
    const float x = gate[row * gate_stride + column];
    const float inner = gelu ? 1.5957691216f * x * (1 + 0.044715f * x * x) : x;
    return x / (1 + expf(-inner)) * up[row * up_stride + column];
  });
}
