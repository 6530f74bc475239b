#include "_gate/loops.h"

#include "_kernels/simd/activations.h"

namespace opfuse::simd {
namespace {

// x * sigmoid(u), in fewer steps than `sigmoid` takes: below u = -88.4, exp may overflow and give 0.
OPFUSE_INLINE Vec times_sigmoid(Vec x, Vec u) { return x / add_exp(splat(1.0f), -max(splat(-89.0f), u)); }

OPFUSE_INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

// 1 + erf would cancel for negative x, so this computes the normal distribution's tail beyond a = |x| itself.
// That is exp(a * p(a)) / 2, where p is a minimax fit that keeps falling as a grows.
OPFUSE_INLINE Vec erf_gelu(Vec x) {
  const Vec a = magnitude(x);
  Vec p = fma(splat(-7.59710588e-7f), a, splat(1.23923355e-5f));
  p = fma(p, a, splat(-5.57088933e-5f));
  p = fma(p, a, splat(-0.000278802909f));
  p = fma(p, a, splat(0.00514509343f));
  p = fma(p, a, splat(-0.0365650319f));
  p = fma(p, a, splat(-0.318239897f));
  p = fma(p, a, splat(-0.797891855f));
  const Vec tail = add_exp(Vec{}, a * p) * 0.5f;
  return x * (x < 0.0f ? tail : 1.0f - tail);
}

// (1 + tanh(u)) / 2 is sigmoid(2 u), which does not cancel for negative u.
OPFUSE_INLINE Vec tanh_gelu(Vec x) {
  return times_sigmoid(x, x * fma(x * x, splat(0.0713548163f), splat(1.59576912f)));
}

template <class T, Vec kActivation(Vec)>
void gated(const void* gate, const void* linear, void* y, void* activated, int64_t count) {
  const auto step = [=](int64_t i, int64_t lanes) __attribute__((always_inline)) {
    const auto get = [=](const void* data) {
      const T* source = static_cast<const T*>(data) + i;
      return lanes == kLanes ? load(source) : load_first(source, lanes);
    };
    const Vec activation = kActivation(get(gate)), product = activation * get(linear);
    if (activated) store(static_cast<T*>(activated) + i, activation, lanes);
    store(static_cast<T*>(y) + i, product, lanes);
  };
  const int64_t rest = count % kLanes;
  for (int64_t i = 0; i < count - rest; i += kLanes) step(i, kLanes);
  if (rest) step(count - rest, rest);
}

template <class T>
constexpr GateLoops kLoops = {gated<T, silu>, gated<T, erf_gelu>, gated<T, tanh_gelu>};

}  // namespace

OPFUSE_DEFINE_LOOPS(GateLoops, kLoops)

}  // namespace opfuse::simd
