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
typedef unsigned long long u64;

#ifndef QK_EMULATED

#if __CUDA_ARCH__ >= 900
// It promises that the data stays the same while the kernel runs, so loads could move above the wait below.
#define __restrict__
#endif

// From capability 9.0 on, a kernel may start while those before it run. Every thread must wait for them before
// it ends, writes global memory, or reads anything but weights.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The launch has DYNAMIC_SHARED bytes of it, aligned to 16.
DEVICE u8* dynamic_shared() {
  extern __shared__ __align__(16) u8 dynamic_bytes[];
  return dynamic_bytes;
}

DEVICE u32 shared_address(const void* shared) { return (u32)__cvta_generic_to_shared(shared); }

// For weights, which no kernel changes and a processor reads once: they should not push anything out of L1.
DEVICE uint4 load_once(const uint4* global) {
#if __CUDA_ARCH__ >= 700
  uint4 v;
  asm("ld.global.nc.L1::no_allocate.v4.u32 {%0,%1,%2,%3}, [%4];" : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(global));
  return v;
#else
  return __ldg(global);
#endif
}

// A whole warp asks for the same bytes to be brought to L2. They and the address are multiples of 16.
DEVICE void prefetch(const u8* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  if (threadIdx.x % 32 == 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#else
  for (int at = threadIdx.x % 32 * 128; at < bytes; at += 32 * 128) asm volatile("prefetch.global.L2 [%0];" ::"l"(global + at));
#endif
}

// __byte_perm, less the instruction that clears bit 3 of each of the four selectors. That bit must be clear.
DEVICE u32 pick_bytes(u32 low, u32 high, u32 selectors) {
  u32 result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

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
#define MMA_OF_QUAD_PAIRS(layouts)                                                                                \
  asm volatile("mma.sync.aligned.m8n8k4." layouts ".f32.f16.f16.f32 {%0,%1,%2,%3,%4,%5,%6,%7}, {%8,%9}, {%10,%11}, " \
               "{%0,%1,%2,%3,%4,%5,%6,%7};"                                                                       \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]), "+f"(c[4]), "+f"(c[5]), "+f"(c[6]), "+f"(c[7])   \
               : "r"(a0), "r"(a1), "r"(b0), "r"(b1))

DEVICE void mma_m8n8k4_f16(float (&c)[8], u32 a0, u32 a1, u32 b0, u32 b1) { MMA_OF_QUAD_PAIRS("row.col"); }

// B is row-major: lane l has row l % 4, from column l / 16 * 4 on.
DEVICE void mma_m8n8k4_f16_transposed(float (&c)[8], u32 a0, u32 a1, u32 b0, u32 b1) { MMA_OF_QUAD_PAIRS("row.row"); }
#endif

#if __CUDA_ARCH__ >= 750
// Lane l names 16 aligned bytes of shared memory, and gets word l % 4 of those that lane 8 i + l / 4 named.
DEVICE void load_fragments(u32 (&words)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(shared))
               : "memory");
}

// The same, with each 8 x 8 square of 16-bit values transposed.
DEVICE void load_fragments_transposed(u32 (&words)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(shared))
               : "memory");
}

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
DEVICE u32 floats_to_halves(float low, float high) {
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE u32 floats_to_bf16s(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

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
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
}

// Waits for this thread's copies. Other threads see them after a barrier.
DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
#endif

#endif
