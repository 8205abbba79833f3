// Convolves each channel along time: out[t] = bias + sum of kernel[j] * x[t - TAPS + 1 + j], then SiLU if asked.
//
// Kernel   [channel][tap]. With a DILATION, it holds only the taps that are not zero.
// State    [slot][TAPS - 1][channel]: the last inputs, the oldest first.
// Threads  One to a channel, so every access of a warp is 128 adjacent bytes.
// Blocks   [chain, then tile][THREADS channels]. A chain's block computes its first TAPS rows, and alone touches
//          the state. Later rows need only x, so tiles of TILE rows take them side by side. Decoding has no tiles.
// Oracle   causal_conv in reference/recurrent.py.
#include "activation.cuh"
#include "state_runs.cuh"

KERNEL causal_conv(float* out, i64 out_stride, float* state, const Chain* chains, const RowPlace* places, int chain_count, int rows,
                   const float* x, i64 x_stride, const float* kernel, const float* bias, int width, int silu) {
  let_next_kernel_start();
  const u32 blocks_across = (width + THREADS - 1) / THREADS;
  const int unit = blockIdx.x / blocks_across, channel = blockIdx.x % blocks_across * THREADS + threadIdx.x;
  if (channel >= width) return wait_for_earlier_kernels();
  x += channel, out += channel, state += channel;
  float weights[TAPS];
#pragma unroll
  for (int j = 0; j < TAPS; j++) weights[j] = j % DILATION ? 0 : kernel[channel * (TAPS / DILATION + (DILATION > 1)) + j / DILATION];
  const float offset = bias ? bias[channel] : 0;

  const auto write_row = [&](int row, const float* window) {
    float sum = offset;
#pragma unroll
    for (int j = 0; j < TAPS; j++) sum = fmaf(weights[j], window[j], sum);
    out[row * out_stride] = silu ? activated(sum, false) : sum;
  };
  const auto kept = [&](i64 slot, int j) -> float& { return state[(slot * (TAPS - 1) + j) * width]; };
  const auto save = [&](int slot, const float* window) {
#pragma unroll
    for (int j = 1; j < TAPS; j++) kept(slot, j - 1) = window[j];
  };

  if (unit >= chain_count) {
    const int first = (unit - chain_count) * TILE;
    u32 wanted = 0;
#pragma unroll
    for (int i = 0; i < TILE; i++) wanted |= (u32)(first + i < rows && places[min(first + i, rows - 1)].depth >= TAPS) << i;
    wait_for_earlier_kernels();
    if (!wanted) return;
    float values[TAPS - 1 + TILE];
#pragma unroll
    for (int i = 0; i < TAPS - 1 + TILE; i++) values[i] = x[min(max(first - (TAPS - 1) + i, 0), rows - 1) * x_stride];
#pragma unroll
    for (int i = 0; i < TILE; i++)
      if (wanted >> i & 1) write_row(first + i, values + i);
    return;
  }

  const Chain chain = chains[unit];
  float values[2 * TAPS - 1];
  int slots[TAPS];
#pragma unroll
  for (int j = 0; j < TAPS - 1; j++) values[j] = chain.source < 0 ? 0 : kept(chain.source, j);
#pragma unroll
  for (int i = 0; i < TAPS; i++) slots[i] = slot_to_write(places, min(chain.first + i, chain.end - 1));
  wait_for_earlier_kernels();
#pragma unroll
  for (int i = 0; i < TAPS; i++) values[TAPS - 1 + i] = x[min(chain.first + i, chain.end - 1) * x_stride];
#pragma unroll
  for (int i = 0; i < TAPS; i++) {
    if (chain.first + i >= chain.end) return;
    write_row(chain.first + i, values + i);
    if (slots[i] >= 0) save(slots[i], values + i);
  }
  for (int row = chain.first + TAPS; row < chain.end;) {
    const RowPlace run = places[row];
#pragma unroll
    for (int j = 1; j < TAPS; j++) values[j] = x[(run.last - (TAPS - 1) + j) * x_stride];
    save(run.target, values);
    row = run.last + 1;
  }
}
