// All statistics of each row, in one pass over the logits.
#include "_statistics/stored_logits.h"
#include "row_statistics/operands.h"

namespace opfuse {
namespace {

void compute(Vocabulary vocabulary, simd::ScanOptions options, const Context& context) {
  const Tensor raw = context.input(0);
  const StoredLogits logits(raw, context.input(1), vocabulary);
  options = with_class_weight(options, context.input(2), logits.width);
  const StatisticsOutputs outputs(context, logits.rows, vocabulary.start, sum_of_weights(options, logits.width));
  const simd::AllStatisticsLoops& loops = simd::all_statistics_loops(raw.dtype);
  logits.reduce(
      context, [&](const void* data, int64_t first, int64_t count) { return loops.scan_row(data, first, count, options); },
      loops.merge, [&](int64_t row, const simd::AllStatistics& whole, const float* target) {
        const float z = target ? loops.cap_one(*target, options.cap) : 0;
        outputs.write(row, whole, target ? &z : nullptr);
      });
}

Kernel make_kernel(const Attributes& attributes) {
  const Vocabulary vocabulary = Vocabulary::whole_or_shard("RowStatistics", attributes);
  const simd::ScanOptions options = read_options("RowStatistics", attributes);
  return [=](const Context& context) { compute(vocabulary, options, context); };
}

const bool defined = [] {
  for (DType logits : kFloatTypes) {
    for (DType label : kLabelTypes) {
      define({"RowStatistics", {{logits}, {label}, {DType::kFloat32, true}}, StatisticsOutputs::operands(), make_kernel});
    }
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
