// A float32 head's losses and gradients together, for opfuse.torch. It keeps the logits of a few hundred tokens
// until their gradients are done, which saves the fourth matrix product that separate passes need.
#include "_statistics/head_gradient.h"
#include "row_statistics/tiles.h"

namespace opfuse {
namespace {

constexpr int64_t kKeptTokens = 6 * kTileTokens;

struct Options {
  simd::ScanOptions scan;
  double label_smoothing, z_loss;
};

class KeptLogits {
 public:
  KeptLogits(const Context& context, const Head& head, const Tensor& target, const Tensor& grad, const Options& options)
      : context_(context), head_(head), target_(target), grad_(grad), options_(options),
        sum_weights_(sum_of_weights(options.scan, head.classes)), down_(ceil_div(head.classes, kTileClasses)),
        tiles_(ceil_div(std::min(kKeptTokens, head.tokens), kTileTokens) * down_ * Head::kTileSize) {}

  // Keeps these tokens' logits, and writes their losses.
  void project(Span tokens, float* losses) {
    reduce_head(
        context_, head_, tokens, target_, {0, head_.classes}, [&] { return AllReducer(options_.scan); },
        [&](int64_t token, const simd::AllStatistics& row, const float* z) { losses[token] = finish(token, row, z); },
        [&](int64_t token, int64_t column) { return storage(token, column); });
  }

  // Turns one kept tile into G.
  simd::Tile gradient(int64_t token, int64_t column) const {
    const simd::Tile tile = head_.tile_at(token, column, storage(token, column));
    differentiate(tile, column, options_.scan, rows_ + token % kKeptTokens);
    return tile;
  }

 private:
  // Returns the token's loss, and keeps the coefficients of its gradient. `z` is its target's logit, if it has one.
  float finish(int64_t token, const simd::AllStatistics& row, const float* z) {
    const int64_t label = z ? label_at(target_, token) : kOtherShard;
    const float* weights = options_.scan.class_weight;
    const double share = (1 - options_.label_smoothing) * (weights && z ? weights[label] : 1),
                 spread = options_.label_smoothing / head_.classes, grad = grad_.floats()[token];
    const double shift = simd::shift_for(maximum_of(row)), log_total = std::log(double{row.sums.exp});
    double loss = share * (log_total - ((z ? *z : 0) - shift)), of_softmax = share + spread * sum_weights_;
    // Terms that are not asked for may be infinite.
    if (spread) loss += spread * (sum_weights_ * log_total - row.sums.logits);
    if (options_.z_loss) {
      const double log_sum = log_total + shift;
      loss += options_.z_loss * log_sum * log_sum;
      of_softmax += 2 * options_.z_loss * log_sum;
    }
    rows_[token % kKeptTokens] = {row.max, float(grad * of_softmax / row.sums.exp), 0, float(-grad * spread),
                                  float(-grad * share), 0, label, kOtherShard};
    return loss;
  }

  float* storage(int64_t token, int64_t column) const {
    return tiles_.get() + (token % kKeptTokens / kTileTokens * down_ + column / kTileClasses) * Head::kTileSize;
  }

  const Context& context_;
  const Head& head_;
  const Tensor target_, grad_;
  const Options options_;
  const double sum_weights_;
  const int64_t down_;
  const Scratch tiles_;
  Coefficients rows_[kKeptTokens];
};

void compute(Options options, const Context& context) {
  const Tensor grad = context.input(0), input = context.input(1), weight = context.input(2), target = context.input(3);
  const Head head(context, input, weight, context.input(4));
  require(grad.present && target.present && grad.shape == Shape{head.tokens} && target.shape == grad.shape,
          "grad and target must each have ", head.tokens, " rows");
  options.scan = with_class_weight(options.scan, context.input(5), head.classes);
  const Tensor loss = context.output(0, grad.shape), of_input = context.output(1, input.shape),
               of_weight = context.output(2, weight.shape), of_bias = context.output(3, {head.classes});
  require(loss.present, "the output loss is required");
  for (const Tensor* output : {&loss, &of_input, &of_weight, &of_bias}) {
    context.parallel_for(output->present ? output->size() : 0, 1 << 18,
                         [&](int64_t begin, int64_t end) { std::fill(output->floats() + begin, output->floats() + end, 0.0f); });
  }
  const auto at = [](const Tensor& output, int64_t index) { return output.present ? output.floats() + index : nullptr; };

  KeptLogits logits(context, head, target, grad, options);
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

Kernel make_kernel(const Attributes& attributes) {
  const Options options{read_options("LinearCrossEntropyStep", attributes), attributes.real("label_smoothing", 0),
                        attributes.real("z_loss", 0)};
  require(options.label_smoothing >= 0 && options.label_smoothing <= 1,
          "LinearCrossEntropyStep: label_smoothing must be from 0 to 1, not ", options.label_smoothing);
  require(options.z_loss >= 0 && std::isfinite(options.z_loss),
          "LinearCrossEntropyStep: z_loss must be finite and not negative, not ", options.z_loss);
  return [options](const Context& context) { compute(options, context); };
}

const bool defined = [] {
  const Operand real{DType::kFloat32}, optional{DType::kFloat32, true};
  for (DType label : kLabelTypes) {
    define({"LinearCrossEntropyStep", {real, real, real, {label}, optional, optional}, {real, optional, optional, optional}, make_kernel});
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
