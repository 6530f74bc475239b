// sin and cos of a vector, within 4 units in the last place for every float.
#pragma once

#include "_kernels/simd/arithmetic.h"

namespace opfuse::simd {
namespace {

// Beyond this, x / pi needs more digits than a float has, and C's functions take over.
constexpr float kLargestAngle = 0x1p18f;

// sin(a - n pi), where that angle is at most a little over pi / 2.
OPFUSE_INLINE Vec sin_after_half_turns(Vec a, Vec n) {
#if defined(__AVX2__) || defined(__aarch64__)
  const Vec r = fma(n, splat(0x1.ee59dap-49f), fma(n, splat(0x1.777a5cp-24f), fma(n, splat(-0x1.921fb6p1f), a)));
#else
  // pi is split so that its product with n is exact.
  const Doubles turns = __builtin_convertvector(n, Doubles), angle = __builtin_convertvector(a, Doubles);
  const Vec r = __builtin_convertvector(angle - turns * 0x1.921fb548p1 + turns * 0x1.de973dcb3b39ap-30, Vec);
#endif
  // A minimax fit of (sin(r) - r) / r^3. It errs upwards at the peak, so that the cosine of a tiny angle is exactly 1.
  const Vec square = r * r;
  const Vec p = polynomial(square, 2.5962695e-6f, -0.00019805404f, 0.00833301339f, -0.166666567f);
  return min(splat(1.0f), max(splat(-1.0f), fma(p, square * r, r)));
}

__attribute__((noinline, cold)) inline Vec with_large_angles(Vec x, Vec results, float (*function)(float)) {
  for (int lane = 0; lane < kLanes; ++lane) {
    if (__builtin_fabsf(x[lane]) > kLargestAngle) results[lane] = function(x[lane]);
  }
  return results;
}

// Adding this rounds to a whole number, and leaves its parity in the lowest bit.
constexpr float kWhole = 0x1.8p23f;
constexpr float kInversePi = 0.318309886f;

OPFUSE_INLINE Vec sin(Vec x) {
  const Vec a = magnitude(x), rounded = fma(a, splat(kInversePi), splat(kWhole));
  const Bits sign = bit_cast<Bits>(rounded) << 31 ^ bit_cast<Bits>(x) ^ bit_cast<Bits>(a);
  const Vec y = bit_cast<Vec>(bit_cast<Bits>(sin_after_half_turns(a, rounded - kWhole)) ^ sign);
  return any(a > kLargestAngle) ? with_large_angles(x, y, [](float angle) { return __builtin_sinf(angle); }) : y;
}

OPFUSE_INLINE Vec cos(Vec x) {
  const Vec a = magnitude(x), rounded = fma(a, splat(kInversePi), splat(0.5f)) + kWhole;
  const Bits sign = bit_cast<Bits>(rounded) << 31;
  const Vec y = bit_cast<Vec>(bit_cast<Bits>(sin_after_half_turns(a, rounded - kWhole - 0.5f)) ^ sign);
  return any(a > kLargestAngle) ? with_large_angles(x, y, [](float angle) { return __builtin_cosf(angle); }) : y;
}

}  // namespace
}  // namespace opfuse::simd
