// CUDA C++ for g++, included before every kernel.
//
// To add an intrinsic that one thread computes alone, define it here. One that the lanes of a warp compute
// together is declared in interface.h and defined with `collective`, as in mma.cpp.
#pragma once

#include "interface.h"

#define __global__
#define __device__
#define __forceinline__ inline
#define __restrict__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))

// Blocks run one at a time, so static variables serve. They have a section of their own, which the scheduler
// fills with NaN before each block.
#define __shared__ static __attribute__((section(".bss.shared"), used))
#define EMULATOR_QUOTE(text) #text
#define EMULATOR_ZEROS(count) ".zero " EMULATOR_QUOTE(count) "\n"
asm(".pushsection .bss.shared, 0, \"aw\", @nobits\n.balign 64\n" EMULATOR_ZEROS(EMULATOR_SHARED_GUARD)
    "emulator_shared_begin:\n.subsection 1\n.balign 64\n"
    "emulator_shared_end:\n" EMULATOR_ZEROS(EMULATOR_SHARED_GUARD) ".popsection");
extern "C" __attribute__((visibility("hidden"))) char emulator_shared_begin[], emulator_shared_end[];

#define EMULATOR_VECTOR2(name, T)           \
  struct alignas(8) name { T x, y; };       \
  inline name make_##name(T x, T y) { return {x, y}; }
#define EMULATOR_VECTOR4(name, T)           \
  struct alignas(16) name { T x, y, z, w; }; \
  inline name make_##name(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATOR_VECTOR2(int2, int)
EMULATOR_VECTOR2(uint2, unsigned)
EMULATOR_VECTOR2(float2, float)
EMULATOR_VECTOR4(int4, int)
EMULATOR_VECTOR4(uint4, unsigned)
EMULATOR_VECTOR4(float4, float)

// Threads together

inline void __syncthreads(EMULATOR_LINE) { emulator::barrier(line); }
inline void __syncwarp(unsigned mask = ~0u, EMULATOR_LINE) { emulator::join_warp(mask, line); }

namespace emulator {
// Narrower types are promoted, as by CUDA's overloads.
template <class T> auto shuffled(unsigned mask, T value, unsigned source_lane, int line) {
  union { unsigned long long bits; decltype(+value) number; } both{0};
  both.number = value;
  both.bits = shuffle(mask, both.bits, source_lane, line);
  return both.number;
}
}  // namespace emulator

template <class T> auto __shfl_sync(unsigned mask, T value, int source, int width = 32, EMULATOR_LINE) {
  return emulator::shuffled(mask, value, (threadIdx.x % 32 & -width) | (source & (width - 1)), line);
}

template <class T> auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32, EMULATOR_LINE) {
  const unsigned lane = threadIdx.x % 32, source = lane ^ (flip & 31);
  return emulator::shuffled(mask, value, source > (lane | (width - 1)) ? lane : source, line);
}

inline int atomicAdd(int* address, int value) { return __atomic_fetch_add(address, value, __ATOMIC_RELAXED); }
inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }

inline unsigned atomicInc(unsigned* address, unsigned limit) {
  const unsigned old = *address;
  *address = old >= limit ? 0 : old + 1;
  return old;
}

inline void __threadfence() {}

template <class T> T __ldg(const T* address) {
  if (sizeof(T) > 4) ((const volatile char*)address)[sizeof(T) - 1];  // a GPU loads the parts that go unused too
  return *address;
}

template <class T> T __ldcg(const T* address) { return __ldg(address); }

// Integers

#define EMULATOR_MIN_MAX(Result, Left, Right)                                       \
  inline Result min(Left a, Right b) { return (Result)a < (Result)b ? a : b; }      \
  inline Result max(Left a, Right b) { return (Result)a > (Result)b ? a : b; }
