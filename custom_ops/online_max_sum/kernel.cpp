// Each row's maximum, sum of exponentials and target logit, in one pass over the logits.
#include "_kernels/simd/loops.h"
#include "_statistics/labels.h"
#include "online_max_sum/loops.h"

namespace opfuse {
namespace {

// Rows are always cut into segments of this length, so that few rows still use every core.
constexpr int64_t kSegment = 1 << 14;
constexpr int64_t kElementsPerTask = 1 << 16;
constexpr int64_t kRowsPerTask = 1 << 11;
constexpr int64_t kWholeVocabulary = -1;

struct Vocabulary {
  int64_t start, end;

  int64_t column(int64_t label, int64_t width, int64_t row) const {
    if (end != kWholeVocabulary) return label >= start && label < end ? label - start : kOtherShard;
    require(label >= -width && label < width, "label ", label, " in row ", row,
            " is out of range for ", width, " classes");
    return label < 0 ? label + width : label;
  }
};

void compute(const Vocabulary& vocabulary, const Context& context) {
  const Tensor logits = context.input(0), target = context.input(1);
  require(logits.present && target.present, "logits and target are required");
  require(logits.rank() == 2, "logits must have rank 2, not shape ", logits.shape);
  const int64_t rows = logits.shape[0], width = logits.shape[1];
  require(target.shape == Shape{rows}, "target has shape ", target.shape, ", but logits has ", rows, " rows");
  require(width > 0, "logits must have at least one class");
  require(vocabulary.end - vocabulary.start <= width, "the vocabulary range is longer than the ",
          width, " columns of logits");
  const Tensor max = context.output(0, {rows}), sum = context.output(1, {rows}),
               predicted = context.output(2, {rows});
  require(max.present && sum.present && predicted.present, "all three outputs are required");

  const auto scan_row = simd::loops_for<simd::OnlineMaxSumLoops>(logits.dtype).scan_row;
  const auto widen = simd::loops_for<simd::VectorLoops>(logits.dtype).widen;
  const auto finish = [&](int64_t row, simd::RowStatistics statistics) {
    const int64_t column = vocabulary.column(label_at(target, row), width, row);
    float logit = 0;
    if (column != kOtherShard) widen(logits.at(row * width + column), &logit, 1);
    max.floats()[row] = statistics.max;
    sum.floats()[row] = statistics.sums.exp;
    predicted.floats()[row] = column == kOtherShard ? 0 : logit - simd::shift_for(statistics.max);
  };

  const int64_t segments = ceil_div(width, kSegment);
  if (segments == 1) {
    context.parallel_for(rows, std::min(kElementsPerTask / width, kRowsPerTask), [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) finish(row, scan_row(logits.at(row * width), width));
    });
    return;
  }
  std::vector<simd::RowStatistics> parts(rows * segments);
  context.parallel_for(rows * segments, kElementsPerTask / kSegment, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const int64_t row = part / segments, first = part % segments * kSegment;
      parts[part] = scan_row(logits.at(row * width + first), std::min(kSegment, width - first));
    }
  });
  const auto merge = simd::statistics_loops().merge;
  context.parallel_for(rows, kRowsPerTask / 4, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) finish(row, merge(&parts[row * segments], segments, 1));
  });
}

Kernel make_kernel(const Attributes& attributes) {
  const Vocabulary vocabulary{attributes.integer("vocab_start_index", 0),
                              attributes.integer("vocab_end_index", kWholeVocabulary)};
  require(vocabulary.end == kWholeVocabulary ? vocabulary.start == 0
                                             : vocabulary.start >= 0 && vocabulary.start <= vocabulary.end,
          "OnlineMaxSum: the vocabulary range ", vocabulary.start, " to ", vocabulary.end, " is not valid");
  return [vocabulary](const Context& context) { compute(vocabulary, context); };
}

const bool defined = [] {
  const Operand row{DType::kFloat32};
  for (DType logits : kFloatTypes) {
    for (DType label : kLabelTypes) define({"OnlineMaxSum", {{logits}, {label}}, {row, row, row}, make_kernel});
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
