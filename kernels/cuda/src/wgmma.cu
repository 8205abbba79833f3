// out[t] = weights @ x[t] + addend[t], for many tokens on capability 9.0, at the full rate of its tensor cores.
//
// Method   Those take no scale for each group of an int8 product, so both operands are rounded to bf16. That errs
//          less than int8 activations do, and has the range of float32.
// Threads  A block stays on its processor, and takes units of (split, 4 tiles, batch of TOKENS tokens) in turn.
//          Its first two warpgroups multiply 64 rows each. The others take turns to fill the stages: a thread
//          unpacks 64 weights of its row, and the copy engine brings the same columns of the batch's panel.
// Stages   form a ring in shared memory, each with a barrier for being full and one for being empty. Both operands
//          lie there as the panels of quantized.cuh do.
// Splits   With more than one, split s writes to out + s * split_stride, for reduce.cu to add up.
// GROUPED  The tokens are pairs with experts, in `batches` and `order` as for gemm.cu. A batch's rows are then
//          scattered over the panels, so the filling threads gather them while they unpack.
#define GRID_IN_SHARED
#include "ptx_hopper.cuh"
#include "quantized.cuh"
#include "weights.cuh"

constexpr int ROW_BYTES = SWIZZLED_ROW_BYTES, WEIGHT_BYTES = 128 * ROW_BYTES, STAGE_BYTES = WEIGHT_BYTES + TOKENS * ROW_BYTES;
constexpr int STAGES = (DYNAMIC_SHARED - SWIZZLE_BYTES) / STAGE_BYTES;
constexpr int MULTIPLYING_WARPS = 8, FILLERS = THREADS / 128 - 2, SPAN_STEPS = SPAN_GROUPS / 2;
static_assert(SPAN_STEPS % FILLERS == 0 && STAGES % FILLERS == 0, "a stage must always have the same filler");

struct Problem {
  int tokens, rows, columns, splits, batch_count;
  const int *batches, *order;
  int pairs_per_input;

  METHOD int bands() const { return (rows + 127) / 128; }
  METHOD int units() const { return batch_count * bands() * splits; }

  // They come last, and would leave some blocks with less work than others.
  METHOD void drop_empty_batches() {
    for (int filled = 0; filled < batch_count;) {
      const int middle = (filled + batch_count) / 2;
      if (batches[3 * middle + 2]) filled = middle + 1;
      else batch_count = middle;
    }
  }
};

// Batches vary fastest, so that blocks running together share their weights through the L2 cache.
struct Unit {
  int expert, first_token, count, first_row, split, start, stop;

  METHOD Unit(Problem problem, int index) {
    const int batch = index % problem.batch_count;
    expert = GROUPED ? problem.batches[3 * batch] : 0;
    first_token = GROUPED ? problem.batches[3 * batch + 1] : batch * TOKENS;
    count = GROUPED ? problem.batches[3 * batch + 2] : min(problem.tokens - first_token, TOKENS);
    first_row = index / problem.batch_count % problem.bands() * 128;
    split = index / problem.batch_count / problem.bands();
    start = spans_in(problem.columns) * split / problem.splits;
    stop = spans_in(problem.columns) * (split + 1) / problem.splits;
  }
};

// Where a token's first 64 columns lie, in rows of the panels.
DEVICE u32 panel_row(Problem problem, u32 token) {
  return token / PANEL_ROWS * (padded_width(problem.columns) / 64) * PANEL_ROWS + token % PANEL_ROWS;
}

// A filling thread's share of a batch of pairs: one piece of every 16th.
struct Gather {
  u32 pieces[TOKENS / 16];

  METHOD void find(Problem problem, Unit unit) {
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++) {
      const int place = min(16 * i + (int)threadIdx.x % 128 / 8, unit.count - 1);
      const u32 token = (u32)problem.order[unit.first_token + place] / problem.pairs_per_input;
      pieces[i] = 8 * panel_row(problem, token) + (threadIdx.x ^ token) % 8;
    }
  }

  METHOD void start(u8* stage, const u8* panel, int count) const {
    const int first = threadIdx.x % 128 / 8;
    stage += first * ROW_BYTES + (threadIdx.x ^ first) % 8 * 16;
#pragma unroll
    for (int i = 0; i < TOKENS / 16; i++)
      if (16 * i + first < count) copy_async(stage + 16 * i * ROW_BYTES, (const uint4*)panel + pieces[i]);
  }
};

struct Ring {
  u8* stages;
  Barrier *full, *empty;
  int index;
  u32 lap;

  METHOD u8* stage() const { return stages + index * STAGE_BYTES; }

  METHOD void advance(int count) {
    if ((index += count) >= STAGES) index -= STAGES, lap ^= 1;
  }
};

