// One loop for each function. A truth value is 1.0 or 0.0.
#pragma once

#include "_kernels/simd/logarithm.h"
#include "_kernels/simd/rectifiers.h"
#include "_kernels/simd/trigonometry.h"
#include "elementwise/loops.h"

namespace opfuse::simd {
namespace {

using namespace elementwise;

// A value's elements in the current block. If they are all the same, there is just one strip, and the stride is 0.
struct Span {
  const float* data;
  int64_t stride;
};

OPFUSE_INLINE Vec truth(Ints holds) { return bit_cast<Vec>(holds & 0x3f800000); }

template <class T>
OPFUSE_INLINE Vec rounded_to(Vec x) {
  T narrowed[kLanes];
  store(narrowed, x);
  return load(narrowed);
}

// A NaN stays, and a bound that is NaN bounds nothing.
OPFUSE_INLINE Vec clip(Vec x, Vec low, Vec high) { return min(high, max(low, x)); }
OPFUSE_INLINE Vec hard_sigmoid(Vec x, Vec alpha, Vec beta) { return clip(x * alpha + beta, Vec{}, splat(1.0f)); }
OPFUSE_INLINE Vec elu_tail(Vec x, Vec alpha) { return alpha * exp_minus_one(clip(x, splat(-30.0f), Vec{})); }

// ONNX Runtime multiplies out squares and cubes. Each lane must get the same bits here as in `run<kPow>`'s shortcuts.
OPFUSE_INLINE Vec power(Vec x, Vec y) {
  const Vec general = pow(x, y);
  return any((y == 2) | (y == 3)) ? (y == 2 ? x * x : y == 3 ? x * x * x : general) : general;
}

template <Function kFunction>
OPFUSE_INLINE Vec compute(Vec a, [[maybe_unused]] Vec b, [[maybe_unused]] Vec c) {
#define OPFUSE_GIVES(name, result) if constexpr (kFunction == Function::k##name) return result;
  OPFUSE_GIVES(Add, a + b)
  OPFUSE_GIVES(Sub, a - b)
  OPFUSE_GIVES(Mul, a * b)
  OPFUSE_GIVES(Div, a / b)
  OPFUSE_GIVES(Pow, power(a, b))
  OPFUSE_GIVES(Min, a == a ? min(a, b) : a)
  OPFUSE_GIVES(Max, a == a ? max(a, b) : a)
  OPFUSE_GIVES(Clip, clip(a, b, c))
  OPFUSE_GIVES(Neg, -a)
  OPFUSE_GIVES(Abs, magnitude(a))
  OPFUSE_GIVES(Sign, a == a ? truth(a > 0) - truth(a < 0) : a)
  OPFUSE_GIVES(Floor, floor(a))
  OPFUSE_GIVES(Ceil, ceil(a))
  OPFUSE_GIVES(Round, round(a))
  OPFUSE_GIVES(Reciprocal, 1.0f / a)
  OPFUSE_GIVES(Sqrt, sqrt(a))
  OPFUSE_GIVES(Exp, exp(a))
  OPFUSE_GIVES(Log, log(a))
  OPFUSE_GIVES(Sin, sin(a))
  OPFUSE_GIVES(Cos, cos(a))
  OPFUSE_GIVES(Tanh, tanh(a))
  OPFUSE_GIVES(Erf, erf(a))
  OPFUSE_GIVES(Relu, max(Vec{}, a))
  OPFUSE_GIVES(PRelu, a < 0 ? a * b : a)
  OPFUSE_GIVES(LeakyRelu, a < 0 ? a * b : a)
  OPFUSE_GIVES(HardSigmoid, hard_sigmoid(a, b, c))
  OPFUSE_GIVES(HardSwish, a * hard_sigmoid(a, splat(1.0f / 6), splat(0.5f)))
  OPFUSE_GIVES(Sigmoid, sigmoid(a))
  OPFUSE_GIVES(Softplus, softplus(a))
  OPFUSE_GIVES(Softsign, a / (1.0f + magnitude(a)))
  OPFUSE_GIVES(Elu, a < 0 ? elu_tail(a, b) : a)
  OPFUSE_GIVES(Selu, c * (a > 0 ? a : elu_tail(a, b)))
  OPFUSE_GIVES(Mish, mish(a))
  OPFUSE_GIVES(Gelu, gelu(a))
  OPFUSE_GIVES(GeluTanh, gelu_tanh(a))
  OPFUSE_GIVES(Less, truth(a < b))
  OPFUSE_GIVES(LessOrEqual, truth(a <= b))
  OPFUSE_GIVES(Greater, truth(a > b))
  OPFUSE_GIVES(GreaterOrEqual, truth(a >= b))
  OPFUSE_GIVES(Equal, truth(a == b))
  OPFUSE_GIVES(IsNaN, truth(a != a))
  OPFUSE_GIVES(Not, 1.0f - a)
  OPFUSE_GIVES(And, a * b)
  OPFUSE_GIVES(Or, max(a, b))
  OPFUSE_GIVES(Xor, truth(a != b))
  OPFUSE_GIVES(Where, a != 0 ? b : c)
  OPFUSE_GIVES(ToBool, truth(a != 0))
  OPFUSE_GIVES(ToFloat, a)
  OPFUSE_GIVES(ToFloat16, rounded_to<Half>(a))
  OPFUSE_GIVES(ToBFloat16, rounded_to<BFloat>(a))
#undef OPFUSE_GIVES
}

// `count` is a multiple of kStrip, and is not 0.
template <Function kFunction>
void run(const Span* values, const int* operands, float* result, int64_t count) {
  Span a = values[operands[0]], b = values[operands[1]], c = values[operands[2]];
  if constexpr (kFunction == Function::kPow) {
    if (!b.stride && (b.data[0] == 2 || b.data[0] == 3)) {
      const Span factors[] = {a, {result, kStrip}};
      const int square[] = {0, 0, 0}, cube[] = {1, 0, 0};
      run<Function::kMul>(factors, square, result, count);
      if (b.data[0] == 3) run<Function::kMul>(factors, cube, result, count);
      return;
    }
  }
  for (const float* end = result + count; result < end; result += kStrip) {
    for (int i = 0; i < kStrip; i += kLanes) {
      store(result + i, compute<kFunction>(load(a.data + i), load(b.data + i), load(c.data + i)));
    }
    a.data += a.stride, b.data += b.stride, c.data += c.stride;
  }
}

constexpr decltype(&run<Function::kAdd>) kSteps[] = {
#define OPFUSE_LOOP(name, ...) run<Function::k##name>,
    OPFUSE_FUNCTIONS(OPFUSE_LOOP)
#undef OPFUSE_LOOP
};

}  // namespace
}  // namespace opfuse::simd
