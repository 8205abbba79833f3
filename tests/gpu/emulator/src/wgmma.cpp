// Products of a warpgroup: "Asynchronous Warpgroup Level Matrix Multiply-Accumulate" in the PTX manual. The tests
// hold the layouts against CuTe's.
//
// The operands are read when the first warp issues a product, and must be the same when it finishes. The sums
// are taken from the threads, which see NaN in their place until they have waited for every product that adds to
// them. Registers must be as they were at the fence.
#include <immintrin.h>

#include "hopper.h"
#include "memory.h"
#include "scheduler.h"

namespace emulator {
namespace {

constexpr unsigned kWarps = 4, kGroups = 8, kM = 64, kMaxN = 256, kK = 16, kWarpRows = kM / kWarps;
constexpr unsigned kMaxSums = 8, kRing = 128;
constexpr unsigned kTaken = 0x7FC0DEAD;

union Row {
  __m128i halves[2];
  unsigned pairs[kK / 2];
  unsigned short values[kK];
};

// A thread's registers as they were at a fence.
struct Fenced {
  const char* begin;
  unsigned bytes;
  char copy[kMaxN / 2 * sizeof(float)];

  bool holds(const void* registers) const { return size_t((const char*)registers - begin) < bytes; }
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
  Operands operands;
  unsigned n;
  int line;
  Sums* sums[kWarps];
  const unsigned* a_registers[kWarps][kLanes];
  Row rows[kM + kMaxN];
};

// Products are known by how many the warpgroup issued before.
struct Warp {
  unsigned issued, commit_count, commits[kRing];
  Fenced fenced[kLanes][2];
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
  Operands operands;
  int line;
  unsigned finished;  // for a wait: the products that it covers
  bool leaves_pending;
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

// Each of the kK rows in memory has one value of each of 64 rows of the matrix.
void read_transposed(Row* rows, unsigned long long descriptor, int line, bool check_published) {
  for (unsigned first = 0; first < 64; first += kK) {
    Row square[kK];
    read_matrix(square, kK, descriptor + first / 8, line, check_published);
    for (unsigned n = 0; n < kK; n++)
      for (unsigned k = 0; k < kK; k++) rows[first + n].values[k] = square[k].values[n];
  }
}

void read_shared(Row* rows, const Product& product, bool check_published) {
  const Operands& operands = product.operands;
  if (operands.a_registers) return read_transposed(rows + kM, operands.b, product.line, check_published);
  read_matrix(rows, kM, operands.a, product.line, check_published);
  read_matrix(rows + kM, product.n, operands.b, product.line, check_published);
}

unsigned& pair_of(Row* a, unsigned warp, unsigned lane, unsigned i) {
  return a[kWarpRows * warp + lane / 4 + 8 * (i % 2)].pairs[lane % 4 + 4 * (i / 2)];
}

void require_fenced(unsigned lane, const void* registers, unsigned bytes, int line) {
  for (const Fenced& fenced : own_warp().fenced[lane]) {
    if (!fenced.holds(registers) || !fenced.holds((const char*)registers + bytes - 1)) continue;
    if (__builtin_memcmp(fenced.copy + ((const char*)registers - fenced.begin), registers, bytes))
      fail("a register of the wgmma on line %d was written after wgmma_begin()", line);
    return;
  }
  fail("the wgmma on line %d needs wgmma_begin() of its registers first", line);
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
  if (!spare) fail("more than %u sets of sums are in use", kMaxSums);
  spare->count = call.count, spare->line = call.line;
  for (unsigned lane = 0; lane < kLanes; lane++) {
    float* c = spare->registers[lane] = call_of(lanes, lane).c;
    require_fenced(lane, c, call.count * sizeof(float), call.line);
    for (unsigned i = 0; i < call.count; i++) sum_of(*spare, lane, i) = c[i], c[i] = __builtin_bit_cast(float, kTaken);
  }
  return *spare;
}

void return_sums(void* const* lanes) {
  const Call& call = call_of(lanes);
  for (Sums& sums : own_warp().sums) {
    if (!sums.count || sums.registers[0] < call.c || sums.registers[0] >= call.c + call.count) continue;
    if (sums.used_until > call.finished && call.leaves_pending) continue;
    if (sums.used_until > call.finished)
      fail("the wait on line %d does not cover the wgmma on line %d, which is not committed", call.line, sums.line);
    for (unsigned lane = 0; lane < kLanes; lane++) {
      for (unsigned i = 0; i < sums.count; i++) {
        if (__builtin_bit_cast(unsigned, sums.registers[lane][i]) != kTaken)
          fail("a sum of the wgmma on line %d was written before the wait on line %d", sums.line, call.line);
        sums.registers[lane][i] = sum_of(sums, lane, i);
      }
      for (Fenced& fenced : own_warp().fenced[lane])
        if (fenced.holds(sums.registers[lane])) fenced.bytes = 0;
    }
    sums.count = 0;
  }
}

void issue(void* const* lanes) {
  Group& group = own_group();
  const Call& call = call_of(lanes);
  const unsigned number = own_warp().issued++;
  Product& product = group.products[number % kRing];
  if (number == group.issued) {
    if (group.issued++ - group.finished == kRing) fail("more than %u products are unfinished", kRing);
    product.operands = call.operands, product.n = 2 * call.count, product.line = call.line;
    read_shared(product.rows, product, true);
  }
  for (unsigned lane = 0; lane < kLanes; lane++) {
    const Call& own = call_of(lanes, lane);
    const Operands &given = own.operands, &first = product.operands;
    if (given.a != first.a || given.b != first.b || 2 * own.count != product.n || own.line != product.line)
      fail("divergent warpgroup: the wgmma on line %d is not the same in all its threads", own.line);
    if (!given.a_registers) continue;
    require_fenced(lane, given.a_registers, 4 * sizeof(unsigned), own.line);
    product.a_registers[warp_in_group()][lane] = given.a_registers;
    for (unsigned i = 0; i < 4; i++) pair_of(product.rows, warp_in_group(), lane, i) = given.a_registers[i];
  }
  (product.sums[warp_in_group()] = &take_sums(lanes))->used_until = number + 1;
}

void multiply(const Product& product) {
  const auto widen = [is_bf16 = product.operands.is_bf16](unsigned short bits) {
    return is_bf16 ? __builtin_bit_cast(float, (unsigned)bits << 16) : _cvtsh_ss(bits);
  };
  float a[kM][kK];
  for (unsigned m = 0; m < kM; m++)
    for (unsigned k = 0; k < kK; k++) a[m][k] = widen(product.rows[m].values[k]);
  for (unsigned n = 0; n < product.n; n += 32) {
    alignas(32) float b[kK][32];
    for (unsigned i = 0; i < 32; i++)
      for (unsigned k = 0; k < kK; k++) b[k][i] = widen(product.rows[kM + n + i].values[k]);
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
  read_shared(now, product, false);
  if (product.operands.a_registers) {
    for (unsigned warp = 0; warp < kWarps; warp++)
      for (unsigned lane = 0; lane < kLanes; lane++)
        for (unsigned i = 0; i < 4; i++) pair_of(now, warp, lane, i) = product.a_registers[warp][lane][i];
    if (__builtin_memcmp(now, product.rows, kM * sizeof(Row)))
      fail("a register has changed while the wgmma on line %d was reading it", product.line);
  }
  if (__builtin_memcmp(now, product.rows, (kM + product.n) * sizeof(Row)))
    fail("shared memory has changed while the wgmma on line %d was reading it", product.line);
  multiply(product);
}

void commit(void* const*) {
  Warp& warp = own_warp();
  warp.commits[warp.commit_count++ % kRing] = warp.issued;
}

}  // namespace

void begin_products(Registers sums, Registers operand, int line) {
  if (threadIdx.x >= blockDim.x / 128 * 128) fail("the wgmma on line %d needs a whole warpgroup", line);
  used = true;
  const Registers both[] = {sums, operand};
  for (unsigned i = 0; i < 2; i++) {
    Fenced& fenced = own_warp().fenced[threadIdx.x % kLanes][i];
    if (both[i].bytes > sizeof fenced.copy) fail("the fence on line %d names too many registers", line);
    fenced.begin = (const char*)both[i].begin, fenced.bytes = both[i].bytes;
    copy_bytes(fenced.copy, fenced.begin, fenced.bytes);
  }
  collective([](void* const*) {}, nullptr, line);
}

void issue_product(float* c, int count, Operands operands, int line) {
  Call call{c, (unsigned)count, operands, line};
  collective(issue, &call, line);
}

void commit_products(int line) { used = true, collective(commit, nullptr, line); }

void await_products(int pending, float* c, int count, int line) {
  Group& group = own_group();
  const Warp& warp = own_warp();
  const unsigned target = (int)warp.commit_count > pending ? warp.commits[(warp.commit_count - 1 - pending) % kRing] : 0;
  if (target > group.awaited) group.awaited = target;
  wait_until("the other warps to issue the products of the wait", line, [&] { return group.finished >= target; });
  Call call{c, (unsigned)count, {}, line, target, pending > 0};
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
      for (auto& both : warp.fenced) both[0].bytes = both[1].bytes = 0;
      warp.issued = warp.commit_count = 0;
    }
    group.issued = group.awaited = group.finished = 0;
  }
}

}  // namespace emulator
