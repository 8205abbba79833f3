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

// Lets other threads run until `done()`. A report of a deadlock says that this one waits for `what`.
using Condition = bool (*)(const void* context);
void suspend(const char* what, int line, Condition condition, const void* context);
template <class Done> void wait_until(const char* what, int line, const Done& done) {
  if (!done()) suspend(what, line, [](const void* context) { return (*(const Done*)context)(); }, &done);
}

// Lets the other warps run before the rest of this one.
void give_way();

// Which of `count` has this turn.
unsigned in_order(unsigned turn, unsigned count);

}  // namespace emulator
