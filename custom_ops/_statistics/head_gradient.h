// Shared by the operators that turn G, the gradient of a head's logits, into those of its operands.
// G exists one block at a time, and every sum has a fixed order, whatever the thread count.
#pragma once

#include <numeric>

#include "_kernels/simd/loops.h"
#include "_statistics/head.h"

namespace opfuse {

constexpr int64_t kBlockTokens = 12 * kTileTokens;
constexpr int64_t kBlockClasses = 6 * kTileClasses;
// Both products put the hidden size on the lanes, this much at a time.
constexpr int64_t kStrip = kTileTokens;

// sums[rows][width] += left[rows][depth] * right[depth][width], in float32 tiles.
class Product {
 public:
  Product(int64_t width, int64_t most_depth)
      : width_(width), strips_(ceil_div(width, kStrip)), right_(strips_ * kStrip * most_depth) {}

  // Takes these rows of `matrix` as the right factor.
  void set_right(const Context& context, const Tensor& matrix, Span rows) {
    if (rows.first == first_row_) return;
    first_row_ = rows.first, depth_ = rows.count;
    context.parallel_for(width_, kStrip, [&](int64_t begin, int64_t end) {
      simd::loops_for<simd::MatrixLoops>(matrix.dtype)
          .pack_columns(matrix.at(rows.first * width_ + begin), width_, end - begin, depth_, right_.get() + begin * depth_);
    });
  }

  int64_t tasks(int64_t rows) const { return ceil_div(rows, kTileClasses) * strips_; }

  void add(int64_t task, const float* left, int64_t rows, float* sums) const {
    // Neighbouring tasks share a strip, since the product prefetches only its left factor.
    const int64_t down = ceil_div(rows, kTileClasses), first = task % down * kTileClasses, begin = task / down * kStrip;
    const int64_t lanes = std::min(kStrip, width_ - begin);
    const int64_t count = std::min(kTileClasses, rows - first);
    const float *left_rows = left + first * depth_, *strip = right_.get() + begin * depth_;
    const simd::MatrixLoops& loops = simd::loops_for<simd::MatrixLoops>(DType::kFloat32);
    if (lanes == kStrip) return loops.accumulate({sums + first * width_ + begin, count, lanes}, width_, strip, depth_, left_rows);
    const Scratch scratch(Head::kTileSize);
    const simd::Tile tile{scratch.get(), count, std::max(lanes, simd::kMinLanes)};
    loops.project(tile, strip, depth_, left_rows, nullptr);
    for (int64_t row = 0; row < tile.classes; ++row) {
      float* target = sums + (first + row) * width_ + begin;
      for (int64_t lane = 0; lane < lanes; ++lane) target[lane] += tile.logits[row * kTileTokens + lane];
    }
  }

 private:
  const int64_t width_, strips_;
  const Scratch right_;
  int64_t first_row_ = -1, depth_ = 0;
};

// Where one block's results are added: at its first token or class. Null for what is not wanted.
struct Sums {
  float *input, *weight, *bias;
};

// Gives the tile of G that starts at a token and a class. It may use the storage for it.
using TileSource = std::function<simd::Tile(int64_t token, int64_t column, float* storage)>;

class Backward {
 public:
  Backward(const Context& context, const Tensor& input, const Tensor& weight, int64_t most_tokens, int64_t most_classes,
           bool wants_input, bool wants_weight)
      : context_(context), input_(input), weight_(weight),
        most_classes_(std::min(most_classes, weight.shape[0])),
        by_class_(most_tokens * most_classes_), by_token_(wants_input * most_tokens * most_classes_),
        to_input_(wants_input * input.shape[1], most_classes_), to_weight_(wants_weight * input.shape[1], most_tokens) {}

