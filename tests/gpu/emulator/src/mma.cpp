// Tensor-core instructions. The layouts are those of the PTX manual, "Matrix Fragments for mma"; the tests
// hold them against CuTe's. Floats are summed in float32 with rounding to nearest, where a GPU may truncate.
#include <immintrin.h>

#include "scheduler.h"

namespace emulator {
namespace {

struct Fragments {
  unsigned a[4], b[2];
  void* c;
};

struct S8 {
  using Number = unsigned;  // sums wrap
  static constexpr int kPerRegister = 4;
  static void unpack(unsigned word, Number* values) {
    _mm_storeu_si128((__m128i*)values, _mm_cvtepi8_epi32(_mm_cvtsi32_si128(word)));
  }
};

struct F16 {
  using Number = float;
  static constexpr int kPerRegister = 2;
  static void unpack(unsigned word, Number* values) {
    _mm_storel_pi((__m64*)values, _mm_cvtph_ps(_mm_cvtsi32_si128(word)));
  }
};

struct BF16 {
  using Number = float;
  static constexpr int kPerRegister = 2;
  static void unpack(unsigned word, Number* values) {
    values[0] = __builtin_bit_cast(float, word << 16), values[1] = __builtin_bit_cast(float, word & 0xFFFF0000);
  }
};

struct TF32 {
  using Number = float;
  static constexpr int kPerRegister = 1;
  static void unpack(unsigned word, Number* values) { values[0] = __builtin_bit_cast(float, word & 0xFFFFE000); }
};

template <class Number, int M, int K> struct Product {
  typedef Number Row __attribute__((vector_size(8 * sizeof(Number))));
  Number a[M][K], b_transposed[8][K];
  Row sums[M];

  void multiply() {
    Row b[K];
    for (int k = 0; k < K; k++)
      for (int n = 0; n < 8; n++) b[k][n] = b_transposed[n][k];
    for (int m = 0; m < M; m++) {
      Row sum = {};
      for (int k = 0; k < K; k++) sum += a[m][k] * b[k];
      sums[m] = sum;
    }
  }
};

// Every shape from Turing on. A register holds adjacent values along K, and four lanes share a row of A or a
// column of B. A's registers go down by 8 rows first, then along K.
template <class Type, int M, int K> void warp_product(void* const* lanes) {
  using Number = typename Type::Number;
  constexpr int kSpan = 4 * Type::kPerRegister, kHalves = M / 8;
  Product<Number, M, K> product;
  for (unsigned lane = 0; lane < kLanes; lane++) {
    const Fragments& own = *(Fragments*)lanes[lane];
    const int group = lane / 4, k = lane % 4 * Type::kPerRegister;
    for (int r = 0; r < kHalves * K / kSpan; r++)
      Type::unpack(own.a[r], &product.a[group + 8 * (r % kHalves)][k + kSpan * (r / kHalves)]);
    for (int r = 0; r < K / kSpan; r++) Type::unpack(own.b[r], &product.b_transposed[group][k + kSpan * r]);
  }
  product.multiply();
  for (unsigned lane = 0; lane < kLanes; lane++) {
    Number* c = (Number*)((Fragments*)lanes[lane])->c;
    for (int i = 0; i < 2 * kHalves; i++) c[i] += product.sums[lane / 4 + 8 * (i / 2)][lane % 4 * 2 + i % 2];
  }
}

// Volta computes four products. Product q belongs to lanes 4q to 4q + 3, and to those 16 higher. If B is
// transposed, a lane has half a row of it instead of a column.
template <bool kTransposed> void quad_pair_products(void* const* lanes) {
  for (int q = 0; q < 4; q++) {
    const auto lane_of = [q](int member) { return 4 * q + member % 4 + 16 * (member / 4); };
    Product<float, 8, 4> product;
    for (int member = 0; member < 8; member++) {
      const Fragments& own = *(Fragments*)lanes[lane_of(member)];
      float b[4];
      for (int r = 0; r < 2; r++) F16::unpack(own.a[r], &product.a[member][2 * r]), F16::unpack(own.b[r], b + 2 * r);
      for (int i = 0; i < 4; i++)
        (kTransposed ? product.b_transposed[member / 4 * 4 + i][member % 4] : product.b_transposed[member][i]) = b[i];
    }
    product.multiply();
    for (int member = 0; member < 8; member++) {
      const int lane = lane_of(member);
      float* c = (float*)((Fragments*)lanes[lane])->c;
      for (int i = 0; i < 8; i++)
        c[i] += product.sums[(lane & 1) + (i & 2) + (lane < 16 ? 0 : 4)][(i & 4) + (lane & 2) + (i & 1)];
    }
  }
}

void mma(Operation operation, Fragments own, int line) { collective(operation, &own, line); }

struct MatrixRow {
  Bytes16 row;
  unsigned* words;
};

template <bool kTransposed> void deal_matrices(void* const* lanes) {
  const auto row = [lanes](int lane) { return ((MatrixRow*)lanes[lane])->row.words; };
  for (unsigned lane = 0; lane < kLanes; lane++) {
    const auto column = [&](int of_lane) { return ((unsigned short*)row(of_lane))[lane / 4]; };
    for (int i = 0; i < 4; i++) {
      const int upper = 8 * i + lane % 4 * 2;
      ((MatrixRow*)lanes[lane])->words[i] =
          kTransposed ? column(upper) | (unsigned)column(upper + 1) << 16 : row(8 * i + lane / 4)[lane % 4];
    }
  }
}

}  // namespace

void load_matrices(unsigned* words, Bytes16 row, bool transposed, int line) {
  MatrixRow own{row, words};
  collective(transposed ? deal_matrices<true> : deal_matrices<false>, &own, line);
}

}  // namespace emulator

