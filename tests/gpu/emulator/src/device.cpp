// The device process: `device FILE_DESCRIPTOR BASE SIZE`. Device memory is that file, which Python maps too.
// Only live allocations are mapped here, so any other address faults.
//
// Commands, one to a line on stdin, and their answers on stdout:
//   map ADDRESS SIZE
//   unmap ADDRESS SIZE
//   guard ADDRESS READABLE, for the next launch
//   load PATH                                                              MODULE STATIC_BYTES SIGNATURE
//   launch MODULE BLOCKS THREADS DYNAMIC_BYTES OVERLAPS REVERSE SLOT...    done
// A fault ends the process, with a report on stderr.
#include <dlfcn.h>
#include <sanitizer/asan_interface.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "memory.h"
#include "scheduler.h"

using namespace emulator;

namespace {

constexpr size_t kPage = 4096, kMaxModules = 1 << 14, kMaxSlots = 512;

Module modules[kMaxModules];
size_t module_count;

unsigned long long number(char*& text) { return strtoull(text, &text, 10); }

void forbid(char* address, size_t size, int placement) {
  if (mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | placement, -1, 0) != address)
    fail("cannot reserve %zu bytes of addresses: %m", size);
}

// Pages guard an allocation, and ASan the rest of its last page, so untouched memory costs nothing.
void map(char* address, size_t size, int file, size_t offset) {
  if (mmap(address, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, offset) != address)
    fail("cannot map %zu bytes: %m", size);
  __asan_poison_memory_region(address + size, -size % kPage);
  add_allocation(address, size);
}

void load(const char* path) {
  if (module_count == kMaxModules) fail("too many modules");
  void* library = dlopen(path, RTLD_NOW);
  void* describe = library ? dlsym(library, "emulator_module") : nullptr;
  if (!describe) fail("%s", dlerror());
  const Module& module = modules[module_count] = ((Module(*)())describe)();
  __asan_poison_memory_region(module.shared_begin - EMULATOR_SHARED_GUARD, EMULATOR_SHARED_GUARD);
  __asan_poison_memory_region(module.shared_end, EMULATOR_SHARED_GUARD);
  printf("%zu %zu %s\n", module_count++, static_shared_bytes(module), module.signature);
}

void launch(char* text) {
  const Module& module = modules[number(text)];
  const auto next = [&text] { return (unsigned)number(text); };
  const Grid grid{next(), next(), next(), next() != 0, next() != 0};
  unsigned long long slots[kMaxSlots];
  for (size_t i = 0; module.signature[i]; i++) slots[i] = number(text);
  launch(module, grid, slots);
  puts("done");
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 4) return 2;
  const int file = number(arguments[1]);
  char* const base = (char*)number(arguments[2]);
  forbid(base, number(arguments[3]), MAP_FIXED_NOREPLACE);
  char* line = nullptr;
  for (size_t capacity = 0; getline(&line, &capacity, stdin) > 0; fflush(stdout)) {
    char* rest = line;
    const char* command = strsep(&rest, " ");
    if (!strcmp(command, "load")) {
      load(strsep(&rest, "\n"));
    } else if (!strcmp(command, "launch")) {
      launch(rest);
    } else if (!strcmp(command, "guard")) {
      char* const address = (char*)number(rest);
      add_guard(address, number(rest));
    } else {
      char* const address = (char*)number(rest);
      const size_t size = number(rest);
      if (!strcmp(command, "map")) map(address, size, file, address - base);
      else forbid(address, size, MAP_FIXED), remove_allocation(address);
    }
  }
}
