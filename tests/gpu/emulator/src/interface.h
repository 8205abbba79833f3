// What a kernel's library and the device process know of each other. It includes no standard header, since
// every kernel's build would pay for it.
#pragma once

#pragma GCC visibility push(default)

namespace emulator {

struct Index {
  unsigned x;
};

struct Module {
  void (*run)(const unsigned long long* slots);
  const char* signature;  // one letter for each parameter: see `kind`
  char *shared_begin, *shared_end;
};

// Forbidden memory on each side of the __shared__ variables.
#define EMULATOR_SHARED_GUARD 65536

struct Bytes16 {
  unsigned words[4];
};

struct Registers {
  const void* begin;
  unsigned bytes;
};

// Of a wgmma. With `a_registers`, those take the place of the descriptor `a`, and B is transposed.
struct Operands {
  bool is_bf16;
  unsigned long long a, b;
  const unsigned* a_registers;
};

// `line` tells one call from another, and goes into reports.
void barrier(int line);
void join_warp(unsigned mask, int line);
unsigned long long shuffle(unsigned mask, unsigned long long value, unsigned source_lane, int line);
void copy_at_wait(void* shared, Bytes16 value);
void land_copies();
void wait_for_earlier(int line);
void load_matrices(unsigned* words, Bytes16 row, bool transposed, int line);
unsigned char* dynamic_bytes();

void init_barrier(unsigned long long* barrier, int arrivals, int line);
void arrive_at(unsigned long long* barrier, int line);
void await_phase(unsigned long long* barrier, unsigned parity, int line);
void copy_in_bulk(unsigned long long* barrier, void* shared, const void* global, unsigned bytes, int line);
void publish_stores();
void begin_products(Registers sums, Registers operand, int line);
void issue_product(float* c, int count, Operands operands, int line);
void commit_products(int line);
void await_products(int pending, float* c, int count, int line);

// `what` names the operand in reports.
unsigned address_in_shared(const void* pointer, const char* what);
void require_global(const void* begin, long long size, const char* what);  // both are multiples of 16

// Prints the cause and the calling thread's stack, and ends the process.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace emulator

extern emulator::Index threadIdx, blockIdx, blockDim, gridDim;

#define EMULATOR_LINE int line = __builtin_LINE()

void mma_m8n8k4_f16(float (&c)[8], unsigned a0, unsigned a1, unsigned b0, unsigned b1, EMULATOR_LINE);
void mma_m8n8k4_f16_transposed(float (&c)[8], unsigned a0, unsigned a1, unsigned b0, unsigned b1, EMULATOR_LINE);
void mma_m8n8k16_s8(int& c0, int& c1, unsigned a, unsigned b, EMULATOR_LINE);
void mma_m16n8k8_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned b, EMULATOR_LINE);
void mma_m16n8k16_s8(int (&c)[4], unsigned a0, unsigned a1, unsigned b, EMULATOR_LINE);
void mma_m16n8k32_s8(int (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1,
                     EMULATOR_LINE);
void mma_m16n8k16_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                      unsigned b1, EMULATOR_LINE);
void mma_m16n8k8_tf32(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                      unsigned b1, EMULATOR_LINE);
void mma_m16n8k16_bf16(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                       unsigned b1, EMULATOR_LINE);

#pragma GCC visibility pop
