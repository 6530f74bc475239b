// Signs, roots, rounding and polynomials.
#pragma once

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

// Fills two registers. Keep it inside a function, and to arithmetic: GCC would compare it lane by lane.
using Doubles = double __attribute__((vector_size(kLanes * 8)));

constexpr uint32_t kSignBit = 0x80000000;
constexpr float kNaN = __builtin_nanf("");

OPFUSE_INLINE Vec magnitude(Vec x) { return bit_cast<Vec>(bit_cast<Bits>(x) & ~kSignBit); }

OPFUSE_INLINE Vec with_sign_of(Vec x, Vec value) {
  return bit_cast<Vec>((bit_cast<Bits>(x) & kSignBit) | (bit_cast<Bits>(value) & ~kSignBit));
}

// Whether a comparison holds in any lane.
OPFUSE_INLINE bool any(Ints holds) {
#if defined(OPFUSE_AVX512)
  return _mm512_movepi32_mask(bit_cast<__m512i>(holds));
#elif defined(__AVX2__)
  return _mm256_movemask_ps(bit_cast<Vec>(holds));
#elif defined(__SSE2__)
  return _mm_movemask_ps(bit_cast<Vec>(holds));
#else
  return holds[0] | holds[1] | holds[2] | holds[3];
#endif
}

OPFUSE_INLINE Vec sqrt(Vec x) {
#if defined(OPFUSE_AVX512)
  return _mm512_sqrt_ps(x);
#elif defined(__AVX2__)
  return _mm256_sqrt_ps(x);
#elif defined(__SSE2__)
  return _mm_sqrt_ps(x);
#elif defined(__aarch64__)
  return vsqrtq_f32(x);
#else
  return Vec{__builtin_sqrtf(x[0]), __builtin_sqrtf(x[1]), __builtin_sqrtf(x[2]), __builtin_sqrtf(x[3])};
#endif
}

// Halves go to the even neighbour. From 2^23 on, every float is whole.
OPFUSE_INLINE Vec round(Vec x) {
  const Vec a = magnitude(x);
  return with_sign_of(x, a < 0x1p23f ? (a + 0x1p23f) - 0x1p23f : a);
}

OPFUSE_INLINE Vec floor(Vec x) {
  const Vec nearest = round(x);
  return nearest > x ? nearest - 1.0f : nearest;
}

OPFUSE_INLINE Vec ceil(Vec x) { return -floor(-x); }

// The highest power's coefficient comes first.
template <class... Floats>
OPFUSE_INLINE Vec polynomial(Vec x, float highest, Floats... others) {
  Vec sum = splat(highest);
  ((sum = fma(sum, x, splat(others))), ...);
  return sum;
}

}  // namespace
}  // namespace opfuse::simd
