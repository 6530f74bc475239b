// An LM head's gradients. G = (softmax - one-hot) * grad exists one block at a time, and feeds both products
// before the next block replaces it. Every sum has a fixed order, whatever the thread count.
#include <numeric>

#include "ops/head.h"

namespace opfuse {
namespace {

using simd::kTileClasses;
using simd::kTileTokens;

constexpr int64_t kBlockTokens = 12 * kTileTokens;
constexpr int64_t kBlockClasses = 6 * kTileClasses;
// Both products put the hidden size on the lanes, this much at a time.
constexpr int64_t kStrip = kTileTokens;

struct Span {
  int64_t first, count;
};

// sums[rows][width] += left[rows][depth] * right[depth][width], in float32 tiles.
class Product {
 public:
  Product(int64_t width, int64_t most_depth)
      : width_(width), strips_(ceil_div(width, kStrip)), right_(strips_ * kStrip * most_depth) {}

  // Takes these rows of `matrix` as the right factor.
  void set_right(const Context& context, const Tensor& matrix, Span rows) {
    depth_ = rows.count;
    context.parallel_for(width_, kStrip, [&](int64_t begin, int64_t end) {
      simd::routines_for(matrix.dtype)
          .pack_columns(matrix.at(rows.first * width_ + begin), width_, end - begin, depth_, right_.get() + begin * depth_);
    });
  }

  int64_t tasks(int64_t rows) const { return ceil_div(rows, kTileClasses) * strips_; }

  void add(int64_t task, const float* left, int64_t rows, float* sums) const {
    const int64_t first = task / strips_ * kTileClasses, begin = task % strips_ * kStrip;
    const int64_t lanes = std::min(kStrip, width_ - begin);
    const Scratch scratch(Head::kTileSize);
    const simd::Tile tile{scratch.get(), std::min(kTileClasses, rows - first), std::max(lanes, simd::kMinLanes)};
    simd::best().float32.project(tile, right_.get() + begin * depth_, depth_, left + first * depth_, nullptr);
    for (int64_t row = 0; row < tile.classes; ++row) {
      float* target = sums + (first + row) * width_ + begin;
      for (int64_t lane = 0; lane < lanes; ++lane) target[lane] += tile.logits[row * kTileTokens + lane];
    }
  }

 private:
  const int64_t width_, strips_;
  const Scratch right_;
  int64_t depth_ = 0;
};

// G, tile by tile.
class LogitGradients {
 public:
  LogitGradients(const Context& context, const Head& head)
      : head_(head), grad_(context.input(0)), mask_(context.input(3)), target_(context.input(4)),
        max_(context.input(5)), sum_(context.input(6)), softmax_(context.input(7)) {
    require(grad_.present && mask_.present && target_.present, "grad, target_mask and masked_target are required");
    require(softmax_.present || (max_.present && sum_.present), "it needs softmax, or both logits_max and sum_expLogits");
    const auto expect = [](const char* name, const Tensor& tensor, const Shape& shape) {
      require(!tensor.present || tensor.shape == shape, name, " must have shape ", shape, ", not ", tensor.shape);
    };
    const int64_t rows = head.tokens;
    expect("grad", grad_, {rows});
    expect("target_mask", mask_, {mask_.dtype == DType::kBool ? rows : ceil_div(rows, 8)});
    expect("masked_target", target_, {rows});
    expect("logits_max", max_, {rows});
    expect("sum_expLogits", sum_, {rows});
    expect("softmax", softmax_, {rows, head.classes});
  }

  simd::Tile tile(int64_t first_token, int64_t first_class, float* storage) const {
    const simd::Tile tile = softmax_.present ? copy(first_token, first_class, storage)
                                             : recompute(first_token, first_class, storage);
    const uint8_t* flags = static_cast<const uint8_t*>(mask_.data);
    for (int64_t token = 0, row = first_token; token < tile.tokens; ++token, ++row) {
      const bool masked = mask_.dtype == DType::kBool ? flags[row] : flags[row / 8] >> row % 8 & 1;
      const int64_t column = label_at(target_, row);
      if (masked || column < first_class || column >= first_class + tile.classes) continue;
      tile.logits[(column - first_class) * kTileTokens + token] -= grad_.floats()[row];
    }
    return tile;
  }

 private:
  simd::Tile recompute(int64_t first_token, int64_t first_class, float* storage) const {
    const simd::Tile tile = head_.project(first_token, first_class, storage);
    float maxima[kTileTokens] = {}, factors[kTileTokens] = {};
    for (int64_t token = 0, row = first_token; token < tile.tokens; ++token, ++row) {
      maxima[token] = max_.floats()[row];
      factors[token] = grad_.floats()[row] / sum_.floats()[row];
    }
    simd::best().exponentiate(tile, maxima, factors);
    return tile;
  }

  simd::Tile copy(int64_t first_token, int64_t first_class, float* storage) const {
    const simd::Tile tile = head_.tile_at(first_token, first_class, storage);
    for (int64_t token = 0, row = first_token; token < tile.tokens; ++token, ++row) {
      const float* source = softmax_.floats() + row * head_.classes + first_class;
      for (int64_t c = 0; c < tile.classes; ++c) tile.logits[c * kTileTokens + token] = source[c] * grad_.floats()[row];
    }
    return tile;
  }

