#pragma once

#include "interface.h"

namespace emulator {

constexpr unsigned kLanes = 32;

struct Grid {
  unsigned blocks, threads, dynamic_bytes;
  bool overlaps;  // it may start while earlier kernels run
  bool reverse;
};

void launch(const Module& module, const Grid& grid, const unsigned long long* slots);

// Waits for the whole warp. Then `operation` runs once, on what each lane passed as `operands`.
using Operation = void (*)(void* const* operands);
void collective(Operation operation, void* operands, int line);

}  // namespace emulator
