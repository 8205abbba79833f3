// out = the normalized Walsh-Hadamard transform of each BLOCK values of x * signs. `out` must not be x.
//
// Threads  One to each 4 columns, so a warp has 128 adjacent ones: two steps stay in a lane, and five are shuffles.
// Blocks   A wider block's other steps come first: each warp adds up the block's runs of 128, with its own signs.
//          Reading them again from the cache costs less than barriers and fewer blocks would.
// Heads    If x is [REPEATS, GROUPS] heads, it is read as [GROUPS, REPEATS].
#include "quantized.cuh"

DEVICE void read_four(const float* x, const float* signs, int column, int width, float (&values)[4]) {
  if (REPEATS == 1) {
    read_floats(x, column, width, values);
  } else {
    const int size = width / (REPEATS * GROUPS);
#pragma unroll
    for (int i = 0; i < 4; i++) {
      const int head = (column + i) / size;
      values[i] = column + i < width ? x[(head % REPEATS * GROUPS + head / REPEATS) * size + (column + i) % size] : 0;
    }
  }
  if (!signs) return;
  float factors[4];
  read_floats(signs, column, width, factors);
#pragma unroll
  for (int i = 0; i < 4; i++) values[i] *= factors[i];
}

KERNEL hadamard(OUTPUT_PARAMETERS, i64 rows, const float* x, i64 x_stride, const float* signs, float norm) {
  start_kernel();
  const Output out = OUTPUT;
  const u32 warps = out.columns() / 128;
  const i64 row = (u32)warp_in_grid() / warps;
  const int run = (u32)warp_in_grid() % warps;
  if (row >= rows) return;
  constexpr int RUNS = BLOCK > 128 ? BLOCK / 128 : 1;
  float sums[4] = {};
#pragma unroll 4
  for (int other = 0; other < RUNS; other++) {
    float values[4];
    read_four(x + row * x_stride, signs, 128 * (run / RUNS * RUNS + other) + 4 * lane_id(), width, values);
    const float factor = __popc(run & other) % 2 ? -norm : norm;
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = fmaf(values[i], factor, sums[i]);
  }
#pragma unroll
  for (int distance = 1; distance < BLOCK / RUNS; distance *= 2) {
    float partners[4];
#pragma unroll
    for (int i = 0; i < 4; i++) partners[i] = distance < 4 ? sums[(i ^ distance) % 4] : __shfl_xor_sync(ALL_LANES, sums[i], distance / 4);
#pragma unroll
    for (int i = 0; i < 4; i++) sums[i] = (4 * lane_id() + i) & distance ? partners[i] - sums[i] : partners[i] + sums[i];
  }
  out.write(row, 128 * run + 4 * lane_id(), sums);
}
