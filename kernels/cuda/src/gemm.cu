// out[t] = weights @ x[t] + addend[t], for any number of tokens, unpacking the weights on the way.
//
// Threads  One block to each (split, WARPS tiles, batch of TOKENS tokens); each warp keeps one tile's sums.
// Steps    A lane loads a span of its row, and unpacks it two groups at a time, which `Sums` multiplies by the best
//          means that the card has. The host chooses FORMAT to match. The batch's activations for the next STAGE_STEPS
//          are copied to shared memory while these are multiplied.
// Splits   With more than one, split s writes to out + s * split_stride, for reduce.cu to add up.
// Experts  If `batches` is given, each is (expert, first, count) in `order`, from group_pairs.cu. Pair p
//          multiplies x[p / pairs_per_input] by its expert's matrix into out[p].
#define GRID_IN_SHARED
#include "quantized.cuh"
#include "weights.cuh"

constexpr int X_BLOCK_WORDS = x_block_words(FORMAT), STEP_WORDS = 2 * X_BLOCK_WORDS, SPAN_STEPS = SPAN_GROUPS / 2;
constexpr int STAGE_STEPS = TOKENS * STEP_WORDS * SPAN_STEPS <= 3072 ? SPAN_STEPS : 1, X_STRIDE = STAGE_STEPS * STEP_WORDS + 4;

#if __CUDA_ARCH__ < 700 || (__CUDA_ARCH__ < 800 && (TYPE_F32 || TYPE_BF16))
#include "sums_plain.cuh"
static_assert(FORMAT == DOT_FORMAT);
#elif __CUDA_ARCH__ < 750
#include "sums_volta.cuh"
static_assert(FORMAT == (QUANTIZED ? INT8_AS_F16 : F16));
#else
#include "sums_mma.cuh"
static_assert(value_words(FORMAT) == GROUP_WORDS);
#endif

// A LIGHT kernel has so few sums that its steps can be unrolled, and that a third block fits a processor.
constexpr int UNROLLED = LIGHT ? SPAN_STEPS : 1, HALVES_UNROLLED = LIGHT ? 2 : 1;

// Branches that differ only in an index get merged, which puts the span on the stack.
DEVICE void keep_apart(int branch) {
  if (branch == 1) asm volatile("/* 1 */");
  if (branch == 2) asm volatile("/* 2 */");
  if (branch == 3) asm volatile("/* 3 */");
}

// Makes the span seem to change. Else the compiler unpacks much of it before the loop over its steps, and spills.
DEVICE void disguise(Span& span) {
#pragma unroll
  for (int c = 0; c < SPAN_CHUNKS; c++)
#pragma unroll
    for (int w = 0; w < (CHUNK_BYTES + 3) / 4; w++) asm volatile("" : "+r"(span.chunks[c].words[w]));
}

DEVICE void stage(u32* to, const u32* __restrict__ x, const i64* starts, int step) {
  constexpr int PIECES = STAGE_STEPS * STEP_WORDS / 4;
#pragma unroll 2
  for (int i = threadIdx.x; i < TOKENS * PIECES; i += THREADS) {
    u32* target = to + i / PIECES * X_STRIDE + i % PIECES * 4;
    const u32* source = x + starts[i / PIECES] + step * STEP_WORDS + i % PIECES * 4;
#if __CUDA_ARCH__ >= 800
    copy_async(target, source);
#else
    *(uint4*)target = *(const uint4*)source;
#endif
  }
}

KERNEL_WITH_ROOM(LIGHT ? 3 : 2)
gemm(float* out, i64 stride, i64 split_stride, const float* addend, i64 addend_stride, const u32* __restrict__ x,
     int tokens, const u8* weights, int rows, int columns, int splits, int batch_count, const int* __restrict__ batches,
     const int* __restrict__ order, int pairs_per_input) {
  __shared__ __align__(16) u32 staged[2][TOKENS * X_STRIDE];
  __shared__ __align__(16) u32 scratch[WARPS][Sums::SCRATCH_WORDS];
  __shared__ i64 starts[TOKENS];
  __shared__ int targets[TOKENS];

  // Batches vary fastest, so that blocks running together share their weights through the L2 cache.
  const int tiles = (rows + 31) / 32, bands = (tiles + WARPS - 1) / WARPS;
  const int batch = blockIdx.x % batch_count, split = blockIdx.x / batch_count / bands;
  const int tile_index = blockIdx.x / batch_count % bands * WARPS + uniform_warp_id();
  const int start = spans_in(columns) * split / splits, stop = spans_in(columns) * (split + 1) / splits;
  const int stop_step = min(stop * SPAN_STEPS, (columns + 63) / 64);

  let_next_kernel_start();
  if (batches) wait_for_earlier_kernels();
  const int first = batches ? batches[3 * batch + 1] : batch * TOKENS;
  const int count = batches ? batches[3 * batch + 2] : min(tokens - first, TOKENS);
  if (count == 0) return;
  // Warps past the last tile, like tokens past the last, repeat it and write nothing.
  const Tile tile(weights, (batches ? (i64)batches[3 * batch] * tiles : 0) + min(tile_index, tiles - 1), columns);
  if (start < stop) tile.prefetch_span(start);
  if (threadIdx.x < TOKENS) {
    const int place = first + min((int)threadIdx.x, count - 1), target = batches ? order[place] : place;
    targets[threadIdx.x] = target;
    starts[threadIdx.x] = (i64)(target / pairs_per_input) * (padded_width(columns) / 64) * STEP_WORDS;
  }
  copy_grid_to_shared();
  __syncthreads();
  wait_for_earlier_kernels();

  stage(staged[start * SPAN_STEPS / STAGE_STEPS % 2], x, starts, start * SPAN_STEPS);
  Sums sums;
#pragma unroll 1
  for (int place = start; place < stop; place++) {
    Span span = tile.span(place, lane_id());
    if (place + 1 < stop) tile.prefetch_span(place + 1);
#pragma unroll UNROLLED
    for (int s = 0; s < SPAN_STEPS; s++) {
      const int step = place * SPAN_STEPS + s, buffer = step / STAGE_STEPS % 2;
      if (step >= stop_step) break;
      if (s % STAGE_STEPS == 0) {
#if __CUDA_ARCH__ >= 800
        wait_for_copies();
#endif
        __syncthreads();
        if (step + STAGE_STEPS < stop_step) stage(staged[1 - buffer], x, starts, step + STAGE_STEPS);
      }
      if (!LIGHT) disguise(span);
      Group groups[2];
#pragma unroll
      for (int known = 0; known < SPAN_STEPS; known++)
        if (known == s) {
          FOR_EACH_HALF(h) groups[h] = group_of(span, 2 * known + h);
          keep_apart(known);
        }
      // Unrolled, the two groups' loads would be mixed, and spill if there are many tokens.
#pragma unroll HALVES_UNROLLED
      for (int h = 0; h < 2; h++) {
        sums.add(groups[0], staged[buffer] + s % STAGE_STEPS * STEP_WORDS + h * X_BLOCK_WORDS, scratch[warp_id()]);
        groups[0] = groups[1];
      }
    }
  }

  // In two passes, since a load cannot be moved above a store.
  const auto each = [&](auto visit) {
    sums.each([&](int within, int token, float& sum) {
      if (32 * tile_index + within < rows && token < count) visit((i64)targets[token], 32 * tile_index + within, sum);
    });
  };
  if (addend) each([&](i64 target, int row, float& sum) { sum += addend[target * addend_stride + row]; });
  each([&](i64 target, int row, float& sum) { out[split * split_stride + target * stride + row] = sum; });
}
