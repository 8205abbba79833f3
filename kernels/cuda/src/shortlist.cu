// Each row's best logits, after its edits, and a token drawn from those.
//
// Keys     A score's bits in the order of their values, and below them the id's complement. So all keys differ, ties
//          go to the lower id, and 0 is free to mean no token.
// Blocks   [row][part of POOL logits]. Each leaves its best keys in `partial`, and a row's last to finish merges them.
// Edits    round as NumPy does, so the scores have the host's bits.
// Draw     is in float32, where the host's is in float64. It is certain only if no comparison came within MARGIN.
// Answer   State, token, total, `count` ids in rising order, and their scores. `tokens` gets the token too.
// Oracle   shortlist_of in reference/shortlists.py.
#include "common.cuh"

constexpr int EACH = POOL / THREADS;
constexpr float MARGIN = 1e-4f;  // of a total. Adding 256 weights is off by 1.5e-5 at most
enum State { NOT_FINITE, UNCERTAIN, CERTAIN };

struct Request {
  int count, width, first_edit, end_edit, answer, unused;
  float top_p, least_gap, temperature, uniform;  // a temperature of 0 asks for no draw
};

struct Edit {
  int id;
  float bias, loss, penalty;
  double dry;
};

DEVICE u64 key_of(float score, int id) {
  const u32 bits = __float_as_uint(score == 0 ? 0.0f : score);  // -0 ties with 0
  return (u64)(bits >> 31 ? ~bits : bits | 0x80000000u) << 32 | ~(u32)id;
}

DEVICE float score_of(u64 key) { return __uint_as_float(key >> 63 ? (u32)(key >> 32) & 0x7fffffffu : ~(u32)(key >> 32)); }
DEVICE int id_of(u64 key) { return ~(u32)key; }

DEVICE int rank_of(u64 key, const u64* keys, int count) {
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; i++) rank += keys[i] > key;
  return rank;
}

// Sorts the pool's `count` largest keys into `best`, and leaves each thread's share of the pool in `own`. The threads'
// maxima are keys too, so `count` keys reach the count-th of those, and seldom many more.
DEVICE void keep_best(u64* pool, u64* best, int count, u64 (&own)[EACH]) {
  __shared__ u64 least;
  __shared__ int found;
  u64 largest = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; i++) own[i] = pool[i * THREADS + threadIdx.x], largest = own[i] > largest ? own[i] : largest;
  best[threadIdx.x] = largest;
  if (threadIdx.x == 0) least = 1, found = 0;
  __syncthreads();
  if (largest && rank_of(largest, best, THREADS) == count - 1) least = largest;
  __syncthreads();
  best[threadIdx.x] = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (own[i] >= least) pool[atomicAdd(&found, 1)] = own[i];
  __syncthreads();
  for (int i = threadIdx.x; i < found; i += THREADS)
    if (const int rank = rank_of(pool[i], pool, found); rank < count) best[rank] = pool[i];
  __syncthreads();
}

// The first place at which the weights' running sum reaches this share of their total, or else the last.
DEVICE int place_of(const float* weights, int count, float share, bool& is_certain) {
  float total = 0, sum = 0;
  for (int i = 0; i < count; i++) total += weights[i];
  for (int i = 0; i < count - 1; i++) {
    sum += weights[i];
    is_certain &= fabsf(sum - share * total) > MARGIN * total;
    if (sum >= share * total) return i;
  }
  return count - 1;
}

