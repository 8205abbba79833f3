// out[t] = weights @ x[t] + addend[t], for up to TOKENS tokens: the matmul of decoding.
//
// Threads  One block to each (pair, split, tile). A lane keeps one row, so it needs no shuffles, and the
//          activations are the same for the whole warp. Warps take the split's chunks in turn, and shared
//          memory joins their sums in a fixed order.
// Splits   With more than one, split s writes to out + s * split_stride, for reduce.cu to add up.
// Experts  If `experts` is given, pair p multiplies x[p / pairs_per_input] by matrix experts[p] into out[p].
// Why      Each weight is read once, so memory sets the speed: a thread has a whole chunk's loads in flight.
#include "dot.cuh"

KERNEL_WITH_ROOM(TOKENS <= 2 ? 2 : 1)
gemv(float* __restrict__ out, i64 stride, i64 split_stride, const float* __restrict__ addend, i64 addend_stride,
     const u32* __restrict__ x, int tokens, const u8* __restrict__ weights, int rows, int columns, int splits,
     const int* __restrict__ experts, int pairs_per_input) {
  start_kernel();
  __shared__ float parts[TOKENS][WARPS][32];
  constexpr int CHUNK_RECORD_WORDS = CHUNK_GROUPS * record_words(DOT_FORMAT);
  constexpr int CHUNKS_IN_FLIGHT = TOKENS > 1 || CHUNK_GROUPS > 2 || !QUANTIZED ? 1 : CHUNK_BYTES <= 48 ? 4 : 2;
  // The assembler loads all of a loop body's activations at once, and spills. It moves no load over a branch.
  constexpr bool BRANCH_PER_GROUP = TOKENS > 1 || CHUNK_BYTES >= 256, BRANCH_PER_TOKEN = TOKENS > 1 && !QUANTIZED;
  const int tiles = (rows + 31) / 32, chunks = (columns + CHUNK_VALUES - 1) / CHUNK_VALUES, lane = lane_id();
  const int tile = blockIdx.x % tiles, split = blockIdx.x / tiles % splits, pair = blockIdx.x / tiles / splits;
  const i64 first_chunk = ((experts ? (i64)experts[pair] * tiles : 0) + tile) * chunks;
  const int row_words = padded_width(columns) / 32 * record_words(DOT_FORMAT), stop = (i64)chunks * (split + 1) / splits;
  x += (i64)(pair / pairs_per_input) * row_words;

  float sums[TOKENS] = {};
#pragma unroll CHUNKS_IN_FLIGHT
  for (int c = (i64)chunks * split / splits + warp_id(); c < stop; c += WARPS) {
    const Chunk chunk(weights, first_chunk + c, lane);
#pragma unroll
    for (int g = 0; g < CHUNK_GROUPS; g++) {
      if (BRANCH_PER_GROUP && g > 0 && c * CHUNK_VALUES + 32 * g >= columns) break;
      const Group group = group_of(chunk, g);
#pragma unroll
      for (int t = 0; t < TOKENS; t++) {
        if (BRANCH_PER_TOKEN && t >= tokens) break;
        const u32* records = x + (TOKENS == 1 ? 0 : min(t, tokens - 1) * row_words) + c * CHUNK_RECORD_WORDS;
        sums[t] = add_dot(sums[t], group, records + g * record_words(DOT_FORMAT));
      }
    }
  }

#pragma unroll
  for (int t = 0; t < TOKENS; t++) parts[t][warp_id()][lane] = sums[t];
  __syncthreads();
  const int row = 32 * tile + lane;
  for (int t = warp_id(); t < tokens && row < rows; t += WARPS) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < WARPS; warp++) sum += parts[t][warp][lane];
    out[split * split_stride + (pair + t) * stride + row] = addend ? sum + addend[t * addend_stride + row] : sum;
  }
}
