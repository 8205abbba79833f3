#include "memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <map>

#include "scheduler.h"

namespace emulator {
namespace {

// Pointers and shared addresses agree modulo kPeriod. Dynamic memory starts as badly aligned as it may.
constexpr size_t kPeriod = 1024, kSkew = 16, kMaxDynamic = 256 << 10, kAddresses = 512 << 10;

struct Window {
  char* begin;
  size_t size;
  unsigned address;
  bool holds(const void* pointer) const { return size_t((const char*)pointer - begin) <= size && size; }
};

alignas(kPeriod) char dynamic_space[kMaxDynamic + 2 * EMULATOR_SHARED_GUARD];
Window fixed, dynamic;
std::map<const char*, size_t> allocations;

char second_copy[kAddresses];
bool second_copy_used = true, publishing_owed;

std::map<char*, int> guards;  // the protection of each
bool guarded;

void publish_all() {
  publishing_owed = false;
  for (const Window& window : {fixed, dynamic})
    if (window.size) publish(window.begin, window.size);
}

void protect(char* allocation, int protection) {
  if (mprotect(allocation, allocations[allocation], protection)) fail("cannot protect an allocation: %m");
}

void require_aligned(const void* begin, size_t size, unsigned alignment, const char* what) {
  if ((size_t)begin % alignment) fail("misaligned address %p: %s needs %u byte alignment", begin, what, alignment);
  if (size % alignment) fail("%s has %zd bytes, which is no multiple of %u", what, size, alignment);
}

}  // namespace

// Less the red zones, one of which follows each variable.
size_t static_shared_bytes(const Module& module) {
  size_t usable = 0, total = 0;
  for (char* byte = module.shared_begin; byte < module.shared_end; byte++) {
    if (__asan_address_is_poisoned(byte)) total = usable;
    else usable++;
  }
  return total;
}

void lay_out_shared(const Module& module, unsigned dynamic_bytes) {
  char* const begin = dynamic_space + EMULATOR_SHARED_GUARD + kSkew;
  if (!dynamic.begin || dynamic.size != dynamic_bytes) {
    __asan_poison_memory_region(dynamic_space, sizeof dynamic_space);
    __asan_unpoison_memory_region(begin, dynamic_bytes);
  }
  fixed = {module.shared_begin, size_t(module.shared_end - module.shared_begin),
           unsigned(kPeriod + (size_t)module.shared_begin % kPeriod)};
  dynamic = {begin, dynamic_bytes, unsigned((fixed.address + fixed.size + kPeriod) / kPeriod * kPeriod + kSkew)};
  if (dynamic.address + dynamic.size > kAddresses) fail("no GPU has so much shared memory");
}

void clear_shared() {
  fill_with_nan(fixed.begin, fixed.size), fill_with_nan(dynamic.begin, dynamic.size);
  if (second_copy_used) fill_with_nan(second_copy, kAddresses);
  second_copy_used = publishing_owed = false;
}

unsigned char* dynamic_bytes() { return (unsigned char*)dynamic.begin; }

unsigned address_in_shared(const void* pointer, const char* what) {
  const Window& window = dynamic.holds(pointer) ? dynamic : fixed;
  if (!window.holds(pointer)) fail("%s is out of bounds: %p is not shared memory", what, pointer);
  return window.address + ((const char*)pointer - window.begin);
}

char* shared_pointer(unsigned address, size_t size, const char* what) {
  const Window& window = address >= dynamic.address ? dynamic : fixed;
  char* const begin = window.begin + (address - window.address);
  const bool in_red_zone = &window == &fixed && window.holds(begin) && __asan_region_is_poisoned(begin, size);
  if (!window.holds(begin) || !window.holds(begin + size) || in_red_zone)
    fail("%s is out of bounds: %zu bytes at shared address %u. Dynamic memory has %zu bytes at %u", what, size,
         address, dynamic.size, dynamic.address);
  return begin;
}

void require_shared(const void* begin, size_t size, unsigned alignment, const char* what) {
  require_aligned(begin, size, alignment, what);
  shared_pointer(address_in_shared(begin, what), size, what);
}

void publish(const void* shared, size_t size) {
  second_copy_used = true;
  copy_bytes(second_copy + address_in_shared(shared, "a store"), shared, size);
}

// Copying for each lane would be slow. The last one does it, or else the next reader.
void publish_stores() {
  if (threadIdx.x % kLanes == in_order(kLanes - 1, kLanes)) publish_all();
  else publishing_owed = true;
}

const char* published(const void* shared) {
  if (publishing_owed) publish_all();
  return second_copy + address_in_shared(shared, "an operand");
}

bool is_published(const void* shared, size_t size) { return !__builtin_memcmp(published(shared), shared, size); }

void add_allocation(char* begin, size_t size) { allocations[begin] = size; }
void remove_allocation(char* begin) { allocations.erase(begin); }

void add_guard(char* allocation, bool readable) { guards[allocation] = readable ? PROT_READ : PROT_NONE; }
bool guards_are_up() { return guarded; }
void forget_guards() { guards.clear(); }

void raise_guards() {
  for (const auto& [allocation, protection] : guards) protect(allocation, protection);
  guarded = true;
}

bool lift_guards() {
  if (!guarded) return false;
  for (const auto& guard : guards) protect(guard.first, PROT_READ | PROT_WRITE);
  guarded = false;
  return true;
}

void require_global(const void* begin, long long size, const char* what) {
  require_aligned(begin, size, 16, what);
  auto found = allocations.upper_bound((const char*)begin);
  if (found == allocations.begin() || size < 0 || (--found, (const char*)begin + size > found->first + found->second))
    fail("%s is out of bounds: %lld bytes at global address %p", what, size, begin);
}

}  // namespace emulator
