// The scan that the gated delta rule and Mamba-2 share. For each token, a head's [keys][values] matrix M does
//   change = rate * (v - decay * k M), or rate * v where nothing is erased
//   M = decay * M + outer(k, change)
// and yields q M + skip * v. With BY_CHANNEL each row of M has its own decay, which is applied first.
//
// Blocks   [chain][head][slice of COLUMNS values]. Columns never meet, so 32 heads of 128 give one sequence 128 blocks.
// Threads  A team of LANES lanes holds two columns in registers, from a chain's first row to its last. Lane l has
//          keys 4 (l + LANES p) and the next three, for each of PIECES values of p. Two columns halve the reads of
//          k and q from shared memory; more would leave a large card short of warps.
// Tokens   come in chunks, one to each team, which normalizes its q and k and puts them in shared memory. The next
//          chunk is on its way into registers while this one is computed.
// State    [slot][head][slice][column of the two][piece][thread] of 16 bytes, padded with zeros. Decoding reads it
//          and writes it once, 512 adjacent bytes to a warp, and the read overlaps the kernel before.
// Why      A token must wait for the one before it, so what counts is the length of that path. The result is taken
//          as decay * q M + (q . k) change, from the old M: both products then share one round of shuffles.
// Oracle   delta_rule and mamba2 in reference/recurrent.py.
#pragma once
#include "state_runs.cuh"

constexpr int TEAMS = THREADS / LANES, COLUMNS = 2 * TEAMS, STAGED = (COLUMNS + LANES - 1) / LANES;

#define SCAN_PARAMETERS                                                                                                  \
  float *out, i64 out_stride, float *state, const Chain *chains, const RowPlace *places, const float *q, i64 q_stride,   \
      const float *k, i64 k_stride, const float *v, i64 v_stride, const float *rates, i64 rate_stride, int heads,        \
      int key_heads, int key_size, int value_size, int tiled
#define SCAN_ARGUMENTS \
  out, out_stride, state, chains, places, q, q_stride, k, k_stride, v, v_stride, rates, rate_stride, heads, key_heads, key_size, value_size, tiled

