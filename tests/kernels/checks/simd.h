#include "_kernels/simd/loops.h"
#include "checking.h"

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// The vectors' short names stay out of the other checks' way.
namespace baseline {
#include "_kernels/simd/activations.h"
}

template <class Function, class Exact>
void check_activation(const char* name, Function function, Exact exact) {
  const auto check = [&](float x) {
    const double got = function(baseline::opfuse::simd::splat(x))[0], want = exact(x);
    const double last_place = std::ldexp(1, std::ilogb(std::max(0x1p-126, std::abs(want))) - 23);
    const bool close = std::abs(got - want) <= 4 * last_place && std::signbit(got) == std::signbit(want);
    expect(std::isnan(x) ? std::isnan(got) : close, name, DType::kFloat32, baseline::opfuse::simd::bit_cast<int32_t>(x));
  };
  for (float x : {0.0f, -0.0f, INFINITY, -INFINITY, NAN}) check(x);
  for (double x = 0x1p-149; x < 0x1p128; x *= x > 0.01 && x < 110 ? 1.001 : 1.3) check(x), check(-x);
}

void check_activations() {
  namespace vectors = baseline::opfuse::simd;
  check_activation("tanh", [](auto x) { return vectors::tanh(x); }, [](double x) { return std::tanh(x); });
  check_activation("erf", [](auto x) { return vectors::erf(x); }, [](double x) { return std::erf(x); });
  check_activation("sigmoid", [](auto x) { return vectors::sigmoid(x); }, [](double x) { return 1 / (1 + std::exp(-x)); });
}

void check_simd() {
  check_activations();
  for (DType dtype : kFloatTypes) {
    for (int64_t count = 1; count < 40; ++count) {
      Buffer wide(DType::kFloat32, count), narrow(dtype, count), again(DType::kFloat32, count);
      loops_for<VectorLoops>(dtype).narrow(wide.wide.data(), narrow.data(), count);
      loops_for<VectorLoops>(dtype).widen(narrow.data(), again.wide.data(), count);
      for (int64_t i = 0; i < count; ++i) {
        expect(narrow[i] == rounded(wide[i], dtype) && again[i] == narrow[i], "conversion", dtype, count);
      }
    }
  }
  std::puts(loops_for<VectorLoops>(DType::kFloat32).instruction_set);
}
