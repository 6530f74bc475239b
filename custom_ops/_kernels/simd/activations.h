// tanh, sigmoid and erf of a vector, within 4 units in the last place for every float. None of them branches.
#pragma once

#include "_kernels/simd/arithmetic.h"
#include "_kernels/simd/exp.h"

namespace opfuse::simd {
namespace {

// ln 2 is split so that the first part's product with an exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;

// For |r| up to ln 2 / 2, by a minimax fit of (exp(r) - 1 - r) / r^2.
OPFUSE_INLINE Vec small_exp_minus_one(Vec r) {
  return fma(polynomial(r, 0.00138706621f, 0.00836626161f, 0.0416674353f, 0.166665465f, 0.49999997f), r * r, r);
}

// 2^kShift * exp(x) = power * (1 + rest). Apart, the two also give exp(x) - 1 without cancellation.
struct ExpParts {
  Vec power, rest;
};

// For NaN, or an x whose power is a normal float.
template <int kShift = 0>
OPFUSE_INLINE ExpParts exp_parts(Vec x) {
  const Vec rounded = fma(x, splat(kLog2e), splat(kRounder + kShift));
  const Vec n = rounded - (kRounder + kShift);
  return {power_of_two(rounded), small_exp_minus_one(fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x)))};
}

OPFUSE_INLINE Vec exp_minus_one(Vec x) {
  const auto [power, rest] = exp_parts(x);
  return fma(power, rest, power - 1.0f);
}

OPFUSE_INLINE Vec tanh(Vec x) {
  const Vec e = exp_minus_one(min(splat(10.0f), magnitude(x)) * -2.0f);
  return with_sign_of(x, e / (e + 2.0f));
}

// Both sides of 1 / (1 + exp(-x)) are scaled down, so that exp cannot overflow before the result is 0.
OPFUSE_INLINE Vec sigmoid(Vec x) {
  const auto [power, rest] = exp_parts<-32>(min(splat(105.0f), max(splat(-20.0f), -x)));
  return 0x1p-32f / (fma(power, rest, power) + 0x1p-32f);
}

// erf(a) = 1 - exp(a * p(a) - a), where p is a minimax fit of 1 + log(erfc(a)) / a.
OPFUSE_INLINE Vec erf(Vec x) {
  const Vec a = min(splat(4.0f), magnitude(x));
  Vec p = fma(splat(-3.94338967e-5f), a, splat(0.000373030693f));
  p = fma(p, a, splat(-0.00123286294f));
  p = fma(p, a, splat(-0.000227033772f));
  p = fma(p, a, splat(0.0193335395f));
  p = fma(p, a, splat(-0.102817386f));
  p = fma(p, a, splat(-0.63661623f));
  p = fma(p, a, splat(-0.128379211f));
  return with_sign_of(x, exp_minus_one(fma(a, p, -a)));
}

}  // namespace
}  // namespace opfuse::simd