KERNEL shortlist(int* answers, int* tokens, u64* partial, int* arrivals, const float* logits, i64 stride, int columns,
                 const Request* requests, const Edit* edits, int parts, int most) {
  start_kernel();
  __shared__ u64 pool[POOL], best[THREADS];
  __shared__ float weights[THREADS], tempered[THREADS];
  __shared__ int is_broken, arrived;
  const int row = blockIdx.x / parts, part = blockIdx.x % parts, first = part * POOL, thread = threadIdx.x;
  const Request request = requests[row];
  const int count = request.count, size = most + 1;  // a part's keys, and then its sum of weights and `is_broken`
  if (!count) return;
  logits += row * stride, partial += (i64)row * parts * size;

  if (thread == 0) is_broken = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < EACH; i++) {
    const int id = first + i * THREADS + thread;
    const float logit = id < columns ? logits[id] : 0;
    if ((__float_as_uint(logit) & 0x7f800000u) == 0x7f800000u) is_broken = 1;
    pool[id - first] = id < request.width ? key_of(logit, id) : 0;
  }
  __syncthreads();
  for (int i = request.first_edit + thread; i < request.end_edit; i += THREADS) {
    const Edit edit = edits[i];
    if ((u32)(edit.id - first) >= POOL) continue;
    const float shifted = __fadd_rn(__fadd_rn(logits[edit.id], edit.bias), -edit.loss);
    const float penalized = shifted > 0 ? shifted / edit.penalty : __fmul_rn(shifted, edit.penalty);
    pool[edit.id - first] = key_of((float)(penalized - edit.dry), edit.id);
  }
  u64 own[EACH];
  keep_best(pool, best, count, own);

  float sum = 0;
#pragma unroll
  for (int i = 0; i < EACH; i++)
    if (own[i] && score_of(own[i]) > minus_infinity()) sum += expf(score_of(own[i]) - score_of(best[0]));
  sum = warp_sum(sum);
  if (lane_id() == 0) weights[warp_id()] = sum;
  if (thread < count) partial[part * size + thread] = best[thread], __threadfence();
  __syncthreads();
  if (thread == 0) {
    for (int warp = 1; warp < WARPS; warp++) sum += weights[warp];
    partial[part * size + most] = (u64)is_broken << 32 | __float_as_uint(sum);
    __threadfence();
    arrived = atomicAdd(arrivals + row, 1) + 1;
    __threadfence();
  }
  __syncthreads();
  if (arrived < parts) return;

  const volatile u64* all = partial;  // which other processors wrote
  for (int done = 0; done < parts * count; done += POOL - count) {  // the best so far stay in the pool
    for (int i = thread; i < POOL; i += THREADS) {
      const int n = done + i - count;
      pool[i] = i < count ? (done ? best[i] : 0) : n < parts * count ? all[n / count * size + n % count] : 0;
    }
    keep_best(pool, best, count, own);
  }
  const float top = score_of(best[0]);
  int* answer = answers + request.answer;
  if (thread < count) {
    const u64 key = best[thread];
    int place = 0;
    for (int i = 0; i < count; i++) place += id_of(best[i]) < id_of(key);
    answer[3 + place] = id_of(key), answer[3 + count + place] = __float_as_uint(score_of(key));
    weights[thread] = expf(score_of(key) - top);
    tempered[thread] = request.temperature ? expf((score_of(key) - top) / request.temperature) : 0;
  }
  __syncthreads();
  if (warp_id() > 0) return;

  float total = 0;
  int broken = 0;
  for (int other = thread; other < parts; other += 32) {
    const u64 tail = all[other * size + most];
    broken |= tail >> 32;
    if ((u32)tail) total += __uint_as_float((u32)tail) * expf(score_of(all[other * size]) - top);
  }
  total = warp_sum(total), broken = warp_max(broken);
  if (thread > 0) return;
  bool is_certain = request.temperature && weights[0] == 1;  // which an infinite score does not give
  int place = 0;
  if (is_certain) {
    const int nucleus = request.top_p < 1 ? place_of(weights, count, request.top_p, is_certain) + 1 : count;
    int kept = 1;
    for (; kept < nucleus; kept++) {
      const float excess = score_of(best[kept]) - top - request.least_gap;  // NaN if both are -inf: it weighs nothing
      is_certain &= !(fabsf(excess) <= MARGIN * fminf(1 - request.least_gap, 1e3f));
      if (!(excess >= 0)) break;
    }
    place = place_of(tempered, kept, request.uniform, is_certain);
  }
  answer[0] = broken ? NOT_FINITE : is_certain ? CERTAIN : UNCERTAIN;
  answer[1] = tokens[row] = id_of(best[place]);
  answer[2] = __float_as_uint(total), arrivals[row] = 0;
}
