// What the device process knows of shared and global memory.
#pragma once

#include <stddef.h>

#include "interface.h"

namespace emulator {

// ASan intercepts memset and memcpy.
inline void fill_with_nan(void* begin, size_t size) {
  asm volatile("rep stosb" : "+D"(begin), "+c"(size) : "a"(0xFF) : "memory");
}

inline void copy_bytes(void* target, const void* source, size_t size) {
  asm volatile("rep movsb" : "+D"(target), "+S"(source), "+c"(size) : : "memory");
}

inline bool is_nan_filled(const char* begin, size_t size) {
  char all = -1;
  for (size_t i = 0; i < size; i++) all &= begin[i];
  return all == -1;
}

size_t static_shared_bytes(const Module& module);
void lay_out_shared(const Module& module, unsigned dynamic_bytes);
void clear_shared();

// Each fails unless all of the range may be used. `what` names it in the report.
void require_shared(const void* begin, size_t size, unsigned alignment, const char* what);
char* shared_pointer(unsigned address, size_t size, const char* what);

// The copy engine and wgmma see a second copy of shared memory, which publish_shared() brings up to date. It does
// so for every thread's stores, so one thread's call can hide that another lacks it.
const char* published(const void* shared);
bool is_published(const void* shared, size_t size);
void publish(const void* shared, size_t size);

void add_allocation(char* begin, size_t size);
void remove_allocation(char* begin);

// While guards are up, which is until the earlier kernels end, these allocations fault when they are written.
void add_guard(char* allocation, bool readable);
void raise_guards();
bool lift_guards();  // whether they were up
bool guards_are_up();
void forget_guards();

}  // namespace emulator
