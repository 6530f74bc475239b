#include "_gate/loops.h"
#include "checking.h"

// `share` is what the activation multiplies its argument by.
void check_gated(GateLoop loop, DType dtype, double (*share)(double)) {
  const double step = dtype == DType::kFloat32 ? 0 : dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
  for (int64_t count : {1, 3, 4, 8, 15, 16, 17, 33, 500}) {
    Buffer gate(dtype, count), linear(dtype, count), y(dtype, count), activated(dtype, count), in_place = gate;
    loop(gate.data(), linear.data(), y.data(), activated.data(), count);
    loop(in_place.data(), linear.data(), in_place.data(), nullptr, count);
    for (int64_t i = 0; i < count; ++i) {
      const auto is_close = [&](double got, double factor) {
        const double want = gate[i] * share(gate[i]) * factor;
        return std::abs(got - want) <= 3e-7 * std::abs(gate[i] * factor) + step * (std::abs(want) + 0x1p-14);
      };
      expect(is_close(y[i], linear[i]) && is_close(activated[i], 1) && in_place[i] == y[i], "gate", dtype, count);
    }
  }
}

void check_gate() {
  for (DType dtype : kFloatTypes) {
    const GateLoops& loops = loops_for<GateLoops>(dtype);
    check_gated(loops.silu, dtype, [](double x) { return 1 / (1 + std::exp(-x)); });
    check_gated(loops.erf_gelu, dtype, [](double x) { return std::erfc(-x / std::sqrt(2)) / 2; });
    check_gated(loops.tanh_gelu, dtype,
                [](double x) { return (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2; });
  }
}
