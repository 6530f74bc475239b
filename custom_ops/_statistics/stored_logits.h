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
    const auto scan_segment = [&](int64_t row, int64_t segment) {
      const int64_t first = segment * kSegment;
      return scan(logits_.at(row * width + first), first, std::min(kSegment, width - first));
    };
    if (takes_whole_rows()) {
      const int64_t rows_per_task = std::clamp(rows / kWantedTasks, kElementsPerTask / width, kMostPerTask / width);
      context.parallel_for(rows, std::min(rows_per_task, kRowsPerTask), [&](int64_t begin, int64_t end) {
        std::vector<Part> parts(segments);
        for (int64_t row = begin; row < end; ++row) {
          for (int64_t segment = 0; segment < segments; ++segment) parts[segment] = scan_segment(row, segment);
          finish_row(row, segments == 1 ? parts[0] : merge(parts.data(), segments, 1));
        }
      });
      return;
    }
    std::vector<Part> parts(rows * segments);
    context.parallel_for(rows * segments, kElementsPerTask / kSegment, [&](int64_t begin, int64_t end) {
      for (int64_t part = begin; part < end; ++part) parts[part] = scan_segment(part / segments, part % segments);
    });
    context.parallel_for(rows, kRowsPerTask / 4, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) finish_row(row, merge(&parts[row * segments], segments, 1));
    });
  }

  // Whether `finish` follows each row's scan at once, on the same thread. Results are the same either way.
  bool takes_whole_rows() const { return width <= kSegment || rows >= kWantedTasks; }

  const int64_t rows, width;

 private:
  // Rows are always cut into segments of this length, so that few rows still use every core.
  static constexpr int64_t kSegment = 1 << 14;
  // A task's first lines were not prefetched, so tasks grow once there are enough of them.
  static constexpr int64_t kElementsPerTask = 1 << 16, kMostPerTask = 1 << 20, kWantedTasks = 128;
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
