// Reduces each row of a tensor of logits to its statistics, in one pass.
#pragma once

#include "_kernels/simd/loops.h"
#include "_statistics/labels.h"

namespace opfuse {

// logits [rows, width] and target [rows], checked.
class StoredLogits {
 public:
  StoredLogits(const Tensor& logits, const Tensor& target, Vocabulary vocabulary)
      : rows(checked(logits, target).shape[0]), width(logits.shape[1]), logits_(logits), target_(target), vocabulary_(vocabulary) {
    require(target.shape == Shape{rows}, "target has shape ", target.shape, ", but logits has ", rows, " rows");
    require(width > 0, "logits must have at least one class");
    require(vocabulary.end - vocabulary.start <= width, "the vocabulary range is longer than the ", width, " columns of logits");
  }

  // scan(logits, their first column, count) gives a Part.
  // `finish` gets each row's number, its merged Part, and its target's logit, or null if it has none.
  template <class Part, class Scan, class Finish>
  void reduce(const Context& context, Scan scan, Part (*merge)(const Part*, int64_t, int64_t), Finish finish) const {
    const auto widen = simd::loops_for<simd::VectorLoops>(logits_.dtype).widen;
    const auto finish_row = [&](int64_t row, const Part& whole) {
      const int64_t column = vocabulary_.column(label_at(target_, row), width, row);
      float logit = 0;
      if (column != kOtherShard) widen(logits_.at(row * width + column), &logit, 1);
      finish(row, whole, column == kOtherShard ? nullptr : &logit);
    };
    const int64_t segments = ceil_div(width, kSegment);
    if (segments == 1) {
      context.parallel_for(rows, std::min(kElementsPerTask / width, kRowsPerTask), [&](int64_t begin, int64_t end) {
        for (int64_t row = begin; row < end; ++row) finish_row(row, scan(logits_.at(row * width), 0, width));
      });
      return;
    }
    std::vector<Part> parts(rows * segments);
    context.parallel_for(rows * segments, kElementsPerTask / kSegment, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) {
        const int64_t row = part / segments, first = part % segments * kSegment;
        parts[part] = scan(logits_.at(row * width + first), first, std::min(kSegment, width - first));
      }
    });
    context.parallel_for(rows, kRowsPerTask / 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) finish_row(row, merge(&parts[row * segments], segments, 1));
    });
  }

  const int64_t rows, width;

 private:
  // Rows are always cut into segments of this length, so that few rows still use every core.
  static constexpr int64_t kSegment = 1 << 14;
  static constexpr int64_t kElementsPerTask = 1 << 16;
  static constexpr int64_t kRowsPerTask = 1 << 11;

  static const Tensor& checked(const Tensor& logits, const Tensor& target) {
    require(logits.present && target.present, "logits and target are required");
    require(logits.rank() == 2, "logits must have rank 2, not shape ", logits.shape);
    return logits;
  }

  const Tensor logits_, target_;
  const Vocabulary vocabulary_;
};

}  // namespace opfuse
