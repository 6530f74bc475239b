// Shared by the operators that reduce rows of logits.
#pragma once

#include <cmath>
#include <limits>

#include "ort/op.h"
#include "simd/routines.h"

namespace opfuse {

// The column of a target that this shard does not hold.
constexpr int64_t kOtherShard = -1;

inline int64_t label_at(const Tensor& target, int64_t row) {
  return target.dtype == DType::kInt64 ? static_cast<const int64_t*>(target.data)[row]
                                       : static_cast<const int32_t*>(target.data)[row];
}

// What is subtracted from a row's logits: finite for a row of -inf, which then stays -inf.
inline float shift_for(float max) { return std::max(max, std::numeric_limits<float>::lowest()); }

// The statistics of a row, from those of its `count` parts, which lie `stride` apart.
inline simd::MaxSum merge(const simd::MaxSum* parts, int64_t count, int64_t stride = 1) {
  if (count == 1) return *parts;
  float max = -INFINITY;
  for (int64_t i = 0; i < count; ++i) {
    const float part = parts[i * stride].max;
    if (part > max || std::isnan(part)) max = part;
  }
  double sum = 0;
  for (int64_t i = 0; i < count; ++i) {
    sum += parts[i * stride].sum * std::exp(double{parts[i * stride].max} - shift_for(max));
  }
  return {max, static_cast<float>(sum)};
}

}  // namespace opfuse
