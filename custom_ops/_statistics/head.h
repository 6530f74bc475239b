// Shared by the operators that compute an LM head's logits tile by tile.
#pragma once

#include "_kernels/scratch.h"
#include "_statistics/labels.h"
#include "_statistics/loops.h"

namespace opfuse {

using simd::kTileClasses;
using simd::kTileTokens;

struct Span {
  int64_t first, count;
};

// input [tokens, depth], weight [classes, depth] and an optional bias [classes], checked and ready to multiply.
class Head {
 public:
  Head(const Context& context, const Tensor& input, const Tensor& weight, const Tensor& bias)
      : tokens(checked(input, weight, bias).shape[0]),
        depth(input.shape[1]),
        classes(weight.shape[0]),
        token_blocks(ceil_div(tokens, simd::kTileTokens)),
        loops_(simd::loops_for<simd::MatrixLoops>(input.dtype)),
        weight_(weight),
        bias_(bias),
        packed_(simd::packed_size(tokens, depth)) {
    context.parallel_for(tokens, simd::kTileTokens, [&](int64_t begin, int64_t end) {
      loops_.pack(input.at(begin * depth), end - begin, depth, packed_.get() + begin * depth);
    });
  }

  // The tile that starts at these, each a multiple of the tile's size.
  simd::Tile tile_at(int64_t first_token, int64_t first_class, float* logits) const {
    return {logits, std::min(simd::kTileClasses, classes - first_class), std::min(simd::kTileTokens, tokens - first_token)};
  }

  simd::Tile project(int64_t first_token, int64_t first_class, float* logits) const {
    const simd::Tile tile = tile_at(first_token, first_class, logits);
    loops_.project(tile, packed_.get() + first_token * depth, depth, weight_.at(first_class * depth),
                   bias_.present ? bias_.at(first_class) : nullptr);
    return tile;
  }

  static constexpr int64_t kTileSize = simd::kTileClasses * simd::kTileTokens;
  const int64_t tokens, depth, classes, token_blocks;

 private:
  static const Tensor& checked(const Tensor& input, const Tensor& weight, const Tensor& bias) {
    require(input.present && weight.present, "input and weight are required");
    require(weight.dtype == input.dtype && (!bias.present || bias.dtype == input.dtype),
            "input, weight and bias must have one dtype");
    require(input.rank() == 2 && weight.rank() == 2 && input.shape[1] == weight.shape[1],
            "input must be [rows, hidden] and weight [classes, hidden], not ", input.shape, " and ", weight.shape);
    require(weight.shape[0] > 0, "weight must have at least one class");
    require(!bias.present || bias.shape == Shape{weight.shape[0]}, "bias has shape ", bias.shape,
            ", but weight has ", weight.shape[0], " classes");
    return input;
  }

  const simd::MatrixLoops& loops_;
  const Tensor weight_, bias_;
  const Scratch packed_;
};

// The tile's entry for one token's label, or null if another tile has it.
inline float* entry_at(const simd::Tile& tile, int64_t first_class, int64_t token, int64_t label) {
  const bool is_here = label >= first_class && label < first_class + tile.classes;
  return is_here ? tile.logits + (label - first_class) * kTileTokens + token : nullptr;
}

}  // namespace opfuse
