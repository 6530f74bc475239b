// An LM head and its row statistics. Each thread holds one tile of logits at a time.
#include "_kernels/simd/loops.h"
#include "_statistics/head.h"

namespace opfuse {
namespace {

using simd::kTileClasses;
using simd::kTileTokens;

// One task takes this many classes for one block of tokens, whatever the thread count.
constexpr int64_t kSegment = 2 * kTileClasses;
constexpr int64_t kRowsPerTask = 256;

struct Options {
  int64_t start, end;
  bool logits_out;
};

// Each row's target as a column of this shard. Also writes target_mask and masked_target.
std::vector<int64_t> locate_targets(const Options& options, const Context& context, const Tensor& target) {
  const int64_t rows = target.size();
  const Tensor mask = context.output(3, {ceil_div(rows, 8)}), local = context.output(4, {rows});
  require(mask.present && local.present, "target_mask and masked_target are required outputs");
  require(local.dtype == target.dtype, "masked_target must have the dtype of target");
  uint8_t* bits = static_cast<uint8_t*>(mask.data);
  std::fill_n(bits, mask.size(), 0);
  std::vector<int64_t> columns(rows);
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t label = label_at(target, row);
    const bool owned = label >= options.start && label < options.end;
    const int64_t column = owned ? label - options.start : 0;
    columns[row] = owned ? column : kOtherShard;
    bits[row / 8] |= !owned << row % 8;
    if (local.dtype == DType::kInt64) {
      static_cast<int64_t*>(local.data)[row] = column;
    } else {
      static_cast<int32_t*>(local.data)[row] = static_cast<int32_t>(column);
    }
  }
  return columns;
}

void write_logits(const Head& head, const simd::Tile& tile, const Tensor& out, int64_t first) {
  const auto narrow = simd::loops_for<simd::VectorLoops>(out.dtype).narrow;
  float row[kTileClasses];
  for (int64_t token = 0; token < tile.tokens; ++token) {
    for (int64_t c = 0; c < tile.classes; ++c) row[c] = tile.logits[c * kTileTokens + token];
    narrow(row, out.at(first + token * head.classes), tile.classes);
  }
}

void compute(const Options& options, const Context& context) {
  const Head head(context, context.input(0), context.input(1), context.input(3));
  const Tensor target = context.input(2);
  const int64_t rows = head.tokens;
  require(target.present && target.shape == Shape{rows}, "target has shape ", target.shape, ", but input has ",
          rows, " rows");
  require(options.end - options.start <= head.classes, "the vocabulary range is longer than the ", head.classes,
          " rows of weight");
  const Tensor max = context.output(0, {rows}), sum = context.output(1, {rows}),
               predicted = context.output(2, {rows});
  require(max.present && sum.present && predicted.present, "the three row statistics are required outputs");
  const Tensor logits = context.output(5, options.logits_out ? Shape{rows, head.classes} : Shape{0});
  require(options.logits_out || !logits.present, "the logits output needs vocab_parallel_logits_out_flag");
  require(!logits.present || logits.dtype == context.input(0).dtype, "the logits must have the dtype of input");
  const std::vector<int64_t> columns = locate_targets(options, context, target);

  // Tasks that run together share their weights, which then leave memory only once.
  const int64_t segments = ceil_div(head.classes, kSegment);
  const simd::StatisticsLoops& statistics = simd::statistics_loops();
  std::vector<simd::RowStatistics> parts(segments * rows);
  context.parallel_for(segments * head.token_blocks, 1, [&](int64_t task, int64_t) {
    const int64_t segment = task / head.token_blocks, first_token = task % head.token_blocks * kTileTokens;
    const Scratch scratch(Head::kTileSize);
    simd::TileStatistics running;
    statistics.start(running);
    const int64_t last = std::min((segment + 1) * kSegment, head.classes);
    for (int64_t first_class = segment * kSegment; first_class < last; first_class += kTileClasses) {
      const simd::Tile tile = head.project(first_token, first_class, scratch.get());
      statistics.fold(tile, running);
      for (int64_t token = 0; token < tile.tokens; ++token) {
        const int64_t c = columns[first_token + token] - first_class;
        if (c >= 0 && c < tile.classes) predicted.floats()[first_token + token] = tile.logits[c * kTileTokens + token];
      }
      if (logits.present) write_logits(head, tile, logits, first_token * head.classes + first_class);
    }
    statistics.finish(running, std::min(kTileTokens, rows - first_token), &parts[segment * rows + first_token]);
  });
  context.parallel_for(rows, kRowsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const simd::RowStatistics whole = statistics.merge(&parts[row], segments, rows);
      max.floats()[row] = whole.max;
      sum.floats()[row] = whole.sums.exp;
      predicted.floats()[row] = columns[row] == kOtherShard ? 0 : predicted.floats()[row] - simd::shift_for(whole.max);
    }
  });
}

Kernel make_kernel(const Attributes& attributes) {
  const Options options{attributes.integer("vocab_start_index", -1), attributes.integer("vocab_end_index", -1),
                        attributes.integer("vocab_parallel_logits_out_flag", 0) != 0};
  require(options.start >= 0 && options.start <= options.end,
          "FusedLinearOnlineMaxSum: vocab_start_index and vocab_end_index must give a valid vocabulary range");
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
