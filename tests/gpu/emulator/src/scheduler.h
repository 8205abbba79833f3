#pragma once

#include "interface.h"

namespace emulator {

constexpr unsigned kLanes = 32;

// Prints the cause and the calling thread's stack, and ends the process.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

void launch(const Module& module, unsigned blocks, unsigned threads, bool reverse,
            const unsigned long long* slots);

// Waits for the whole warp. Then `operation` runs once, on what each lane passed as `operands`.
using Operation = void (*)(void* const* operands);
void collective(Operation operation, void* operands, int line);

}  // namespace emulator
