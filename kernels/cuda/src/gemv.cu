// out[t] = scale * weights @ prepared(x[t]) + addend[t], for up to TOKENS tokens: the matmul of decoding.
//
// Threads  One block, of up to THREADS, to each (pair, split, tile). A lane keeps one row, so it needs no
//          shuffles. Warps take the split's spans in turn, and shared memory joins their sums in a fixed order.
// Input    A warp brings its own span into shared memory, while its weights are on their way. For a quantized type an
//          earlier kernel has made the blocks of quantized.cuh, once for all tiles.
// Fusing   Given floats, each block converts them itself, and can save a launch by doing a norm or a gate too. A norm's
//          factor waits until the end, since rounding does not depend on it; that needs the whole row, so a single split.
// Splits   With more than one, split s writes to out + s * split_stride, for reduce.cu to add up.
// Experts  If `experts` is given, pair p multiplies x[p / pairs_per_input] by matrix experts[p] into out[p].
// Start    Each warp loads its first span, and asks L2 for its second, before the kernel before has ended.
#define GRID_IN_SHARED
#include "activation.cuh"
#include "dot.cuh"

// The same order as PREPARATIONS in gemv.py. `other` has the norm's gain, or the gate.
enum Preparation { AS_IT_IS, NORM, SILU_GATE, GELU_GATE, COPY };

constexpr int LANE_VALUES = SPAN_VALUES / 32, X_BLOCK_WORDS = x_block_words(DOT_FORMAT);

// Rows of a quantized type are whole groups, so a lane is then inside the row or outside it.
DEVICE void read_lane(float (&values)[LANE_VALUES], const float* start, int left, bool is_aligned) {
  if (QUANTIZED && is_aligned) return load_floats<LANE_VALUES>(values, start);
#pragma unroll
  for (int i = 0; i < LANE_VALUES; i++)
    if (QUANTIZED || i < left) values[i] = start[i];
}

// Gives this lane's sum of squares.
DEVICE float prepare(u32* quantized, const float* x, const float* other, int preparation, int first, int columns, bool is_aligned) {
  if (QUANTIZED && preparation == COPY) {
    if (4 * lane_id() < SPAN_GROUPS * X_BLOCK_WORDS)
      ((uint4*)quantized)[lane_id()] = ((const uint4*)(x + first / 32 * X_BLOCK_WORDS))[lane_id()];
    return 0;
  }
  const int column = first + LANE_VALUES * lane_id();
  float values[LANE_VALUES] = {}, others[LANE_VALUES] = {}, squares = 0;
  if (column < columns) {
    read_lane(values, x + column, columns - column, is_aligned);
    if (preparation != AS_IT_IS) read_lane(others, other + column, columns - column, is_aligned);
  }
  if (preparation == NORM) {
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) squares = fmaf(values[i], values[i], squares), values[i] *= others[i];
  } else if (preparation != AS_IT_IS) {
#pragma unroll
    for (int i = 0; i < LANE_VALUES; i++) values[i] *= activated(others[i], preparation == GELU_GATE);
  }
  u32* x_block = quantized + LANE_VALUES * lane_id() / 32 * X_BLOCK_WORDS;
  if constexpr (QUANTIZED) write_x_block(x_block, INT8, values);
  else store_floats<LANE_VALUES>((float*)x_block + LANE_VALUES * lane_id() % 32, values);
  return squares;
}

KERNEL_WITH_ROOM(1)
gemv(float* out, i64 stride, i64 split_stride, const float* addend, i64 addend_stride, const float* x, i64 x_stride,
     int preparation, const float* other, i64 other_stride, float epsilon, float scale, int tokens, const u8* weights,
     int rows, int columns, int splits, const int* experts, int pairs_per_input) {
  __shared__ __align__(16) u32 all_quantized[WARPS][TOKENS][SPAN_GROUPS * X_BLOCK_WORDS];
  __shared__ float parts[TOKENS][WARPS][32], all_squares[TOKENS][WARPS];
  const int warps = blockDim.x / 32, warp = uniform_warp_id(), lane = lane_id();
  auto& quantized = all_quantized[warp];
  const u32 tiles = (rows + 31) / 32, spans = spans_in(columns);
  const int tile_index = blockIdx.x % tiles, split = blockIdx.x / tiles % splits, pair = blockIdx.x / tiles / splits;
  const int stop = spans * (split + 1) / splits, input = pair / pairs_per_input;
  int place = spans * split / splits + warp;
  x += input * x_stride, other += input * other_stride;
  const bool is_aligned = ((u64)x | (u64)other | (TOKENS > 1 ? 4 * (x_stride | other_stride) : 0)) % 16 == 0;

  let_next_kernel_start();
  if (experts) wait_for_earlier_kernels();
  const Tile tile(weights, (experts ? (i64)experts[pair] * tiles : 0) + tile_index, columns);
  Span loaded;
  if (place < stop) loaded = tile.span(place, lane);
  if (place + warps < stop) tile.prefetch_span(place + warps);
  copy_grid_to_shared();
  wait_for_earlier_kernels();

  const int own_row = 32 * tile_index + lane;
  const auto addend_of = [&](int t) { return addend && t < tokens && own_row < rows ? addend[t * addend_stride + own_row] : 0; };
  const float first_addend = addend_of(warp);  // asked for now, since at the end nothing would hide its latency
  float sums[TOKENS] = {}, squares[TOKENS] = {};
#pragma unroll 1
  while (place < stop) {
#pragma unroll
    for (int t = 0; t < TOKENS; t++) {
      const i64 row = TOKENS == 1 ? 0 : min(t, tokens - 1);  // those past the last repeat it, and write nothing
      squares[t] += prepare(quantized[t], x + row * x_stride, other + row * other_stride, preparation, place * SPAN_VALUES,
                            columns, is_aligned);
    }
    __syncwarp();
#pragma unroll
    for (int g = 0; g < SPAN_GROUPS; g++) {
      // The assembler loads all of a loop body's activations at once, and spills. It moves no load over a branch.
      if (TOKENS > 1 && g > 0 && place * SPAN_VALUES + 32 * g >= columns) break;
      const Group group = group_of(loaded, g);
#pragma unroll
      for (int t = 0; t < TOKENS; t++) {
        if (TOKENS > 1 && !QUANTIZED && t >= tokens) break;
        sums[t] = add_dot(sums[t], group, quantized[t] + g * X_BLOCK_WORDS);
      }
    }
    __syncwarp();
    if ((place += warps) >= stop) break;
    loaded = tile.span(place, lane);
  }

#pragma unroll
  for (int t = 0; t < TOKENS; t++) {
    parts[t][warp][lane] = sums[t];
    if (preparation == NORM) squares[t] = warp_sum(squares[t]);
    if (lane == 0) all_squares[t][warp] = squares[t];
  }
  __syncthreads();
#pragma unroll 1
  for (int t = warp; t < tokens; t += warps) {
    float sum = 0, square_sum = 0;
#pragma unroll 4
    for (int from = 0; from < warps; from++) sum += parts[t][from][lane], square_sum += all_squares[t][from];
    if (preparation == NORM) sum *= rms_scale(__fdividef(square_sum, columns), epsilon);
    if (own_row < rows)
      out[split * split_stride + (pair + t) * stride + own_row] = fmaf(sum, scale, t < warps ? first_addend : addend_of(t));
  }
}