EMULATOR_MIN_MAX(int, int, int)
EMULATOR_MIN_MAX(unsigned, unsigned, unsigned)
EMULATOR_MIN_MAX(unsigned, int, unsigned)
EMULATOR_MIN_MAX(unsigned, unsigned, int)
EMULATOR_MIN_MAX(long long, long long, long long)

// Pure arithmetic, which would only be slower to build and to run with the sanitizers' checks.
#define EMULATOR_PURE __attribute__((const, noinline, no_sanitize("address", "undefined"))) inline

EMULATOR_PURE int __dp4a(int a, int b, int c) {
  const int products = (signed char)a * (signed char)b + (signed char)(a >> 8) * (signed char)(b >> 8) +
                       (signed char)(a >> 16) * (signed char)(b >> 16) + (a >> 24) * (b >> 24);
  return (unsigned)c + products;
}
int __dp4a(unsigned, unsigned, unsigned) = delete;  // CUDA has it, with another meaning

EMULATOR_PURE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
#pragma GCC unroll 4
  for (int i = 0; i < 4; i++) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xFF) << 8 * i;
  return result;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((unsigned long long)high << 32 | low) >> (shift & 31);
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

// Floats

inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

EMULATOR_PURE int __float2int_rn(float value) {
  if (value != value) return 0;
  if (value >= 0x1p31f) return 0x7FFFFFFF;
  return value <= -0x1p31f ? -0x7FFFFFFF - 1 : (int)__builtin_rintf(value);
}

// g++ fuses a * b + c here, as NVRTC does. These two are never fused.
inline float __fmul_rn(float a, float b) { asm("vmulss %1, %0, %0" : "+x"(a) : "x"(b)); return a; }
inline float __fadd_rn(float a, float b) { asm("vaddss %1, %0, %0" : "+x"(a) : "x"(b)); return a; }

extern "C" {
float fmaf(float, float, float) noexcept;
float fmaxf(float, float) noexcept;
float fminf(float, float) noexcept;
float fabsf(float) noexcept;
float sqrtf(float) noexcept;
float expf(float) noexcept;
float exp2f(float) noexcept;
float tanhf(float) noexcept;
}
inline float rsqrtf(float value) { return 1.0f / sqrtf(value); }
inline float __frcp_rn(float value) { return 1.0f / value; }

// A GPU's reciprocal of a divisor beyond 2^126 is zero.
inline float __fdividef(float a, float b) { return a * (fabsf(b) > 0x1p126f ? 0.0f / b : 1.0f / b); }

#define __expf emulator_expf  // libm has the name too
inline float __expf(float value) { return exp2f(value * 1.442695041f); }

// ptx.cuh. Its mma functions are in interface.h.

inline void let_next_kernel_start() {}
inline void wait_for_earlier_kernels(EMULATOR_LINE) { emulator::wait_for_earlier(line); }
inline unsigned char* dynamic_shared() { return emulator::dynamic_bytes(); }
inline unsigned shared_address(const void* shared) { return emulator::address_in_shared(shared, "shared_address"); }

inline uint4 load_once(const uint4* global) {
  emulator::require_global(global, 16, "load_once");
  return __ldg(global);
}

inline void prefetch(const unsigned char* global, int bytes) { emulator::require_global(global, bytes, "prefetch"); }

inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selectors) {
  if (selectors & 0x8888) emulator::fail("pick_bytes has selectors %#x, and bit 3 of one is set", selectors & 0xFFFF);
  return __byte_perm(low, high, selectors);
}

namespace emulator {
// A lane reads its row as it arrives: ldmatrix does not order the other lanes' stores.
__attribute__((noinline)) inline void load_rows(unsigned* words, const void* shared, bool transposed, int line) {
  const uint4 row = *(const uint4*)shared;
  address_in_shared(shared, "a row of fragments");
  load_matrices(words, {row.x, row.y, row.z, row.w}, transposed, line);
}
}  // namespace emulator

inline void load_fragments(unsigned (&words)[4], const void* shared, EMULATOR_LINE) {
  emulator::load_rows(words, shared, false, line);
}

