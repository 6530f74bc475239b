// An LM head and its row statistics.
#include "_kernels/simd/loops.h"
#include "_statistics/head_statistics.h"

namespace opfuse {
namespace {

struct Options {
  Vocabulary vocabulary;
  bool logits_out;
};

// The outputs target_mask and masked_target.
void write_mask_and_columns(Vocabulary vocabulary, const Context& context, const Tensor& target) {
  const int64_t rows = target.size();
  const Tensor mask = context.output(3, {ceil_div(rows, 8)}), local = context.output(4, {rows});
  require(mask.present && local.present, "target_mask and masked_target are required outputs");
  require(local.dtype == target.dtype, "masked_target must have the dtype of target");
  uint8_t* bits = static_cast<uint8_t*>(mask.data);
  std::fill_n(bits, mask.size(), 0);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t found = vocabulary.column_in_shard(label_at(target, row));
    const bool owned = found != kOtherShard;
    const int64_t column = owned ? found : 0;
    bits[row / 8] |= !owned << row % 8;
    if (local.dtype == DType::kInt64) {
      static_cast<int64_t*>(local.data)[row] = column;
    } else {
      static_cast<int32_t*>(local.data)[row] = static_cast<int32_t>(column);
    }
  }
}

void write_logits(const Head& head, const simd::Tile& tile, const Tensor& out, int64_t first) {
  const auto narrow = simd::loops_for<simd::VectorLoops>(out.dtype).narrow;
  float row[kTileClasses];
  for (int64_t token = 0; token < tile.tokens; ++token) {
    for (int64_t c = 0; c < tile.classes; ++c) row[c] = tile.logits[c * kTileTokens + token];
    narrow(row, out.at(first + token * head.classes), tile.classes);
  }
}

// For `reduce_head`. It also writes the logits, if that output is present.
class Reducer {
 public:
  using Part = simd::RowStatistics;

  Reducer(const Head& head, const Tensor& logits) : head_(head), logits_(logits) { loops_.start(running_); }

  void fold(const simd::Tile& tile, int64_t first_token, int64_t first_class) {
    loops_.fold(tile, running_);
    if (logits_.present) write_logits(head_, tile, logits_, first_token * head_.classes + first_class);
  }
  void finish(int64_t tokens, Part* parts) const { loops_.finish(running_, tokens, parts); }
  static Part merge(const Part* parts, int64_t count, int64_t stride) {
    return simd::statistics_loops().merge(parts, count, stride);
  }

 private:
  const Head& head_;
  const Tensor& logits_;
  const simd::StatisticsLoops& loops_ = simd::statistics_loops();
  simd::TileStatistics running_;
};

void compute(const Options& options, const Context& context) {
  const Head head(context, context.input(0), context.input(1), context.input(3));
  const Tensor target = context.input(2);
  const int64_t rows = head.tokens;
  check_target(head, target, options.vocabulary);
  const Tensor max = context.output(0, {rows}), sum = context.output(1, {rows}),
               predicted = context.output(2, {rows});
  require(max.present && sum.present && predicted.present, "the three row statistics are required outputs");
  const Tensor logits = context.output(5, options.logits_out ? Shape{rows, head.classes} : Shape{0});
  require(options.logits_out || !logits.present, "the logits output needs vocab_parallel_logits_out_flag");
  require(!logits.present || logits.dtype == context.input(0).dtype, "the logits must have the dtype of input");
  write_mask_and_columns(options.vocabulary, context, target);

  reduce_head(context, head, {0, rows}, target, options.vocabulary, [&] { return Reducer(head, logits); },
              [&](int64_t row, simd::RowStatistics whole, const float* logit) {
                max.floats()[row] = whole.max;
                sum.floats()[row] = whole.sums.exp;
                predicted.floats()[row] = logit ? *logit - simd::shift_for(whole.max) : 0;
              });
}

Kernel make_kernel(const Attributes& attributes) {
  const Options options{Vocabulary::shard("FusedLinearOnlineMaxSum", attributes),
                        attributes.integer("vocab_parallel_logits_out_flag", 0) != 0};
  return [options](const Context& context) { compute(options, context); };
}

const bool defined = [] {
  const Operand row{DType::kFloat32};
  for (DType t : kFloatTypes) {
    for (DType label : kLabelTypes) {
      define({"FusedLinearOnlineMaxSum", {{t}, {t}, {label}, {t, true}},
              {row, row, row, {DType::kUInt8}, {label}, {t, true}}, make_kernel});
    }
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