// The log of a head's decay is `logs[row][head]`, times `log_factors[head]` for Mamba-2.
template <bool IS_DELTA>
DEVICE void scan(SCAN_PARAMETERS, const float* logs, i64 log_stride, const float* log_factors, const float* skips, float epsilon) {
  let_next_kernel_start();
  __shared__ __align__(16) float queries[TEAMS][PIECES][LANES][4], keys[TEAMS][PIECES][LANES][4];
  __shared__ __align__(16) float values[TEAMS][STAGED * LANES];
  __shared__ __align__(16) float decays[BY_CHANNEL ? TEAMS : 1][BY_CHANNEL ? PIECES : 1][LANES][4];
  __shared__ float4 factors[TEAMS];  // decay, rate, q . k, and the bits of the slot to write

  const u32 slices = (value_size + COLUMNS - 1) / COLUMNS, units = heads * slices, unit = blockIdx.x % units;
  const int head = unit / slices, first_column = unit % slices * COLUMNS, columns = min(value_size - first_column, COLUMNS);
  const int key_head = tiled ? head % key_heads : head / (heads / key_heads);
  const int team = threadIdx.x / LANES, lane = threadIdx.x % LANES;
  const Chain chain = chains[blockIdx.x / units];
  q += key_head * key_size, k += key_head * key_size;
  v += head * value_size + first_column, out += head * value_size + first_column;
  const float log_factor = IS_DELTA ? 1 : log_factors[head], skip = IS_DELTA ? 0 : skips[head];

  const auto piece_in = [&](i64 slot, int piece) { return state + 4 * (((slot * units + unit) * 2 * PIECES + piece) * THREADS + threadIdx.x); };
  float m[2][PIECES][4] = {};
  if (chain.source >= 0) {
#pragma unroll
    for (int p = 0; p < 2 * PIECES; p++) load_floats<4>(m[p / PIECES][p % PIECES], piece_in(chain.source, p));
  }

  float next_q[PIECES][4] = {}, next_k[PIECES][4] = {}, next_logs[PIECES][4] = {}, next_v[STAGED] = {}, next_log = 0, next_rate = 0;
  RowPlace next_place = {};
  const auto fetch = [&](int row) {
    if (row >= chain.end) return;
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
      read_floats(q + row * q_stride, 4 * (lane + LANES * p), key_size, next_q[p]);
      read_floats(k + row * k_stride, 4 * (lane + LANES * p), key_size, next_k[p]);
      if (BY_CHANNEL) read_floats(logs + row * log_stride + head * key_size, 4 * (lane + LANES * p), key_size, next_logs[p]);
    }
#pragma unroll
    for (int i = 0; i < STAGED; i++) next_v[i] = lane + LANES * i < columns ? v[row * v_stride + lane + LANES * i] : 0;
    next_log = BY_CHANNEL ? 0 : logs[row * log_stride + head], next_rate = rates[row * rate_stride + head], next_place = places[row];
  };
  const auto stage = [&](int row) {
    float qq = 0, kk = 0, qk = 0, q_scale = 1, k_scale = 1;
#pragma unroll
    for (int n = 0; n < 4 * PIECES; n++) {
      const float query = next_q[n / 4][n % 4], key = next_k[n / 4][n % 4];
      qq = fmaf(query, query, qq), kk = fmaf(key, key, kk), qk = fmaf(query, key, qk);
    }
    if constexpr (IS_DELTA) {
      q_scale = rsqrtf(warp_sum(qq, LANES) + epsilon) * rsqrtf((float)key_size);
      k_scale = rsqrtf(warp_sum(kk, LANES) + epsilon);
    }
    qk = warp_sum(qk, LANES) * q_scale * k_scale;
#pragma unroll
    for (int p = 0; p < PIECES; p++) {
#pragma unroll
      for (int i = 0; i < 4; i++) next_q[p][i] *= q_scale, next_k[p][i] *= k_scale;
      store_floats<4>(queries[team][p][lane], next_q[p]), store_floats<4>(keys[team][p][lane], next_k[p]);
      if (BY_CHANNEL) {
#pragma unroll
        for (int i = 0; i < 4; i++) decays[team][p][lane][i] = expf(next_logs[p][i]);
      }
    }
#pragma unroll
    for (int i = 0; i < STAGED; i++) values[team][lane + LANES * i] = next_v[i];
    const int slot = next_place.last == row ? next_place.target : -1;
    if (lane == 0) factors[team] = make_float4(expf(next_log * log_factor), next_rate, qk, __int_as_float(slot));
  };

  wait_for_earlier_kernels();
  fetch(chain.first + team);
  for (int start = chain.first; start < chain.end; start += TEAMS) {
    const int count = min(chain.end - start, TEAMS);
    if (warp_id() * (32 / LANES) < count) stage(start + team);
    __syncthreads();
    fetch(start + TEAMS + team);
    for (int t = 0; t < count; t++) {
      const float4 token = factors[t];
      const float2 pair = *(const float2*)&values[t][2 * team];
      const float decay = token.x, given[2] = {pair.x, pair.y};
      float key[PIECES][4], query[4], km[2] = {}, qm[2] = {}, results[2];
#pragma unroll
      for (int p = 0; p < PIECES; p++) {
        load_floats<4>(key[p], keys[t][p][lane]), load_floats<4>(query, queries[t][p][lane]);
#pragma unroll
        for (int n = 0; n < 8; n++) {
          const int c = n % 2, i = n / 2;
          if (BY_CHANNEL) m[c][p][i] *= decays[t][p][lane][i];
          km[c] = fmaf(key[p][i], m[c][p][i], km[c]), qm[c] = fmaf(query[i], m[c][p][i], qm[c]);
        }
      }
      // Even lanes gather the first column's q M and odd lanes the second's, which halves its shuffles.
      float sum = (lane % 2 ? qm[1] : qm[0]) + __shfl_xor_sync(ALL_LANES, lane % 2 ? qm[0] : qm[1], 1);
#pragma unroll
      for (int step = 1; step < LANES; step *= 2) {
        if constexpr (IS_DELTA) km[0] += __shfl_xor_sync(ALL_LANES, km[0], step), km[1] += __shfl_xor_sync(ALL_LANES, km[1], step);
        if (step > 1) sum += __shfl_xor_sync(ALL_LANES, sum, step);
      }
#pragma unroll
      for (int c = 0; c < 2; c++) {
        const float change = token.y * (IS_DELTA ? fmaf(-decay, km[c], given[c]) : given[c]);
#pragma unroll
        for (int n = 0; n < 4 * PIECES; n++) m[c][n / 4][n % 4] = fmaf(key[n / 4][n % 4], change, decay * m[c][n / 4][n % 4]);
        results[c] = IS_DELTA ? token.z * change : fmaf(token.z, change, skip * given[c]);
      }
      if (lane < 2 && 2 * team + lane < columns) out[(start + t) * out_stride + 2 * team + lane] = fmaf(decay, sum, lane ? results[1] : results[0]);
      if (const int slot = __float_as_int(token.w); slot >= 0) {
#pragma unroll
        for (int p = 0; p < 2 * PIECES; p++) store_floats<4>(piece_in(slot, p), m[p / PIECES][p % PIECES]);
      }
    }
    __syncthreads();  // the next chunk takes this one's place
  }
}
