// Each head of the output is that of `front`, filled up with the last values of `back`'s.
#include "quantized.cuh"

KERNEL join(OUTPUT_PARAMETERS, i64 rows, const float* front, i64 front_stride, int front_size, const float* back,
            i64 back_stride, int back_size, int size) {
  start_kernel();
  OUTPUT.write_all(rows, [&](i64 row, int column) {
    const int head = column / size, i = column % size;
    return i < front_size ? front[row * front_stride + head * front_size + i] : back[row * back_stride + (head + 1) * back_size - size + i];
  });
}
