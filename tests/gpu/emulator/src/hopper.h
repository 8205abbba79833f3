// The asynchronous units of capability 9.0, as the scheduler sees them. They work as late as they may: only when
// no thread can run, and only on what some thread waits for. Each says whether there was anything to do.
#pragma once

namespace emulator {

bool land_awaited_copies();
bool finish_awaited_products();

// When a block ends, they must be idle.
void close_barriers();
void close_products();

}  // namespace emulator
