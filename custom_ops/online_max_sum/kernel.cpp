// Each row's maximum, sum of exponentials and target logit, in one pass over the logits.
// A session may add the softmax to that pass: see opfuse/runtime/softmax.py.
#include "_statistics/stored_logits.h"
#include "cross_entropy_loss/softmax.h"
#include "online_max_sum/loops.h"

namespace opfuse {
namespace {

void compute(Vocabulary vocabulary, const Context& context) {
  const Tensor raw = context.input(0);
  const StoredLogits logits(raw, context.input(1), vocabulary);
  const Tensor max = context.output(0, {logits.rows}), sum = context.output(1, {logits.rows}),
               predicted = context.output(2, {logits.rows});
  require(max.present && sum.present && predicted.present, "all three outputs are required");
  const Tensor probabilities = context.output(3, raw.shape);
  const Softmax softmax(raw, max, sum, probabilities);
  const bool row_by_row = probabilities.present && logits.takes_whole_rows();
  const auto scan_row = simd::loops_for<simd::OnlineMaxSumLoops>(raw.dtype).scan_row;
  logits.reduce(
      context, [&](const void* data, int64_t, int64_t count) { return scan_row(data, count); },
      simd::statistics_loops().merge, [&](int64_t row, simd::RowStatistics whole, const float* target) {
        max.floats()[row] = whole.max;
        sum.floats()[row] = whole.sums.exp;
        predicted.floats()[row] = target ? *target - simd::shift_for(whole.max) : 0;
        if (row_by_row) softmax.write_cached_row(row);
      });
  if (probabilities.present && !row_by_row) softmax.write_all(context);
}

Kernel make_kernel(const Attributes& attributes) {
  const Vocabulary vocabulary = Vocabulary::whole_or_shard("OnlineMaxSum", attributes);
  return [vocabulary](const Context& context) { compute(vocabulary, context); };
}

const bool defined = [] {
  const Operand row{DType::kFloat32};
  for (DType logits : kFloatTypes) {
    for (DType label : kLabelTypes) {
      define({"OnlineMaxSum", {{logits}, {label}}, {row, row, row}, make_kernel});
      define({"OnlineMaxSumAndSoftmax", {{logits}, {label}}, {row, row, row, row}, make_kernel});
    }
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
