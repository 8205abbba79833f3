// What the device process knows of shared and global memory.
#pragma once

#include <stddef.h>

#include "interface.h"

namespace emulator {

// ASan intercepts memset and memcpy.
inline void fill_with_nan(void* begin, size_t size) {
  asm volatile("rep stosb" : "+D"(begin), "+c"(size) : "a"(0xFF) : "memory");
}

size_t static_shared_bytes(const Module& module);
void lay_out_shared(const Module& module, unsigned dynamic_bytes);
void clear_shared();

// Each fails unless all of the range may be used. `what` names it in the report.
void require_shared(const void* begin, size_t size, unsigned alignment, const char* what);
char* shared_pointer(unsigned address, size_t size, const char* what);

void add_allocation(char* begin, size_t size);
void remove_allocation(char* begin);

}  // namespace emulator
