// The smooth relatives of Relu. Each keeps its relative accuracy down the negative tail, to the last subnormal number.
#pragma once

#include "_kernels/simd/activations.h"

namespace opfuse::simd {
namespace {

constexpr float kRaise = 0x1p48f, kLower = 0x1p-48f;

// kRaise * exp(x), which is a normal number for x from -120 to 50.
OPFUSE_INLINE Vec raised_exp(Vec x) {
  const auto [power, rest] = exp_parts<48>(x);
  return fma(power, rest, power);
}

// The same of x + small, without rounding that sum.
OPFUSE_INLINE Vec raised_exp(Vec x, Vec small) {
  const Vec rounded = fma(x + small, splat(kLog2e), splat(kRounder + 48));
  const Vec n = rounded - (kRounder + 48), power = power_of_two(rounded);
  const Vec r = fma(n, splat(-kLn2High), x) + fma(n, splat(-kLn2Low), small);
  return fma(power, small_exp_minus_one(r), power);
}

// x times 1 or 0, so that -inf gives NaN, as it does in ONNX Runtime.
OPFUSE_INLINE Vec gated(Vec x) { return x * (x > 0 ? splat(1.0f) : Vec{}); }

OPFUSE_INLINE Vec softplus(Vec x) {
  const Vec e = raised_exp(max(splat(-110.0f), -magnitude(x))) * kLower;
  // A minimax fit of (log(1 + e) - e) / e^2.
  const Vec p = polynomial(e, 0.00536482269f, -0.0300657861f, 0.0792045221f, -0.137538016f, 0.191536546f,
                           -0.248571634f, 0.33321324f, -0.499996483f);
  return max(Vec{}, x) + fma(p * e, e, e);
}

// tanh(softplus(x)) = n / (n + 2), where n = e (e + 2) and e = exp(x). For x <= 0 that is e - e^2 (e + 1) / (n + 2).
OPFUSE_INLINE Vec mish(Vec x) {
  const Vec bounded = min(splat(20.0f), max(splat(-115.0f), x));
  const Vec raised = raised_exp(bounded), e = raised * kLower, sum = fma(e, e + 2.0f, splat(2.0f));
  const Vec lost = (x > 0 ? splat(2.0f) : fma(e, e, e)) / sum;
  const Vec whole = x > 0 ? bounded * kRaise : bounded * raised;
  return x > 20.0f ? x : with_sign_of(x, fma(-whole, lost, whole) * kLower + x * 0.0f);
}

// For a = |x|, the normal distribution's tail is exp(-a^2 / 2) / d. A minimax fit gives d, which is nearly a line.
OPFUSE_INLINE Vec gelu(Vec x) {
  const Vec a = min(splat(15.0f), magnitude(x));
  const Vec bend = polynomial(a, 0.0193947181f, 0.157772571f, 0.559868515f, 0.910857618f) /
                   polynomial(a, 0.00969852787f, 0.0909877345f, 0.395018816f, 0.914619744f, 1.0f);
  // Its slope is the root of 2 pi, of which the 2 multiplies exactly.
  const Vec d = fma(a, splat(2.0f), fma(a, (2.50662827f - 2) - bend, splat(2.0f)));
  // The square of a's first 12 bits is exact.
  const Vec high = bit_cast<Vec>(bit_cast<Bits>(a) & 0xfffff000);
  const Vec e = raised_exp(high * -0.5f * high, (high - a) * 0.5f * (high + a));
  return gated(x) - a * e / d * kLower;
}

// x sigmoid(u), where u is a cubic in x. Its exponential would magnify the rounding of a float.
OPFUSE_INLINE Vec gelu_tanh(Vec x) {
  const Vec a = min(splat(11.0f), magnitude(x));
  const Doubles wide = __builtin_convertvector(a, Doubles);
  const Doubles u = wide * (wide * wide * (-1.5957691216057308 * 0.044715) - 1.5957691216057308);
  const Vec high = __builtin_convertvector(u, Vec);
  const Vec e = raised_exp(high, __builtin_convertvector(u - __builtin_convertvector(high, Doubles), Vec));
  return gated(x) - a * e / fma(e, splat(kLower), splat(1.0f)) * kLower;
}

}  // namespace
}  // namespace opfuse::simd
