// A float32 head's losses and gradients together, for opfuse.torch. It keeps the logits of a few hundred tokens
// until their gradients are done, which saves the fourth matrix product that separate passes need.
#include <cmath>

#include "_statistics/head_gradient.h"

namespace opfuse {
namespace {

constexpr int64_t kKeptTokens = 6 * kTileTokens;

class KeptLogits {
 public:
  KeptLogits(const Context& context, const Head& head, const Tensor& target, const Tensor& grad)
      : context_(context), head_(head), target_(target), grad_(grad), down_(ceil_div(head.classes, kTileClasses)),
        tiles_(ceil_div(std::min(kKeptTokens, head.tokens), kTileTokens) * down_ * Head::kTileSize) {}

  // Keeps these tokens' logits, and writes their losses.
  void project(Span tokens, float* losses) {
    const int64_t across = ceil_div(tokens.count, kTileTokens);
    const simd::StatisticsLoops& statistics = simd::statistics_loops();
    std::vector<simd::RowStatistics> parts(down_ * tokens.count);
    context_.parallel_for(across * down_, 1, [&](int64_t task, int64_t) {
      const int64_t token = tokens.first + task % across * kTileTokens, column = task / across * kTileClasses;
      const simd::Tile tile = head_.project(token, column, storage(token, column));
      simd::TileStatistics running;
      statistics.start(running);
      statistics.fold(tile, running);
      statistics.finish(running, tile.tokens, &parts[task / across * tokens.count + token - tokens.first]);
      for (int64_t t = 0; t < tile.tokens; ++t) {
        if (const float* logit = entry_at(tile, column, t, label_at(target_, token + t))) losses[token + t] = *logit;
      }
    });
    context_.parallel_for(tokens.count, kTileTokens, [&](int64_t begin, int64_t end) {
      for (int64_t t = begin; t < end; ++t) {
        const simd::RowStatistics row = statistics.merge(&parts[t], down_, tokens.count);
        max_[t] = simd::shift_for(row.max);
        sum_[t] = row.sums.exp;
        losses[tokens.first + t] = std::log(sum_[t]) - (losses[tokens.first + t] - max_[t]);
      }
    });
  }

  // Turns one kept tile into G.
  simd::Tile gradient(int64_t token, int64_t column) const {
    const simd::Tile tile = head_.tile_at(token, column, storage(token, column));
    scale_softmax(tile, max_ + token % kKeptTokens, sum_ + token % kKeptTokens, grad_.floats() + token);
    for (int64_t t = 0; t < tile.tokens; ++t) {
      if (float* entry = entry_at(tile, column, t, label_at(target_, token + t))) *entry -= grad_.floats()[token + t];
    }
    return tile;
  }

 private:
  float* storage(int64_t token, int64_t column) const {
    return tiles_.get() + (token % kKeptTokens / kTileTokens * down_ + column / kTileClasses) * Head::kTileSize;
  }

  const Context& context_;
  const Head& head_;
  const Tensor target_, grad_;
  const int64_t down_;
  const Scratch tiles_;
  float max_[kKeptTokens], sum_[kKeptTokens];
};

void compute(const Context& context) {
  const Tensor grad = context.input(0), input = context.input(1), weight = context.input(2), target = context.input(3);
  const Head head(context, input, weight, context.input(4));
  require(grad.present && target.present && grad.shape == Shape{head.tokens} && target.shape == grad.shape,
          "grad and target must each have ", head.tokens, " rows");
  const Tensor loss = context.output(0, grad.shape), of_input = context.output(1, input.shape),
               of_weight = context.output(2, weight.shape), of_bias = context.output(3, {head.classes});
  require(loss.present, "the output loss is required");
  for (const Tensor* output : {&loss, &of_input, &of_weight, &of_bias}) {
    context.parallel_for(output->present ? output->size() : 0, 1 << 18,
                         [&](int64_t begin, int64_t end) { std::fill(output->floats() + begin, output->floats() + end, 0.0f); });
  }
  const auto at = [](const Tensor& output, int64_t index) { return output.present ? output.floats() + index : nullptr; };

  KeptLogits logits(context, head, target, grad);
  Backward backward(context, input, weight, std::min(kKeptTokens, head.tokens), of_input.present, of_weight.present);
  const TileSource source = [&](int64_t token, int64_t column, float*) { return logits.gradient(token, column); };
  for (int64_t token = 0; token < head.tokens; token += kKeptTokens) {
    const Span tokens{token, std::min(kKeptTokens, head.tokens - token)};
    logits.project(tokens, loss.floats());
    for (int64_t column = 0; column < head.classes; column += kBlockClasses) {
      backward.add(tokens, {column, std::min(kBlockClasses, head.classes - column)}, source,
                   {at(of_input, token * head.depth), at(of_weight, column * head.depth), at(of_bias, column)});
    }
  }
}

const bool defined = [] {
  const Operand real{DType::kFloat32}, optional{DType::kFloat32, true};
  for (DType label : kLabelTypes) {
    define({"LinearCrossEntropyStep", {real, real, real, {label}, optional}, {real, optional, optional, optional},
            [](const Attributes&) -> Kernel { return compute; }});
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
