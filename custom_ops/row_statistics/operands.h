// The attributes, class weights and outputs that the operators with all row statistics share.
#pragma once

#include <cmath>
#include <numeric>

#include "_statistics/labels.h"
#include "row_statistics/loops.h"

namespace opfuse {

// All but the class weights.
inline simd::ScanOptions read_options(const char* name, const Attributes& attributes) {
  const float scale = attributes.real("scale", 1), softcap = attributes.real("softcap", 0);
  require(std::isnormal(scale), name, ": scale must be finite and not 0, not ", scale);
  if (softcap != 0) {
    require(std::isnormal(softcap) && softcap > 0, name, ": softcap must be 0, or positive and finite, not ", softcap);
    require(std::isnormal(scale / softcap), name, ": scale / softcap is beyond float32's range");
  }
  return {{scale, softcap}, attributes.integer("entropy_skips_masked", 1) != 0, nullptr};
}

inline simd::ScanOptions with_class_weight(simd::ScanOptions options, const Tensor& class_weight, int64_t classes) {
  require(!class_weight.present || class_weight.shape == Shape{classes}, "class_weight has shape ", class_weight.shape,
          ", but there are ", classes, " classes");
  options.class_weight = class_weight.present ? class_weight.floats() : nullptr;
  return options;
}

inline double sum_of_weights(const simd::ScanOptions& options, int64_t classes) {
  return options.class_weight ? std::accumulate(options.class_weight, options.class_weight + classes, 0.0) : classes;
}

// Which a NaN among the logits makes NaN.
inline float maximum_of(const simd::AllStatistics& row) { return row.holds_nan ? NAN : row.max; }

class StatisticsOutputs {
 public:
  static std::vector<Operand> operands() {
    std::vector<Operand> all(kFloats, {DType::kFloat32});
    all.push_back({DType::kInt64});
    return all;
  }

  StatisticsOutputs(const Context& context, int64_t rows, int64_t first_word, double sum_weights)
      : first_word_(first_word), sum_weights_(sum_weights) {
    for (int index = 0; index <= kFloats; ++index) {
      const Tensor output = context.output(index, {rows});
      require(output.present, "all seven outputs are required");
      data_[index] = output.data;
    }
  }

  // `target` is the target's z, or null if another shard has it.
  void write(int64_t row, const simd::AllStatistics& whole, const float* target) const {
    const float max = maximum_of(whole), predicted = target ? *target - simd::shift_for(max) : 0;
    const float values[kFloats] = {max, whole.sums.exp, predicted, whole.sums.weighted, whole.sums.logits, sum_weights_};
    for (int index = 0; index < kFloats; ++index) static_cast<float*>(data_[index])[row] = values[index];
    // As in ONNX Runtime's ArgMax, nothing is larger than a NaN in the first column.
    static_cast<uint64_t*>(data_[kFloats])[row] = first_word_ + (whole.starts_with_nan ? 0 : whole.argmax);
  }

 private:
  static constexpr int kFloats = 6;
  const uint64_t first_word_;
  const float sum_weights_;
  void* data_[kFloats + 1];
};

}  // namespace opfuse
