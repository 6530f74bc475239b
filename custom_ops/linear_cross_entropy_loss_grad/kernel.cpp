// An LM head's gradients, from G = (softmax - one-hot) * grad. The logits are worked out again, tile by tile.
#include "_statistics/head_gradient.h"

namespace opfuse {
namespace {

// Turns a tile of logits into softmax * grad. The three arrays start at the tile's first token.
void scale_softmax(const simd::Tile& tile, const float* max, const float* sum, const float* grad) {
  float maxima[kTileTokens] = {}, factors[kTileTokens] = {};
  for (int64_t token = 0; token < tile.tokens; ++token) maxima[token] = max[token], factors[token] = grad[token] / sum[token];
  simd::statistics_loops().exponentiate(tile, maxima, factors);
}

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
      float* entry = entry_at(tile, first_class, token, label_at(target_, row));
      if (entry && !masked) *entry -= grad_.floats()[row];
    }
    return tile;
  }

 private:
  simd::Tile recompute(int64_t first_token, int64_t first_class, float* storage) const {
    const simd::Tile tile = head_.project(first_token, first_class, storage);
    scale_softmax(tile, max_.floats() + first_token, sum_.floats() + first_token, grad_.floats() + first_token);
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

void compute(const Context& context) {
  const Tensor input = context.input(1), weight = context.input(2), bias = context.input(8);
  const Head head(context, input, weight, bias);
  const LogitGradients gradients(context, head);
  write_gradients(context, input, weight,
                  [&](int64_t token, int64_t column, float* storage) { return gradients.tile(token, column, storage); });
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
