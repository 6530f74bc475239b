#pragma once

#include "_kernels/ort/op.h"

namespace opfuse {

// The column of a target that this shard does not hold.
constexpr int64_t kOtherShard = -1;

inline int64_t label_at(const Tensor& target, int64_t row) {
  return target.dtype == DType::kInt64 ? static_cast<const int64_t*>(target.data)[row]
                                       : static_cast<const int32_t*>(target.data)[row];
}

}  // namespace opfuse
