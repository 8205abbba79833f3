// Adds up the [split][row][width] parts of a split matmul, always in the same order.
#include "quantized.cuh"

KERNEL reduce(OUTPUT_PARAMETERS, i64 rows, const float* addend, i64 addend_stride, const float* parts, int splits) {
  start_kernel();
  OUTPUT.write_fours(rows, [&](i64 row, int column, float (&sums)[4]) {
    float added[4] = {};
    if (addend) read_floats(addend + row * addend_stride, column, width, added);
    // Rows of the parts are padded to 16 bytes.
    const i64 padded = (width + 3) / 4 * 4;
    if (column + 4 <= width) {
#pragma unroll 8
      for (int split = 0; split < splits; split++) {
        const float4 part = *(const float4*)(parts + (split * rows + row) * padded + column);
        sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
      }
    } else {
      for (int split = 0; split < splits; split++)
#pragma unroll
        for (int i = 0; i < 3; i++) sums[i] += column + i < width ? parts[(split * rows + row) * padded + column + i] : 0;
    }
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] += added[i];
  });
}
