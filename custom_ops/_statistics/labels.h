#pragma once

#include "_kernels/ort/op.h"

namespace opfuse {

// The column of a target that this shard does not hold.
constexpr int64_t kOtherShard = -1;

// The range of labels that some logits stand for.
struct Vocabulary {
  static constexpr int64_t kWhole = -1;
  int64_t start, end;

  static Vocabulary shard(const char* name, const Attributes& attributes) {
    const Vocabulary range{attributes.integer("vocab_start_index", -1), attributes.integer("vocab_end_index", -1)};
    require(range.start >= 0 && range.start <= range.end, name,
            ": vocab_start_index and vocab_end_index must give a valid vocabulary range");
    return range;
  }

  static Vocabulary whole_or_shard(const char* name, const Attributes& attributes) {
    const Vocabulary range{attributes.integer("vocab_start_index", 0), attributes.integer("vocab_end_index", kWhole)};
    require(range.end == kWhole ? range.start == 0 : range.start >= 0 && range.start <= range.end, name,
            ": the vocabulary range ", range.start, " to ", range.end, " is not valid");
    return range;
  }

  int64_t column_in_shard(int64_t label) const { return label >= start && label < end ? label - start : kOtherShard; }

  // In the whole vocabulary, a negative label counts from the end.
  int64_t column(int64_t label, int64_t width, int64_t row) const {
    if (end != kWhole) return column_in_shard(label);
    require(label >= -width && label < width, "label ", label, " in row ", row, " is out of range for ", width, " classes");
    return label < 0 ? label + width : label;
  }
};

inline int64_t label_at(const Tensor& target, int64_t row) {
  return target.dtype == DType::kInt64 ? static_cast<const int64_t*>(target.data)[row]
                                       : static_cast<const int32_t*>(target.data)[row];
}

}  // namespace opfuse