  void add(Span tokens, Span classes, const TileSource& source, Sums sums) {
    lay_out(tokens, classes, source, sums.weight || sums.bias ? by_class_.get() : nullptr,
            sums.input ? by_token_.get() : nullptr);
    to_input_.set_right(context_, weight_, classes);
    to_weight_.set_right(context_, input_, tokens);
    const int64_t long_tasks = to_input_.tasks(tokens.count);
    context_.parallel_for(long_tasks + to_weight_.tasks(classes.count), 1, [&](int64_t task, int64_t) {
      if (task < long_tasks) return to_input_.add(task, by_token_.get(), tokens.count, sums.input);
      to_weight_.add(task - long_tasks, by_class_.get(), classes.count, sums.weight);
    });
    context_.parallel_for(sums.bias ? classes.count : 0, kTileClasses, [&](int64_t begin, int64_t end) {
      for (int64_t c = begin; c < end; ++c) {
        const float* row = by_class_.get() + c * tokens.count;
        sums.bias[c] += std::reduce(row, row + tokens.count, 0.0);
      }
    });
  }

 private:
  // Writes the block in the layouts that the two products read.
  void lay_out(Span tokens, Span classes, const TileSource& source, float* by_class, float* by_token) const {
    const int64_t across = ceil_div(tokens.count, kTileTokens);
    context_.parallel_for(across * ceil_div(classes.count, kTileClasses), 1, [&](int64_t task, int64_t) {
      const int64_t token = task % across * kTileTokens, column = task / across * kTileClasses;
      const Scratch scratch(Head::kTileSize);
      const simd::Tile tile = source(tokens.first + token, classes.first + column, scratch.get());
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

  const Context& context_;
  const Tensor input_, weight_;
  const int64_t most_classes_;
  const Scratch by_class_, by_token_;
  Product to_input_, to_weight_;
};

// Rounds the sums into the output, and clears them for the next block.
inline void write_out(const Context& context, float* sums, const Tensor& output, int64_t first, int64_t count) {
  context.parallel_for(output.present ? count : 0, 1 << 16, [&](int64_t begin, int64_t end) {
    simd::loops_for<simd::VectorLoops>(output.dtype).narrow(sums + begin, output.at(first + begin), end - begin);
    std::fill(sums + begin, sums + end, 0.0f);
  });
}

// Writes the node's three outputs: the gradients of a Head's input, weight and bias.
inline void write_gradients(const Context& context, const Tensor& input, const Tensor& weight, const TileSource& source) {
  const int64_t tokens = input.shape[0], depth = input.shape[1], all_classes = weight.shape[0];
  // An output that the node leaves out is not computed.
  const Tensor of_input = context.output(0, input.shape), of_weight = context.output(1, weight.shape),
               of_bias = context.output(2, {all_classes});
  for (const Tensor* output : {&of_input, &of_weight, &of_bias}) {
    require(!output->present || output->dtype == input.dtype, "the gradients must have the dtype of input");
  }

  const int64_t most_classes = std::min(kBlockClasses, all_classes);
  Backward backward(context, input, weight, std::min(kBlockTokens, tokens), most_classes, of_input.present, of_weight.present);
  std::vector<float> input_sums(of_input.present * input.size()), weight_sums(of_weight.present * most_classes * depth),
      bias_sums(most_classes);

  for (int64_t first_class = 0; first_class < all_classes; first_class += kBlockClasses) {
    const Span classes{first_class, std::min(kBlockClasses, all_classes - first_class)};
    for (int64_t first = 0; first < tokens; first += kBlockTokens) {
      backward.add({first, std::min(kBlockTokens, tokens - first)}, classes, source,
                   {of_input.present ? input_sums.data() + first * depth : nullptr,
                    of_weight.present ? weight_sums.data() : nullptr, of_bias.present ? bias_sums.data() : nullptr});
    }
    write_out(context, weight_sums.data(), of_weight, first_class * depth, classes.count * depth);
    write_out(context, bias_sums.data(), of_bias, first_class, classes.count);
  }
  write_out(context, input_sums.data(), of_input, 0, input.size());
}

}  // namespace opfuse
