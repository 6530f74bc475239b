#include "_gate/loops.h"

#include "_kernels/simd/activations.h"

namespace opfuse::simd {
namespace {

// x * sigmoid(u), in fewer steps than `sigmoid` takes: below u = -88.4, exp may overflow and give 0.
OPFUSE_INLINE Vec times_sigmoid(Vec x, Vec u) { return x / add_exp(splat(1.0f), -max(splat(-89.0f), u)); }

OPFUSE_INLINE Vec silu(Vec x) { return times_sigmoid(x, x); }

OPFUSE_INLINE Vec erf_gelu(Vec x) { return x * fma(erf(x * 0.707106781f), splat(0.5f), splat(0.5f)); }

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
