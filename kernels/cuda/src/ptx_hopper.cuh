// Inline PTX that only capability 9.0 has: the copy engine, its barriers, and products of a whole warpgroup.
// As with ptx.cuh, the tests' CPU shim has its own version of each function.
#pragma once
#include "ptx.cuh"

typedef u64 Barrier;

// wgmma reads rows of 128 bytes, in which piece p of 16 bytes lies at p ^ row % 8. Each 8 rows are aligned to their size.
constexpr int SWIZZLED_ROW_BYTES = 128, SWIZZLE_BYTES = 8 * SWIZZLED_ROW_BYTES;

// It takes up to SWIZZLE_BYTES more.
DEVICE u8* aligned_dynamic_shared() { return dynamic_shared() + -shared_address(dynamic_shared()) % SWIZZLE_BYTES; }

// Of such rows, as the PTX manual defines it. Adding 1 moves it on by 16 bytes.
DEVICE u64 descriptor(const void* shared) {
  return (shared_address(shared) & 0x3ffff) >> 4 | (u64)1 << 16 | (u64)(SWIZZLE_BYTES >> 4) << 32 | (u64)1 << 62;
}

#ifndef QK_EMULATED

// A phase of a barrier ends when `arrivals` have come, and all the bytes that they announced.
DEVICE void barrier_init(Barrier* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

DEVICE void barrier_arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(barrier)) : "memory");
}

// Returns once the phase of this parity has ended. On a new barrier, parity 1 has.
DEVICE void barrier_wait(Barrier* barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
      ::"r"(shared_address(barrier)), "r"(parity) : "memory");
}

// Arrives, announces `bytes`, and starts copying them. They and both addresses are multiples of 16.
DEVICE void arrive_and_copy(Barrier* barrier, void* shared, const void* global, u32 bytes) {
  const u32 at = shared_address(barrier);
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(at), "r"(bytes) : "memory");
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "r"(at) : "memory");
}

// Lets the copy engine and wgmma see what this thread has stored to shared memory.
DEVICE void publish_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving a use of these registers past the neighbouring instructions.
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
template <class T, int COUNT> DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; i++) pin(values[i]);
}

// Takes the sums of the products that follow, and their A if that is in registers.
template <class... Arrays> DEVICE void wgmma_begin(Arrays&... registers) {
  (pin(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most the last PENDING committed groups are unfinished. Registers that those use may not be touched.
template <int PENDING, class... Arrays> DEVICE void wgmma_wait(Arrays&... registers) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (pin(registers), ...);
}

#define SUMS_8(i) "+f"(c[i]), "+f"(c[i + 1]), "+f"(c[i + 2]), "+f"(c[i + 3]), "+f"(c[i + 4]), "+f"(c[i + 5]), "+f"(c[i + 6]), "+f"(c[i + 7])
#define SUMS_32(i) SUMS_8(i), SUMS_8(i + 8), SUMS_8(i + 16), SUMS_8(i + 24)
#define TEN(tens) ",%" #tens "0,%" #tens "1,%" #tens "2,%" #tens "3,%" #tens "4,%" #tens "5,%" #tens "6,%" #tens "7,%" #tens "8,%" #tens "9"
#define FIRST_30 "{%0,%1,%2,%3,%4,%5,%6,%7,%8,%9" TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define WGMMA(n, operands, ...)                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands ", 1, 1, 1, 0, 0;" \
               : __VA_ARGS__ : "l"(a), "l"(b) : "memory")

// c += A (64 x 16) times B (2 COUNT x 16) transposed, both in shared memory and given by their descriptors.
// Sum i of thread t belongs to row 16 (t / 32) + t % 32 / 4 + 8 (i / 2 % 2) of A, and row 8 (i / 4) + 2 (t % 4) + i % 2 of B.
template <int COUNT> DEVICE void wgmma_bf16(float (&c)[COUNT], u64 a, u64 b) {
  if constexpr (COUNT == 32) WGMMA(64, FIRST_30 ",%30,%31}, %32, %33", SUMS_32(0));
  if constexpr (COUNT == 64) WGMMA(128, FIRST_60 ",%60,%61,%62,%63}, %64, %65", SUMS_32(0), SUMS_32(32));
  if constexpr (COUNT == 128)
    WGMMA(256, FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) ",%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129",
          SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96));
}

// The same for halves, with 32 sums.
DEVICE void wgmma_f16(float* c, u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " FIRST_30 ",%30,%31}, %32, %33, 1, 1, 1, 0, 0;"
               : SUMS_32(0) : "l"(a), "l"(b) : "memory");
}

// c += A times B (16 x 64). Each warp has its 16 rows of A in registers, as for mma_m16n8k16_f16.
DEVICE void wgmma_f16_transposed(float* c, const u32 (&a)[4], u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 " FIRST_30 ",%30,%31}, {%32,%33,%34,%35}, %36, 1, 1, 1, 1;"
               : SUMS_32(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b) : "memory");
}

#endif
