// All inline PTX. The tests' CPU shim defines QK_EMULATED and its own version of each function here.
// Fragments are laid out as in the PTX manual; A is row-major and B column-major. Each mma adds to c.
#pragma once

#define DEVICE static __device__ __forceinline__
// Told how few blocks to a processor will do, the assembler stops spilling registers to fit more.
#define KERNEL_WITH_ROOM(blocks) extern "C" __global__ void __launch_bounds__(THREADS, blocks)
#define KERNEL KERNEL_WITH_ROOM(2)

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef long long i64;

#ifndef QK_EMULATED

DEVICE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 float_to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE u32 subtract_half_pairs(u32 left, u32 right) {
  u32 result;
  asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(left), "r"(right));
  return result;
}

#if __CUDA_ARCH__ == 700 || __CUDA_ARCH__ == 720
DEVICE void mma_m8n8k4_f16(float (&c)[8], u32 a0, u32 a1, u32 b0, u32 b1) {
  asm volatile(
      "mma.sync.aligned.m8n8k4.row.col.f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, "
      "{%0,%1,%2,%3,%4,%5,%6,%7};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])
      : "r"(a0), "r"(a1), "r"(b0), "r"(b1));
}
#endif

#if __CUDA_ARCH__ >= 750
DEVICE void mma_m8n8k16_s8(int& c0, int& c1, u32 a, u32 b) {
  asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
               : "+r"(c0), "+r"(c1)
               : "r"(a), "r"(b));
}

DEVICE void mma_m16n8k8_f16(float (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}
#endif

#if __CUDA_ARCH__ >= 800
DEVICE void mma_m16n8k16_s8(int (&c)[4], u32 a0, u32 a1, u32 b) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
               : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
               : "r"(a0), "r"(a1), "r"(b));
}

#define MMA_OF_8_WORDS(shape_and_types, kind)                                                     \
  asm volatile("mma.sync.aligned." shape_and_types " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
               : kind(c[0]), kind(c[1]), kind(c[2]), kind(c[3])                                   \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))

DEVICE void mma_m16n8k32_s8(int (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  MMA_OF_8_WORDS("m16n8k32.row.col.s32.s8.s8.s32", "+r");
}

DEVICE void mma_m16n8k16_f16(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  MMA_OF_8_WORDS("m16n8k16.row.col.f32.f16.f16.f32", "+f");
}

DEVICE void mma_m16n8k16_bf16(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  MMA_OF_8_WORDS("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
}

DEVICE void mma_m16n8k8_tf32(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
  MMA_OF_8_WORDS("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
}

// Starts copying 16 aligned bytes from global to shared memory.
DEVICE void copy_async(void* shared, const void* global) {
  const u32 address = (u32)__cvta_generic_to_shared(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(global) : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

#endif