template <int FILLER> DEVICE void fill(Ring ring, Problem problem, const u8* x, const u8* weights) {
  const int row = threadIdx.x % 128, tiles = (problem.rows + 31) / 32;
  ring.advance(FILLER);
  for (int index = blockIdx.x; index < problem.units(); index += gridDim.x) {
    const Unit unit(problem, index);
    // Warps past the last tile repeat it. Tokens past the last get whatever the stage held. Neither is written.
    const Tile tile(weights, (i64)unit.expert * tiles + min(unit.first_row / 32 + uniform_warp_id() % 4, tiles - 1), problem.columns);
    const u8* panels = GROUPED ? x : x + (i64)panel_row(problem, unit.first_token) * ROW_BYTES;
    Gather gather;
    if (GROUPED) gather.find(problem, unit);
    Span next = tile.span(unit.start, lane_id());
    if (FILLER == 0 && unit.start + 1 < unit.stop) tile.prefetch_span(unit.start + 1);
    wait_for_earlier_kernels();
#pragma unroll 1
    for (int place = unit.start; place < unit.stop; place++) {
      const Span span = next;
      if (FILLER == 0 && place + 2 < unit.stop) tile.prefetch_span(place + 2);
#pragma unroll
      for (int s = FILLER; s < SPAN_STEPS; s += FILLERS) {
        barrier_wait(ring.empty + ring.index, ring.lap ^ 1);
        const u8* panel = panels + (i64)(place * SPAN_STEPS + s) * (PANEL_ROWS * ROW_BYTES);
        if (GROUPED) gather.start(ring.stage() + WEIGHT_BYTES, panel, unit.count);
        else if (row == 0) arrive_and_copy(ring.full + ring.index, ring.stage() + WEIGHT_BYTES, panel, unit.count * ROW_BYTES);
        FOR_EACH_HALF(h) {
          const Group group = group_of(span, 2 * s + h);
#pragma unroll
          for (int piece = 0; piece < 4; piece++) {
            float values[8];
#pragma unroll
            for (int i = 0; i < 8; i++) values[i] = weight_of(group, 8 * piece + i);
            store_16_bits<8>(ring.stage() + row * ROW_BYTES + ((4 * h + piece) ^ row % 8) * 16, values, true);
          }
        }
        if (GROUPED) wait_for_copies();
        publish_shared();
        __syncwarp();
        if (lane_id() == 0) barrier_arrive(ring.full + ring.index);
        ring.advance(FILLERS);
      }
      next = tile.span(min(place + 1, unit.stop - 1), lane_id());
    }
  }
}

DEVICE void multiply(Ring ring, Problem problem, float* out, i64 stride, i64 split_stride, const float* addend, i64 addend_stride) {
  wait_for_earlier_kernels();
  for (int index = blockIdx.x; index < problem.units(); index += gridDim.x) {
    const Unit unit(problem, index);
    float sums[TOKENS / 2] = {};
    Barrier* last_read = nullptr;
#pragma unroll 1
    for (int step = unit.start * SPAN_STEPS; step < unit.stop * SPAN_STEPS; step++) {
      const u64 a = descriptor(ring.stage() + warp_id() / 4 * (64 * ROW_BYTES)), b = descriptor(ring.stage() + WEIGHT_BYTES);
      barrier_wait(ring.full + ring.index, ring.lap);
      wgmma_begin(sums);
#pragma unroll
      for (int k = 0; k < 4; k++) wgmma_bf16(sums, a + 2 * k, b + 2 * k);
      wgmma_commit();
      wgmma_wait<1>(sums);
      if (last_read && lane_id() == 0) barrier_arrive(last_read);
      last_read = ring.empty + ring.index;
      ring.advance(1);
    }
    wgmma_wait<0>(sums);
    if (lane_id() == 0) barrier_arrive(last_read);

    // In two passes, since a load cannot be moved above a store.
    const int row = unit.first_row + 16 * warp_id() + lane_id() / 4;
    const auto each = [&](auto* start, i64 pitch, auto visit) {
#pragma unroll
      for (int n = 0; n < TOKENS / 4; n++) {
        const int place = n / 2 * 8 + lane_id() % 4 * 2 + n % 2;
        if (place >= unit.count) continue;
        auto* own = start + (GROUPED ? problem.order[unit.first_token + place] : unit.first_token + place) * pitch + row;
        FOR_EACH_HALF(h) if (row + 8 * h < problem.rows) visit(own[8 * h], sums[n / 2 * 4 + 2 * h + n % 2]);
      }
    };
    if (!GROUPED && addend) each(addend, addend_stride, [](const float& added, float& sum) { sum += added; });
    each(out + unit.split * split_stride, stride, [](float& result, float sum) { result = sum; });
  }
}

KERNEL_WITH_ROOM(1)
wgmma(float* out, i64 stride, i64 split_stride, const float* addend, i64 addend_stride, const u8* x, int tokens,
      const u8* weights, int rows, int columns, int splits, int batch_count, const int* batches, const int* order,
      int pairs_per_input) {
  __shared__ Barrier full[STAGES], empty[STAGES];
  let_next_kernel_start();
  if (threadIdx.x < STAGES) barrier_init(full + threadIdx.x, 4 + !GROUPED), barrier_init(empty + threadIdx.x, MULTIPLYING_WARPS);
  publish_shared();
  copy_grid_to_shared();
  __syncthreads();
  const Ring ring{aligned_dynamic_shared(), full, empty, 0, 0};
  Problem problem{tokens, rows, columns, splits, batch_count, batches, order, pairs_per_input};
  if (GROUPED) wait_for_earlier_kernels(), problem.drop_empty_batches();
  const int warpgroup = uniform_warp_id() / 4;
  if (warpgroup < 2) multiply(ring, problem, out, stride, split_stride, addend, addend_stride);
  else if (warpgroup == 2) fill<0>(ring, problem, x, weights);
  else if constexpr (FILLERS > 1) fill<1>(ring, problem, x, weights);
}
