// Products of a warpgroup: "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX manual. The tests
// hold the layouts against CUTLASS's.
//
// The operands are read when the first warp issues a product, and must be the same when it finishes. The sums
// are taken from the threads, which see NaN in their place until they have waited for all products.
#include <immintrin.h>

#include "hopper.h"
#include "memory.h"
#include "scheduler.h"

namespace emulator {
namespace {

constexpr unsigned kWarps = 4, kGroups = 8, kM = 64, kMaxN = 256, kK = 16, kWarpRows = kM / kWarps;
constexpr unsigned kMaxSums = 8, kRing = 128;
constexpr unsigned kTaken = 0x7FC0DEAD;

struct Row {
  __m128i halves[2];
};

// One warp's share of an accumulator.
struct Sums {
  float* registers[kLanes];
  unsigned count;  // for each lane; 0 while the threads have them
  unsigned used_until;
  int line;
  alignas(32) float values[kWarpRows][kMaxN];
};

struct Product {
  unsigned long long a, b;
  unsigned n;
  int line;
  Sums* sums[kWarps];
  Row rows[kM + kMaxN];
};

// Products are known by how many the warpgroup issued before.
struct Warp {
  unsigned issued, commit_count, commits[kRing];
  bool fenced;
  Sums sums[kMaxSums];
};

struct Group {
  unsigned issued, awaited, finished;
  Warp warps[kWarps];
  Product products[kRing];
};

struct Call {
  float* c;
  unsigned count;
  unsigned long long a, b;
  int line;
};

Group groups[kGroups];
bool used;

Group& own_group() { return groups[threadIdx.x / kLanes / kWarps]; }
unsigned warp_in_group() { return threadIdx.x / kLanes % kWarps; }
Warp& own_warp() { return own_group().warps[warp_in_group()]; }
const Call& call_of(void* const* lanes, unsigned lane = 0) { return *(const Call*)lanes[lane]; }

// Rows are 128 bytes apart, and bits 7 to 9 of an address flip its bits 4 to 6.
void read_matrix(Row* rows, unsigned count, unsigned long long descriptor, int line, bool check_published) {
  constexpr unsigned long long kField = 0x3FFF, kOffsets = kField | kField << 16 | kField << 32;
  if ((descriptor & ~kOffsets) != 1ull << 62)
    fail("the descriptor on line %d is %#llx, and only the 128-byte swizzle with no base offset is emulated", line,
         descriptor);
  const unsigned start = (descriptor & kField) << 4, stride = (descriptor >> 32 & kField) << 4;
  const unsigned column = start % 1024;
  if (column > 128 - sizeof(Row) || stride % 1024)
    fail("the matrix on line %d starts at %u with a stride of %u, but swizzled rows come in eights, aligned to 1024",
         line, start, stride);
  for (unsigned first = 0; first < count; first += 8) {
    const char* eight = shared_pointer(start - column + first / 8 * stride, 1024, "a matrix of wgmma");
    const char* seen = check_published ? published(eight) : eight;
    for (unsigned row = 0; row < 8; row++) {
      for (unsigned half = 0; half < 2; half++) {
        const unsigned at = 128 * row + ((column + 16 * half) ^ 16 * row);
        const __m128i value = rows[first + row].halves[half] = _mm_loadu_si128((const __m128i*)(eight + at));
        const __m128i change = value ^ _mm_loadu_si128((const __m128i*)(seen + at));
        if (!_mm_testz_si128(change, change))
          fail("the wgmma on line %d reads a store that no publish_shared() has followed", line);
      }
    }
  }
}

void read_operands(Row* rows, const Product& product, bool check_published) {
  read_matrix(rows, kM, product.a, product.line, check_published);
  read_matrix(rows + kM, product.n, product.b, product.line, check_published);
}

float& sum_of(Sums& sums, unsigned lane, unsigned i) {
  return sums.values[lane / 4 + 8 * (i / 2 % 2)][8 * (i / 4) + 2 * (lane % 4) + i % 2];
}

Sums& take_sums(void* const* lanes) {
  const Call& call = call_of(lanes);
  Sums* spare = nullptr;
  for (Sums& sums : own_warp().sums) {
    if (!sums.count) spare = &sums;
    else if (sums.registers[0] == call.c && sums.count == call.count) return sums;
  }
  if (!own_warp().fenced) fail("the wgmma on line %d needs wgmma_begin() first", call.line);
  if (!spare) fail("more than %u sets of sums are in use", kMaxSums);
  spare->count = call.count, spare->line = call.line;
  for (unsigned lane = 0; lane < kLanes; lane++) {
    float* c = spare->registers[lane] = call_of(lanes, lane).c;
    for (unsigned i = 0; i < call.count; i++) sum_of(*spare, lane, i) = c[i], c[i] = __builtin_bit_cast(float, kTaken);
  }
  return *spare;
}

void return_sums(void* const* lanes) {
  const Call& call = call_of(lanes);
  for (Sums& sums : own_warp().sums) {
    if (!sums.count || sums.registers[0] < call.c || sums.registers[0] >= call.c + call.count) continue;
    if (sums.used_until > own_group().finished)
      fail("the wait on line %d does not cover the wgmma on line %d, which is not committed", call.line, sums.line);
    for (unsigned lane = 0; lane < kLanes; lane++) {
      for (unsigned i = 0; i < sums.count; i++) {
        if (__builtin_bit_cast(unsigned, sums.registers[lane][i]) != kTaken)
          fail("a sum of the wgmma on line %d was written before the wait on line %d", sums.line, call.line);
        sums.registers[lane][i] = sum_of(sums, lane, i);
      }
    }
    sums.count = 0, own_warp().fenced = false;
  }
}

void issue(void* const* lanes) {
  Group& group = own_group();
  const Call& call = call_of(lanes);
  const unsigned number = own_warp().issued++;
  Product& product = group.products[number % kRing];
  if (number == group.issued) {
    if (group.issued++ - group.finished == kRing) fail("more than %u products are unfinished", kRing);
    product.a = call.a, product.b = call.b, product.n = 2 * call.count, product.line = call.line;
    read_operands(product.rows, product, true);
  }
  for (unsigned lane = 0; lane < kLanes; lane++) {
    const Call& own = call_of(lanes, lane);
    if (own.a != product.a || own.b != product.b || 2 * own.count != product.n || own.line != product.line)
      fail("divergent warpgroup: the wgmma on line %d is not the same in all its threads", own.line);
  }
  (product.sums[warp_in_group()] = &take_sums(lanes))->used_until = number + 1;
}

void multiply(const Product& product) {
  const auto values = (const unsigned short(*)[kK])product.rows;
  const auto widen = [](unsigned short bits) { return __builtin_bit_cast(float, (unsigned)bits << 16); };
  float a[kM][kK];
  for (unsigned m = 0; m < kM; m++)
    for (unsigned k = 0; k < kK; k++) a[m][k] = widen(values[m][k]);
  for (unsigned n = 0; n < product.n; n += 32) {
    alignas(32) float b[kK][32];
    for (unsigned i = 0; i < 32; i++)
      for (unsigned k = 0; k < kK; k++) b[k][i] = widen(values[kM + n + i][k]);
    for (unsigned m = 0; m < kM; m++) {
      __m256 sum[4] = {};
      for (unsigned k = 0; k < kK; k++)
        for (int i = 0; i < 4; i++) sum[i] = _mm256_fmadd_ps(_mm256_set1_ps(a[m][k]), ((__m256*)b[k])[i], sum[i]);
      __m256* c = (__m256*)&product.sums[m / kWarpRows]->values[m % kWarpRows][n];
      for (int i = 0; i < 4; i++) c[i] += sum[i];
    }
  }
}

void finish(const Product& product) {
  Row now[kM + kMaxN];
  read_operands(now, product, false);
  if (__builtin_memcmp(now, product.rows, (kM + product.n) * sizeof(Row)))
    fail("shared memory has changed while the wgmma on line %d was reading it", product.line);
  multiply(product);
}

void commit(void* const*) {
  Warp& warp = own_warp();
  warp.commits[warp.commit_count++ % kRing] = warp.issued;
}

}  // namespace

void begin_products(int line) {
  if (threadIdx.x >= blockDim.x / 128 * 128) fail("the wgmma on line %d needs a whole warpgroup", line);
  used = true;
  collective([](void* const*) { own_warp().fenced = true; }, nullptr, line);
}

void issue_product(float* c, int count, unsigned long long a, unsigned long long b, int line) {
  Call call{c, (unsigned)count, a, b, line};
  collective(issue, &call, line);
}

void commit_products(int line) { used = true, collective(commit, nullptr, line); }

void await_products(int pending, float* c, int count, int line) {
  Group& group = own_group();
  const Warp& warp = own_warp();
  const unsigned target = (int)warp.commit_count > pending ? warp.commits[(warp.commit_count - 1 - pending) % kRing] : 0;
  if (target > group.awaited) group.awaited = target;
  wait_until("the other warps to issue the products of the wait", line, [&] { return group.finished >= target; });
  Call call{c, pending ? 0 : (unsigned)count, 0, 0, line};
  collective(return_sums, &call, line);
}

// One warpgroup at a time, which then gets as far ahead of the others as it can.
bool finish_awaited_products() {
  for (unsigned turn = 0; turn < kGroups; turn++) {
    Group& group = groups[in_order(turn, kGroups)];
    unsigned until = group.awaited;
    for (const Warp& warp : group.warps) until = warp.issued < until ? warp.issued : until;
    if (until <= group.finished) continue;
    while (group.finished < until) finish(group.products[group.finished++ % kRing]);
    return true;
  }
  return false;
}

void close_products() {
  if (!used) return;
  used = false;
  for (Group& group : groups) {
    for (Warp& warp : group.warps) {
      for (const Sums& sums : warp.sums)
        if (sums.count) fail("the block has ended with no wgmma_wait<0> for the sums on line %d", sums.line);
      warp.issued = warp.commit_count = 0, warp.fenced = false;
    }
    group.issued = group.awaited = group.finished = 0;
  }
}

}  // namespace emulator