using namespace emulator;

void mma_m8n8k4_f16(float (&c)[8], unsigned a0, unsigned a1, unsigned b0, unsigned b1, int line) {
  mma(quad_pair_products<false>, {{a0, a1}, {b0, b1}, c}, line);
}

void mma_m8n8k4_f16_transposed(float (&c)[8], unsigned a0, unsigned a1, unsigned b0, unsigned b1, int line) {
  mma(quad_pair_products<true>, {{a0, a1}, {b0, b1}, c}, line);
}

void mma_m8n8k16_s8(int& c0, int& c1, unsigned a, unsigned b, int line) {
  int c[2] = {c0, c1};
  mma(warp_product<S8, 8, 16>, {{a}, {b}, c}, line);
  c0 = c[0], c1 = c[1];
}

void mma_m16n8k8_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned b, int line) {
  mma(warp_product<F16, 16, 8>, {{a0, a1}, {b}, c}, line);
}

void mma_m16n8k16_s8(int (&c)[4], unsigned a0, unsigned a1, unsigned b, int line) {
  mma(warp_product<S8, 16, 16>, {{a0, a1}, {b}, c}, line);
}

void mma_m16n8k32_s8(int (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0, unsigned b1,
                     int line) {
  mma(warp_product<S8, 16, 32>, {{a0, a1, a2, a3}, {b0, b1}, c}, line);
}

void mma_m16n8k16_f16(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                      unsigned b1, int line) {
  mma(warp_product<F16, 16, 16>, {{a0, a1, a2, a3}, {b0, b1}, c}, line);
}

void mma_m16n8k8_tf32(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                      unsigned b1, int line) {
  mma(warp_product<TF32, 16, 8>, {{a0, a1, a2, a3}, {b0, b1}, c}, line);
}

void mma_m16n8k16_bf16(float (&c)[4], unsigned a0, unsigned a1, unsigned a2, unsigned a3, unsigned b0,
                       unsigned b1, int line) {
  mma(warp_product<BF16, 16, 16>, {{a0, a1, a2, a3}, {b0, b1}, c}, line);
}
