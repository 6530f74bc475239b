#include "_norm/loops.h"
#include "checking.h"

void check_rows(DType dtype, int64_t length, bool adds, bool widened, bool in_place) {
  const int64_t rows = 3 + 1500 / length, count = rows * length;
  Buffer x(dtype, count), addend(dtype, count), y = x, sum = x, gamma(widened ? DType::kFloat32 : dtype, length);
  std::vector<float> rstd(rows);
  const NormJob job{in_place ? y.data() : x.data(), adds ? addend.data() : nullptr, gamma.data(), widened, y.data(),
                    rstd.data(), adds ? sum.data() : nullptr, length, 0.25f};
  loops_for<NormLoops>(dtype).normalise(job, 1, rows);
  loops_for<NormLoops>(dtype).normalise(job, 0, 1);
  for (int64_t row = 0; row < rows; ++row) {
    double squares = 0;
    for (int64_t i = row * length; i < (row + 1) * length; ++i) {
      expect(sum[i] == (adds ? rounded(float(x[i] + addend[i]), dtype) : x[i]), "a norm's sum", dtype, length);
      squares += sum[i] * sum[i];
    }
    expect(std::abs(rstd[row] * std::sqrt(squares / length + 0.25) - 1) < 4e-7, "rstd", dtype, length);
    for (int64_t i = 0, at = row * length; i < length; ++i, ++at) {
      expect(y[at] == rounded(float(float(sum[at] * rstd[row]) * gamma[i]), dtype), "a norm", dtype, length);
    }
  }
}

void check_norm() {
  for (DType dtype : kFloatTypes) {
    for (int64_t length : {1, 3, 16, 17, 64, 85, 1024, 2500}) {
      for (int flags = 0; flags < 8; ++flags) check_rows(dtype, length, flags & 1, flags & 2, flags & 4);
    }
  }
}
