#include "checking.h"
#include "scale/loops.h"

void check_every_16_bit_value(DType dtype) {
  Buffer x(dtype, 1 << 16), y(dtype, 1 << 16);
  for (int bits = 0; bits < 1 << 16; ++bits) x.narrow[bits] = bits;
  for (float factor : {1.0f, 1.5f, 0.3f, 1e-3f, 777.0f}) {
    loops_for<ScaleLoops>(dtype).scale({x.data(), y.data(), &factor, nullptr, true, 1, 1 << 16, false}, 0, 1 << 16);
    for (int i = 0; i < 1 << 16; ++i) expect(same(y[i], rounded(float(x[i] * factor), dtype)), "rounding", dtype, i);
  }
}

void check_window(DType dtype, int64_t period, int64_t run, bool bypass_cache, bool in_place) {
  const int64_t count = 3 * period * run, cut = count / 2;
  Buffer x(dtype, count), y = x, scale(dtype, period), bias(dtype, period);
  const ScaleJob job{in_place ? y.data() : x.data(), y.data(), scale.data(), bias.data(),
                     false, period, run, bypass_cache};
  loops_for<ScaleLoops>(dtype).scale(job, cut, count);
  loops_for<ScaleLoops>(dtype).scale(job, 0, cut);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t entry = i / run % period;
    expect(y[i] == rounded(float(float(x[i] * scale[entry]) + bias[entry]), dtype), "scale", dtype, count);
  }
}

void check_scale() {
  check_every_16_bit_value(DType::kFloat16);
  check_every_16_bit_value(DType::kBFloat16);
  for (DType dtype : kFloatTypes) {
    for (int64_t period : {1, 2, 7, 8, 9, 31}) {
      for (int64_t run : {1, 3, 8, 13, 37}) {
        for (int mode = 0; mode < 3; ++mode) check_window(dtype, period, run, mode == 1, mode == 2);
      }
    }
  }
}