inline void load_fragments_transposed(unsigned (&words)[4], const void* shared, EMULATOR_LINE) {
  emulator::load_rows(words, shared, true, line);
}

inline float half_to_float(unsigned short bits) {
  float value;
  asm("vmovd %1, %0; vcvtph2ps %0, %0" : "=x"(value) : "r"((unsigned)bits));
  return value;
}

inline unsigned short float_to_half(float value) {
  unsigned bits;
  if (value != value) return 0x7FFF;
  asm("vcvtps2ph $0, %1, %1; vmovd %1, %0" : "=r"(bits), "+x"(value));
  return bits;
}

EMULATOR_PURE unsigned floats_to_halves(float low, float high) {
  return float_to_half(low) | (unsigned)float_to_half(high) << 16;
}

EMULATOR_PURE unsigned floats_to_bf16s(float low, float high) {
  const auto rounded = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

// float32 has enough bits that rounding twice gives the same as rounding once.
EMULATOR_PURE unsigned subtract_half_pairs(unsigned left, unsigned right) {
  return float_to_half(half_to_float(left) - half_to_float(right)) |
         (unsigned)float_to_half(half_to_float(left >> 16) - half_to_float(right >> 16)) << 16;
}

inline void copy_async(void* shared, const void* global) {
  const uint4 value = *(const uint4*)global;
  *(uint4*)shared = {~0u, ~0u, ~0u, ~0u};
  emulator::copy_at_wait(shared, {value.x, value.y, value.z, value.w});
}

inline void wait_for_copies() { emulator::land_copies(); }

// ptx_hopper.cuh

inline void barrier_init(unsigned long long* barrier, int arrivals, EMULATOR_LINE) {
  emulator::init_barrier(barrier, arrivals, line);
}

inline void barrier_arrive(unsigned long long* barrier, EMULATOR_LINE) { emulator::arrive_at(barrier, line); }

inline void barrier_wait(unsigned long long* barrier, unsigned parity, EMULATOR_LINE) {
  emulator::await_phase(barrier, parity, line);
}

inline void arrive_and_copy(unsigned long long* barrier, void* shared, const void* global, unsigned bytes,
                            EMULATOR_LINE) {
  emulator::copy_in_bulk(barrier, shared, global, bytes, line);
}

inline void publish_shared() { emulator::publish_stores(); }
inline void wgmma_commit(EMULATOR_LINE) { emulator::commit_products(line); }

template <class Sums> void wgmma_begin(Sums& c, EMULATOR_LINE) { emulator::begin_products({c, sizeof c}, {}, line); }

template <class Sums, class Operand> void wgmma_begin(Sums& c, Operand& a, EMULATOR_LINE) {
  emulator::begin_products({c, sizeof c}, {a, sizeof a}, line);
}

template <int PENDING, class Sums> void wgmma_wait(Sums& c, EMULATOR_LINE) {
  static_assert(0 <= PENDING && PENDING < 8);
  emulator::await_products(PENDING, (float*)c, sizeof c / sizeof(float), line);
}

template <int PENDING, class Sums, class Operand> void wgmma_wait(Sums& c, Operand&, EMULATOR_LINE) {
  wgmma_wait<PENDING, Sums>(c, +line);
}

template <int COUNT> void wgmma_bf16(float (&c)[COUNT], unsigned long long a, unsigned long long b, EMULATOR_LINE) {
  static_assert(COUNT == 32 || COUNT == 64 || COUNT == 128, "ptx_hopper.cuh has no such shape");
  emulator::issue_product(c, COUNT, {true, a, b}, line);
}

inline void wgmma_f16(float* c, unsigned long long a, unsigned long long b, EMULATOR_LINE) {
  emulator::issue_product(c, 32, {false, a, b}, line);
}

inline void wgmma_f16_transposed(float* c, const unsigned (&a)[4], unsigned long long b, EMULATOR_LINE) {
  emulator::issue_product(c, 32, {false, 0, b, a}, line);
}

// Hidden by macros rather than left out, so that a kernel which uses none of them preprocesses to the same
// text for every capability, and is built once.
#if __CUDA_ARCH__ != 700 && __CUDA_ARCH__ != 720
#define mma_m8n8k4_f16 mma_m8n8k4_f16_needs_volta
#define mma_m8n8k4_f16_transposed mma_m8n8k4_f16_transposed_needs_volta
#endif
#if __CUDA_ARCH__ < 750
#define load_fragments load_fragments_needs_sm_75
#define load_fragments_transposed load_fragments_transposed_needs_sm_75
#define mma_m8n8k16_s8 mma_m8n8k16_s8_needs_sm_75
#define mma_m16n8k8_f16 mma_m16n8k8_f16_needs_sm_75
#endif
#if __CUDA_ARCH__ < 800
#define floats_to_halves floats_to_halves_needs_sm_80
#define floats_to_bf16s floats_to_bf16s_needs_sm_80
#define mma_m16n8k16_s8 mma_m16n8k16_s8_needs_sm_80
#define mma_m16n8k32_s8 mma_m16n8k32_s8_needs_sm_80
#define mma_m16n8k16_f16 mma_m16n8k16_f16_needs_sm_80
#define mma_m16n8k16_bf16 mma_m16n8k16_bf16_needs_sm_80
#define mma_m16n8k8_tf32 mma_m16n8k8_tf32_needs_sm_80
#define copy_async copy_async_needs_sm_80
#define wait_for_copies wait_for_copies_needs_sm_80
#endif
#if __CUDA_ARCH__ != 900
#define barrier_init barrier_init_needs_hopper
#define barrier_arrive barrier_arrive_needs_hopper
#define barrier_wait barrier_wait_needs_hopper
#define arrive_and_copy arrive_and_copy_needs_hopper
#define publish_shared publish_shared_needs_hopper
#define wgmma_begin wgmma_begin_needs_hopper
#define wgmma_commit wgmma_commit_needs_hopper
#define wgmma_wait wgmma_wait_needs_hopper
#define wgmma_bf16 wgmma_bf16_needs_hopper
#define wgmma_f16 wgmma_f16_needs_hopper
#define wgmma_f16_transposed wgmma_f16_transposed_needs_hopper
#endif

// The entry point, written from the kernel's own signature

namespace emulator {

template <class T> struct Parameter;
template <> struct Parameter<int> { static constexpr char kind = 'i'; };
template <> struct Parameter<unsigned> { static constexpr char kind = 'u'; };
template <> struct Parameter<long long> { static constexpr char kind = 'l'; };
template <> struct Parameter<unsigned long long> { static constexpr char kind = 'l'; };
template <> struct Parameter<float> { static constexpr char kind = 'f'; };
template <class T> struct Parameter<const T*> { static constexpr char kind = 'p'; };
template <class T> struct Parameter<T*> { static constexpr char kind = 'w'; };  // it may be written through

template <class T> T from_slot(unsigned long long slot) {
  if constexpr (Parameter<T>::kind == 'f') return __uint_as_float(slot);
  else return (T)slot;
}

template <auto kernel, class... T> struct Entry {
  static constexpr char signature[] = {Parameter<T>::kind..., 0};
  template <int... position> static void run(const unsigned long long* slots) {
    kernel(from_slot<T>(slots[position])...);
  }
};

template <auto kernel, class... T> Module module_of(void (*)(T...)) {
  using E = Entry<kernel, T...>;
  return {E::template run<__integer_pack((int)sizeof...(T))...>, E::signature, emulator_shared_begin,
          emulator_shared_end};
}

}  // namespace emulator

#define EMULATOR_EXPORT(kernel)                                                         \
  extern "C" __attribute__((visibility("default"))) emulator::Module emulator_module() { \
    return emulator::module_of<kernel>(kernel);                                         \
  }
