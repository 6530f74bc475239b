// log and pow of a vector, within 4 units in the last place, and with C's special values.
#pragma once

#include "_kernels/simd/arithmetic.h"
#include "_kernels/simd/exp.h"

namespace opfuse::simd {
namespace {

// x = mantissa * 2^exponent, with a mantissa between the roots of 1/2 and 2.
struct Split {
  Vec mantissa, exponent;
};

OPFUSE_INLINE Split split_normal(Vec x) {
  constexpr uint32_t kRootOfHalf = 0x3f3504f3;
  const Bits above = bit_cast<Bits>(x) - kRootOfHalf;
  return {bit_cast<Vec>((above & 0x7fffff) + kRootOfHalf), __builtin_convertvector(bit_cast<Ints>(above) >> 23, Vec)};
}

// For any x. Where its logarithm is infinite or NaN, so is the exponent.
OPFUSE_INLINE Split split(Vec x) {
  // This moves the positive normal numbers to the low end of the integers, so that one comparison finds the others.
  const Ints is_unusual = bit_cast<Ints>(bit_cast<Bits>(x) + 0x7f800000) >= -0x1000000;
  if (__builtin_expect(!any(is_unusual), 1)) return split_normal(x);
  const Ints is_tiny = x < 0x1p-126f;
  const Split parts = split_normal(is_tiny ? x * 0x1p23f : x);
  const Vec exponent = is_tiny ? parts.exponent - 23.0f : x < kInfinity ? parts.exponent : x;
  return {parts.mantissa, x == 0 ? splat(-kInfinity) : x < 0 ? splat(kNaN) : exponent};
}

OPFUSE_INLINE Vec log(Vec x) {
  const auto [mantissa, exponent] = split(x);
  // A minimax fit of (log(1 + r) - r) / r^2.
  const Vec r = mantissa - 1.0f;
  const Vec p = polynomial(r, 0.087348409f, -0.143075213f, 0.149179742f, -0.165705085f, 0.199620724f, -0.250017554f,
                           0.333339512f, -0.499999911f);
  return fma(exponent, splat(0.693147182f), fma(p, r * r, r));
}

// 2^(y log2(a)), for an `a` that is not negative. It works in doubles, so that 3^4 is exactly 81.
OPFUSE_INLINE Vec pow_of_magnitude(Vec a, Vec y) {
  const auto [mantissa, exponent] = split(a);
  // log(m) = 2 atanh(s), whose series follows.
  const Doubles m = __builtin_convertvector(mantissa, Doubles), s = (m - 1) / (m + 1), q = s * s;
  const Doubles series = (1 + q * (1.0 / 3)) + q * q * ((1.0 / 5 + q * (1.0 / 7)) + q * q * (1.0 / 9 + q * (1.0 / 11)));
  const Doubles log2 = __builtin_convertvector(exponent, Doubles) + s * 2.8853900817779268 * series;
  const Doubles product = __builtin_convertvector(y, Doubles) * log2;
  const Vec bounded = min(splat(160.0f), max(splat(-160.0f), __builtin_convertvector(product, Vec)));
  const Vec n = (bounded + kRounder) - kRounder;
  const Doubles r = (product - __builtin_convertvector(n, Doubles)) * 0.69314718055994531, r2 = r * r, r4 = r2 * r2;
  const Doubles low = (1 + r) + r2 * (1.0 / 2 + r * (1.0 / 6));
  const Doubles high = (1.0 / 24 + r * (1.0 / 120)) + r2 * (1.0 / 720 + r * (1.0 / 5040)) + r4 * (1.0 / 40320);
  const Vec exp_of_r = __builtin_convertvector(low + r4 * high, Vec);
  return times_power_of_two(magnitude(n) == 160 ? splat(1.0f) : exp_of_r, n);
}

OPFUSE_INLINE Vec pow(Vec x, Vec y) {
  const Vec a = magnitude(x), one = splat(1.0f);
  const Vec size = (a == 1) | (y == 0) ? one : pow_of_magnitude(a, y);
  if (!any(bit_cast<Ints>(x) < 0)) return size;
  const Ints is_whole = round(y) == y, is_odd = is_whole & (round(y * 0.5f) != y * 0.5f);
  return (x < 0) & (a < kInfinity) & ~is_whole ? splat(kNaN) : is_odd ? with_sign_of(x, size) : size;
}

}  // namespace
}  // namespace opfuse::simd
