// An LM head's gradients, from G = (softmax - one-hot) * grad. The logits are worked out again, tile by tile.
#include "_kernels/simd/loops.h"
#include "_statistics/head_gradient.h"

namespace opfuse {
namespace {

constexpr int64_t kBlockTokens = 12 * kTileTokens;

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

// Rounds the sums into the output, and clears them for the next block.
void write_out(const Context& context, float* sums, const Tensor& output, int64_t first, int64_t count) {
  context.parallel_for(output.present ? count : 0, 1 << 16, [&](int64_t begin, int64_t end) {
    simd::loops_for<simd::VectorLoops>(output.dtype).narrow(sums + begin, output.at(first + begin), end - begin);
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
  const int64_t most_classes = std::min(kBlockClasses, head.classes);
  Backward backward(context, input, weight, std::min(kBlockTokens, head.tokens), of_input.present, of_weight.present);
  std::vector<float> input_sums(of_input.present * input.size()), weight_sums(of_weight.present * most_classes * depth),
      bias_sums(most_classes);
  const TileSource source = [&](int64_t token, int64_t column, float* storage) { return gradients.tile(token, column, storage); };

  for (int64_t first_class = 0; first_class < head.classes; first_class += kBlockClasses) {
    const Span classes{first_class, std::min(kBlockClasses, head.classes - first_class)};
    for (int64_t first = 0; first < head.tokens; first += kBlockTokens) {
      backward.add({first, std::min(kBlockTokens, head.tokens - first)}, classes, source,
                   {of_input.present ? input_sums.data() + first * depth : nullptr,
                    of_weight.present ? weight_sums.data() : nullptr, of_bias.present ? bias_sums.data() : nullptr});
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
