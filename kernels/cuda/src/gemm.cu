// out[t] = weights @ x[t] + addend[t], for any number of tokens, unpacking the weights on the way.
//
// Threads  One block to each (split, WARPS tiles, batch of TOKENS tokens); each warp keeps one tile's sums.
// Steps    A step is 64 columns. The batch's records for the next step are copied to shared memory while this
//          one is multiplied. Each lane unpacks its row's two groups, which `Sums` multiplies by the best
//          means that the card has. The host chooses FORMAT to match.
// Splits   With more than one, split s writes to out + s * split_stride, for reduce.cu to add up.
// Experts  If `batches` is given, each is (expert, first, count) in `order`, from group_pairs.cu. Pair p
//          multiplies x[p / pairs_per_input] by its expert's matrix into out[p].
#include "records.cuh"
#include "weights.cuh"

constexpr int RECORD_WORDS = record_words(FORMAT), X_STRIDE = 2 * RECORD_WORDS + 4;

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

DEVICE void stage(u32* to, const u32* __restrict__ x, const i64* starts, int step) {
  constexpr int PIECES = 2 * RECORD_WORDS / 4;
#pragma unroll 2
  for (int i = threadIdx.x; i < TOKENS * PIECES; i += THREADS) {
    u32* target = to + i / PIECES * X_STRIDE + i % PIECES * 4;
    const u32* source = x + starts[i / PIECES] + step * (2 * RECORD_WORDS) + i % PIECES * 4;
#if __CUDA_ARCH__ >= 800
    copy_async(target, source);
#else
    *(uint4*)target = *(const uint4*)source;
#endif
  }
}

KERNEL gemm(float* __restrict__ out, i64 stride, i64 split_stride, const float* __restrict__ addend, i64 addend_stride,
            const u32* __restrict__ x, int tokens, const u8* __restrict__ weights, int rows, int columns, int splits,
            int batch_count, const int* __restrict__ batches, const int* __restrict__ order, int pairs_per_input) {
  start_kernel();
  __shared__ __align__(16) u32 staged[2][TOKENS * X_STRIDE];
  __shared__ __align__(16) u32 scratch[WARPS][Sums::SCRATCH_WORDS];
  __shared__ i64 starts[TOKENS];
  __shared__ int targets[TOKENS];
  constexpr int CHUNK_STEPS = CHUNK_GROUPS / 2;

  const int chunks = (columns + CHUNK_VALUES - 1) / CHUNK_VALUES;
  // Batches vary fastest, so that blocks running together share their weights through the L2 cache.
  const int tiles = (rows + 31) / 32, bands = (tiles + WARPS - 1) / WARPS, steps = chunks * CHUNK_STEPS;
  const int batch = blockIdx.x % batch_count, split = blockIdx.x / batch_count / bands;
  const int tile = blockIdx.x / batch_count % bands * WARPS + warp_id();
  const int first = batches ? batches[3 * batch + 1] : batch * TOKENS;
  const int count = batches ? batches[3 * batch + 2] : min(tokens - first, TOKENS);
  if (count == 0) return;
  // Warps past the last tile, like tokens past the last, repeat it and write nothing.
  const i64 first_chunk = ((batches ? (i64)batches[3 * batch] * tiles : 0) + min(tile, tiles - 1)) * chunks;
  if (threadIdx.x < TOKENS) {
    const int place = first + min((int)threadIdx.x, count - 1), target = batches ? order[place] : place;
    targets[threadIdx.x] = target;
    starts[threadIdx.x] = (i64)(target / pairs_per_input) * (padded_width(columns) / 64) * (2 * RECORD_WORDS);
  }
  __syncthreads();

  const int start = (i64)steps * split / splits, stop = (i64)steps * (split + 1) / splits;
  stage(staged[start % 2], x, starts, start);
  Sums sums;
#pragma unroll 1
  for (int step = start; step < stop; step++) {
    Group groups[2];
#pragma unroll
    for (int s = 0; s < CHUNK_STEPS; s++)
      // Branches that differ only in an index get merged, which puts a tiny chunk on the stack: so overwrite.
      if (s == step % CHUNK_STEPS || (CHUNK_BYTES < 32 && s == 0)) {
        const Chunk chunk(weights, first_chunk + step / CHUNK_STEPS, lane_id());
        FOR_EACH_HALF(h) groups[h] = group_of(chunk, 2 * s + h);
      }
#if __CUDA_ARCH__ >= 800
    wait_for_copies();
#endif
    __syncthreads();
    if (step + 1 < stop) stage(staged[(step + 1) % 2], x, starts, step + 1);
    // Unrolled, the two groups' loads would be mixed, and spill.
#pragma unroll 1
    for (int h = 0; h < 2; h++) {
      sums.add(groups[0], staged[step % 2] + h * RECORD_WORDS, scratch[warp_id()]);
      groups[0] = groups[1];
    }
  }

  sums.each([&](int within, int token, float sum) {
    const int row = 32 * tile + within;
    if (row >= rows || token >= count) return;
    const int target = targets[token];
    out[split * split_stride + target * stride + row] = addend ? sum + addend[target * addend_stride + row] : sum;
  });
}
