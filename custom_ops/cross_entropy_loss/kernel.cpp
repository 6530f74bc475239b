// The loss from row statistics, and optionally the softmax of one shard's logits.
#include <cmath>

#include "cross_entropy_loss/softmax.h"

namespace opfuse {
namespace {

constexpr int64_t kRowsPerTask = 1 << 13;

void compute(const Context& context) {
  const Tensor max = context.input(0), sum = context.input(1), predicted = context.input(2);
  const Tensor logits = context.input(5);
  require(max.present && sum.present && predicted.present, "the three row statistics are required");
  require(max.rank() == 1 && sum.shape == max.shape && predicted.shape == max.shape,
          "the row statistics must be vectors of one length, not ", max.shape, ", ", sum.shape,
          " and ", predicted.shape);
  require(!context.input(3).present && !context.input(4).present, "input and weight must be absent");
  require(!logits.present || (logits.rank() == 2 && logits.shape[0] == max.shape[0]),
          "vocab_parallel_logits must have rank 2 and ", max.shape[0], " rows, not shape ", logits.shape);
  require(logits.present || !context.output(1, {0}).present, "the softmax output needs vocab_parallel_logits");

  const Tensor loss = context.output(0, max.shape);
  require(loss.present, "the output loss is required");
  context.parallel_for(loss.size(), kRowsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      loss.floats()[row] = std::log(sum.floats()[row]) - predicted.floats()[row];
    }
  });
  const Tensor softmax = logits.present ? context.output(1, logits.shape) : Tensor{};
  if (softmax.present) Softmax(logits, max, sum, softmax).write_all(context);
}

Kernel make_kernel(const Attributes& attributes) {
  require(attributes.real("label_smoothing", 0) == 0, "FusedCrossEntropyLossWithMaxSum: label_smoothing must be 0");
  return compute;
}

const bool defined = [] {
  const Operand row{DType::kFloat32}, optional{DType::kFloat32, true};
  for (DType logits : kFloatTypes) {
    define({"FusedCrossEntropyLossWithMaxSum", {row, row, row, optional, optional, {logits, true}},
            {row, optional}, make_kernel});
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
