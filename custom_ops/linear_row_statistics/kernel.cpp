// An LM head and all its row statistics.
#include "row_statistics/tiles.h"

namespace opfuse {
namespace {

void compute(Vocabulary vocabulary, simd::ScanOptions options, const Context& context) {
  const Head head(context, context.input(0), context.input(1), context.input(3));
  const Tensor target = context.input(2);
  check_target(head, target, vocabulary);
  options = with_class_weight(options, context.input(4), head.classes);
  const StatisticsOutputs outputs(context, head.tokens, vocabulary.start, sum_of_weights(options, head.classes));
  reduce_head(context, head, {0, head.tokens}, target, vocabulary, [&] { return AllReducer(options); },
              [&](int64_t row, const simd::AllStatistics& whole, const float* z) { outputs.write(row, whole, z); });
}

Kernel make_kernel(const Attributes& attributes) {
  const Vocabulary vocabulary = Vocabulary::shard("LinearRowStatistics", attributes);
  const simd::ScanOptions options = read_options("LinearRowStatistics", attributes);
  return [=](const Context& context) { compute(vocabulary, options, context); };
}

const bool defined = [] {
  for (DType t : kFloatTypes) {
    for (DType label : kLabelTypes) {
      define({"LinearRowStatistics", {{t}, {t}, {label}, {t, true}, {DType::kFloat32, true}},
              StatisticsOutputs::operands(), make_kernel});
    }
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
