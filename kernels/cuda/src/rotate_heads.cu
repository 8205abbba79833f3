// RoPE by itself. `count` values of each head turn, from `first` on, by a row of Rope.table.
#include "quantized.cuh"

KERNEL rotate_heads(OUTPUT_PARAMETERS, i64 rows, const float* x, i64 x_stride, const float* table, i64 table_stride, int size, int first,
                    int count, int distance) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    const float *own = x + row * x_stride + column, *factors = table + row * table_stride;
    const int i = column % size - first;
    if (i < 0 || i >= count) return *own;
    return fmaf(own[i / distance % 2 ? -distance : distance], factors[count + i], *own * factors[i]);
  });
}
