// Barriers in shared memory, and the bulk copies that they count: "mbarrier" and "cp.async.bulk" in the PTX manual.
#include "hopper.h"
#include "memory.h"
#include "scheduler.h"

namespace emulator {
namespace {

constexpr unsigned kMaxBarriers = 256, kMaxCopies = 1024;
constexpr unsigned long long kMark = 0xBA221E2000000000;  // a barrier's own bytes hold this plus its number

struct Barrier {
  const unsigned long long* place;
  int arrivals, missing, copies;
  unsigned parity;  // of the phase that has not ended
  bool awaited;
};

struct Copy {
  Barrier* barrier;
  char* target;
  const char* source;
  unsigned bytes;
  int line;
};

Barrier barriers[kMaxBarriers];
Copy copies[kMaxCopies];
unsigned barrier_count, copy_count;

Barrier& find(const unsigned long long* place, int line) {
  address_in_shared(place, "a barrier");
  const unsigned long long number = *place - kMark;
  if (number >= barrier_count || barriers[number].place != place)
    fail("the barrier on line %d is not initialised, or has been overwritten", line);
  return barriers[number];
}

bool end_phase(Barrier& barrier) {
  if (barrier.missing || barrier.copies) return false;
  barrier.missing = barrier.arrivals, barrier.parity ^= 1, barrier.awaited = false;
  return true;
}

void arrive(Barrier& barrier, int line) {
  if (!barrier.missing--)
    fail("too many arrivals on line %d: the phase has had its %d, and still waits for bytes", line, barrier.arrivals);
  if (end_phase(barrier)) give_way();
}

void land(const Copy& copy) {
  if (!is_nan_filled(copy.target, copy.bytes))
    fail("the target of the copy on line %d was written while the copy was under way", copy.line);
  copy_bytes(copy.target, copy.source, copy.bytes);
  publish(copy.target, copy.bytes);
}

}  // namespace

void init_barrier(unsigned long long* place, int arrivals, int line) {
  require_shared(place, 8, 8, "a barrier");
  if (arrivals < 1 || arrivals >= 1 << 20) fail("the barrier on line %d cannot count %d arrivals", line, arrivals);
  for (unsigned number = 0; number < barrier_count; number++)
    if (barriers[number].place == place) fail("the barrier on line %d is initialised twice", line);
  if (barrier_count == kMaxBarriers) fail("a block has more than %u barriers", kMaxBarriers);
  *place = kMark + barrier_count;
  barriers[barrier_count++] = {place, arrivals, arrivals, 0, 0, false};
}

void arrive_at(unsigned long long* place, int line) { arrive(find(place, line), line); }

void await_phase(unsigned long long* place, unsigned parity, int line) {
  if (parity > 1) fail("the parity on line %d is %u, and must be 0 or 1", line, parity);
  Barrier& barrier = find(place, line);
  wait_until("a phase of the barrier", line, [&] {
    if (barrier.parity != parity) return true;
    barrier.awaited = true;
    return false;
  });
}

void copy_in_bulk(unsigned long long* place, void* shared, const void* global, unsigned bytes, int line) {
  Barrier& barrier = find(place, line);
  if (!is_published(place, 8)) fail("the copy on line %d needs publish_shared() after barrier_init()", line);
  require_shared(shared, bytes, 16, "the target of a bulk copy");
  require_global(global, bytes, "the source of a bulk copy");
  if (copy_count == kMaxCopies) fail("more than %u bulk copies are under way", kMaxCopies);
  if (bytes) {
    *(const volatile char*)global;  // faults if earlier kernels may still write it
    fill_with_nan(shared, bytes), publish(shared, bytes);
    copies[copy_count++] = {&barrier, (char*)shared, (const char*)global, bytes, line};
    barrier.copies++;
  }
  arrive(barrier, line);
}

bool land_awaited_copies() {
  Barrier* chosen = nullptr;
  unsigned kept = 0;
  for (unsigned i = 0; i < copy_count; i++) {
    Barrier* barrier = copies[i].barrier;
    if (!chosen && barrier->awaited && !barrier->missing) chosen = barrier;
    if (barrier == chosen) land(copies[i]), barrier->copies--;
    else copies[kept++] = copies[i];
  }
  copy_count = kept;
  return chosen && end_phase(*chosen);
}

void close_barriers() {
  if (copy_count) fail("the block has ended, and nobody has waited for the copy on line %d", copies[0].line);
  barrier_count = 0;
}

}  // namespace emulator