  const Head& head_;
  const Tensor grad_, mask_, target_, max_, sum_, softmax_;
};

// One block of G in the two layouts that the products read. Either may be null.
struct Block {
  Span tokens, classes;
  float *by_class, *by_token;

  void fill(const Context& context, const LogitGradients& gradients) const {
    const int64_t across = ceil_div(tokens.count, kTileTokens);
    context.parallel_for(across * ceil_div(classes.count, kTileClasses), 1, [&](int64_t task, int64_t) {
      const int64_t token = task % across * kTileTokens, column = task / across * kTileClasses;
      const Scratch scratch(Head::kTileSize);
      const simd::Tile tile = gradients.tile(tokens.first + token, classes.first + column, scratch.get());
      for (int64_t c = 0; by_class && c < tile.classes; ++c) {
        std::copy_n(tile.logits + c * kTileTokens, tile.tokens, by_class + (column + c) * tokens.count + token);
      }
      // Bands of classes, so that the tile's cache lines are read while they are in L1.
      for (int64_t band = 0; by_token && band < tile.classes; band += 32) {
        for (int64_t t = 0; t < tile.tokens; ++t) {
          float* row = by_token + (token + t) * classes.count + column;
          for (int64_t c = band; c < std::min(band + 32, tile.classes); ++c) row[c] = tile.logits[c * kTileTokens + t];
        }
      }
    });
  }
};

// Rounds the sums into the output, and clears them for the next block.
void write_out(const Context& context, float* sums, const Tensor& output, int64_t first, int64_t count) {
  context.parallel_for(output.present ? count : 0, 1 << 16, [&](int64_t begin, int64_t end) {
    simd::routines_for(output.dtype).narrow(sums + begin, output.at(first + begin), end - begin);
    std::fill(sums + begin, sums + end, 0.0f);
  });
}

void compute(const Context& context) {
  const Tensor input = context.input(1), weight = context.input(2), bias = context.input(8);
  const Head head(context, input, weight, bias);
  const LogitGradients gradients(context, head);
  // An output that the node leaves out is not computed.
  const Tensor of_input = context.output(0, input.shape), of_weight = context.output(1, weight.shape),
               of_bias = context.output(2, {head.classes});
  for (const Tensor* output : {&of_input, &of_weight, &of_bias}) {
    require(!output->present || output->dtype == input.dtype, "the gradients must have the dtype of input");
  }

  const int64_t depth = head.depth;
  const int64_t most_tokens = std::min(kBlockTokens, head.tokens), most_classes = std::min(kBlockClasses, head.classes);
  const bool wants_by_class = of_weight.present || of_bias.present;
  const Scratch by_class(wants_by_class * most_tokens * most_classes), by_token(of_input.present * most_tokens * most_classes);
  Product to_input(of_input.present ? depth : 0, most_classes), to_weight(of_weight.present ? depth : 0, most_tokens);
  std::vector<float> input_sums(of_input.present * input.size()), weight_sums(of_weight.present * most_classes * depth),
      bias_sums(most_classes);

  for (int64_t first_class = 0; first_class < head.classes; first_class += kBlockClasses) {
    const Span classes{first_class, std::min(kBlockClasses, head.classes - first_class)};
    to_input.set_right(context, weight, classes);
    for (int64_t first_token = 0; first_token < head.tokens; first_token += kBlockTokens) {
      const Span tokens{first_token, std::min(kBlockTokens, head.tokens - first_token)};
      const Block block{tokens, classes, wants_by_class ? by_class.get() : nullptr, of_input.present ? by_token.get() : nullptr};
      block.fill(context, gradients);
      to_weight.set_right(context, input, tokens);
      const int64_t long_tasks = to_input.tasks(tokens.count);
      context.parallel_for(long_tasks + to_weight.tasks(classes.count), 1, [&](int64_t task, int64_t) {
        if (task < long_tasks) return to_input.add(task, block.by_token, tokens.count, &input_sums[first_token * depth]);
        to_weight.add(task - long_tasks, block.by_class, classes.count, weight_sums.data());
      });
      context.parallel_for(of_bias.present ? classes.count : 0, kTileClasses, [&](int64_t begin, int64_t end) {
        for (int64_t c = begin; c < end; ++c) {
          const float* row = block.by_class + c * tokens.count;
          bias_sums[c] += std::reduce(row, row + tokens.count, 0.0);
        }
      });
    }
    write_out(context, weight_sums.data(), of_weight, first_class * depth, classes.count * depth);
    write_out(context, bias_sums.data(), of_bias, first_class, classes.count);
  }
  write_out(context, input_sums.data(), of_input, 0, input.size());
}

Kernel make_kernel(const Attributes& attributes) {
  require(attributes.real("label_smoothing", 0) == 0, "FusedLinearCrossEntropyLossGrad: label_smoothing must be 0");
  return compute;
}

const bool defined = [] {
  const Operand row{DType::kFloat32}, optional{DType::kFloat32, true};
  for (DType t : kFloatTypes) {
    for (DType mask : {DType::kUInt8, DType::kBool}) {
      for (DType label : kLabelTypes) {
        define({"FusedLinearCrossEntropyLossGrad", {row, {t}, {t}, {mask}, {label}, optional, optional, optional, {t, true}},
                {{t, true}, {t, true}, {t, true}}, make_kernel});
      }
    }
  }
  return true;
}();

}  // namespace
}  // namespace opfuse
