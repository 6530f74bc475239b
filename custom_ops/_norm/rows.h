// The kernel of RmsNorm, and of AddRmsNorm, which has an addend and gives the sum as its third output.
#pragma once

#include <cmath>

#include "_kernels/ort/op.h"
#include "_kernels/simd/loops.h"
#include "_norm/loops.h"

namespace opfuse {

inline void normalise_rows(const Context& context, const Tensor& x, const Tensor& addend, const Tensor& gamma,
                           float epsilon) {
  constexpr int64_t kElementsPerTask = 1 << 15;
  require(x.present && gamma.present, "x and gamma are required");
  require(x.rank() >= 1 && x.rank() <= 8, "x must have rank 1 to 8, not ", x.rank());
  require(gamma.rank() >= 1, "gamma must have rank 1 or more");
  const int64_t first_axis = x.rank() - gamma.rank();
  require(first_axis >= 0 && std::equal(gamma.shape.begin(), gamma.shape.end(), x.shape.begin() + first_axis),
          "gamma has shape ", gamma.shape, ", which is not the end of x's ", x.shape);
  Shape one_per_row = x.shape;
  std::fill(one_per_row.begin() + first_axis, one_per_row.end(), 1);
  const Tensor y = context.output(0, x.shape), rstd = context.output(1, one_per_row);
  const Tensor sum = addend.present ? context.output(2, x.shape) : Tensor{};
  require(y.present && rstd.present && sum.present == addend.present, "every output is required");

  const int64_t rows = rstd.size(), length = gamma.size();
  if (length == 0) {
    std::fill_n(rstd.floats(), rows, 1 / std::sqrt(epsilon));
    return;
  }
  simd::NormJob job{x.data, addend.data, gamma.data, gamma.dtype != x.dtype, y.data, rstd.floats(), sum.data,
                    length, epsilon};
  std::vector<float> wide_gamma;
  if (job.widened && gamma.dtype != DType::kFloat32) {
    wide_gamma.resize(length);
    simd::loops_for<simd::VectorLoops>(gamma.dtype).widen(gamma.data, wide_gamma.data(), length);
    job.gamma = wide_gamma.data();
  }
  const auto loop = simd::loops_for<simd::NormLoops>(x.dtype).normalise;
  context.parallel_for(rows, kElementsPerTask / length, [&](int64_t begin, int64_t end) { loop(job, begin, end); });
}

}  // namespace opfuse
