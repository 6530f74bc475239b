// A float32 head's losses and gradients together. It keeps the logits of a few hundred tokens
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

// The tokens' losses, and what turns their logits into G.
class Losses {
 public:
  Losses(const Context& context, const Head& head, const Tensor& target, const Tensor& grad, const Options& options, float* losses)
      : context_(context), head_(head), target_(target), grad_(grad), options_(options),
        sum_weights_(sum_of_weights(options.scan, head.classes)), losses_(losses), rows_(head.tokens) {}

  // Writes these tokens' losses, and leaves their z in the storage if there is one.
  void write(Span tokens, const TileStorage& storage = nullptr) {
    reduce_head(
        context_, head_, tokens, target_, {0, head_.classes}, [&] { return AllReducer(options_.scan); },
        [&](int64_t token, const simd::AllStatistics& row, const float* z) { losses_[token] = finish(token, row, z); }, storage);
  }

  // Turns one tile of z into G.
  simd::Tile gradient(int64_t token, int64_t column, float* z) const {
    const simd::Tile tile = head_.tile_at(token, column, z);
    differentiate(tile, column, options_.scan, &rows_[token]);
    return tile;
  }

  // The same for a tile that was not kept.
  simd::Tile gradient_anew(int64_t token, int64_t column, float* storage) const {
    simd::all_statistics_loops().cap_tile(head_.project(token, column, storage), options_.scan.cap);
    return gradient(token, column, storage);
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
    rows_[token] = {row.max, float(grad * of_softmax / row.sums.exp), 0, float(-grad * spread),
                    float(-grad * share), 0, label, kOtherShard};
    return loss;
  }

  const Context& context_;
  const Head& head_;
  const Tensor target_, grad_;
  const Options options_;
  const double sum_weights_;
  float* const losses_;
  std::vector<Coefficients> rows_;
};

struct Step {
  const Context& context;
  const Head& head;
  const Tensor input, weight;
  const Sums gradients;  // zeros at first

  Sums sums_at(int64_t token, int64_t column) const {
    const auto at = [](float* all, int64_t index) { return all ? all + index : nullptr; };
    return {at(gradients.input, token * head.depth), at(gradients.weight, column * head.depth), at(gradients.bias, column)};
  }

  // One sweep over the weight for each kKeptTokens, whose logits wait in a buffer.
  void run_with_buffer(Losses& losses) const {
    const int64_t most = std::min(kKeptTokens, head.tokens), down = ceil_div(head.classes, kTileClasses);
    const Scratch tiles(ceil_div(most, kTileTokens) * down * Head::kTileSize);
    const TileStorage kept = [&](int64_t token, int64_t column) {
      return tiles.get() + (token % kKeptTokens / kTileTokens * down + column / kTileClasses) * Head::kTileSize;
    };
    const TileSource source = [&](int64_t token, int64_t column, float*) { return losses.gradient(token, column, kept(token, column)); };
    Backward backward(context, input, weight, most, kBlockClasses, gradients.input, gradients.weight);
    for (int64_t token = 0; token < head.tokens; token += kKeptTokens) {
      const Span tokens{token, std::min(kKeptTokens, head.tokens - token)};
      losses.write(tokens, kept);
      for (int64_t column = 0; column < head.classes; column += kBlockClasses) {
        backward.add(tokens, {column, std::min(kBlockClasses, head.classes - column)}, source, sums_at(token, column));
      }
    }
  }

  // A class's row of the weight's gradient has room for as many logits as the hidden size, until it is summed.
  int64_t room_in_gradient() const { return std::min(kBlockTokens, head.depth / kTileTokens * kTileTokens); }

  // Tokens beyond that room cost a fourth product, which the sweeps that are saved repay only for a few.
  bool needs_buffer() const {
    const int64_t room = room_in_gradient();
    return !gradients.weight || room < kKeptTokens || head.tokens > room + room / 2;
  }

  // A single sweep. The first tokens' logits wait in the weight's gradient, and the others' are worked out again.
  void run_in_gradient(Losses& losses) const {
    const Span first{0, std::min(room_in_gradient(), head.tokens)}, others{first.count, head.tokens - first.count};
    const Scratch last_tiles(ceil_div(first.count, kTileTokens) * Head::kTileSize);  // for classes that fill no tile
    const TileStorage kept = [&](int64_t token, int64_t column) {
      float* tiles = column + kTileClasses <= head.classes ? gradients.weight + column * head.depth : last_tiles.get();
      return tiles + token / kTileTokens * Head::kTileSize;
    };
    // Backward takes all tiles of a block before it adds to their classes' gradient.
    const TileSource source = [&](int64_t token, int64_t column, float* storage) {
      if (token >= first.count) return losses.gradient_anew(token, column, storage);
      std::copy_n(kept(token, column), Head::kTileSize, storage);
      std::fill_n(kept(token, column), Head::kTileSize, 0.0f);
      return losses.gradient(token, column, storage);
    };
    losses.write(first, kept);
    losses.write(others);
    constexpr int64_t kClasses = kBlockClasses / 2;  // as a block has up to twice the tokens
    Backward backward(context, input, weight, first.count, kClasses, gradients.input, true);
    for (int64_t column = 0; column < head.classes; column += kClasses) {
      for (const Span tokens : {first, others}) {
        if (tokens.count) backward.add(tokens, {column, std::min(kClasses, head.classes - column)}, source, sums_at(tokens.first, column));
      }
    }
  }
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
  const auto wanted = [](const Tensor& output) { return output.present ? output.floats() : nullptr; };

  Losses losses(context, head, target, grad, options, loss.floats());
  const Step step{context, head, input, weight, {wanted(of_input), wanted(of_weight), wanted(of_bias)}};
  if (step.needs_buffer()) return step.run_with_buffer(losses);
  step.run_in_gradient(losses);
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
