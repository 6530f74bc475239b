// Reduces each row of a head's logits to its statistics. Each thread holds one tile of logits at a time.
#pragma once

#include "_statistics/head.h"

namespace opfuse {

// One task takes a segment of the classes for one block of tokens, whatever the thread count.
constexpr int64_t kTilesPerSegment = 2;
constexpr int64_t kSegment = kTilesPerSegment * kTileClasses;
// Only this many tokens' segments wait to be merged, so that memory does not grow with tokens times classes.
constexpr int64_t kTokensAtOnce = 16 * kTileTokens;

// Where the tile that starts at a token and a class is kept.
using TileStorage = std::function<float*(int64_t token, int64_t column)>;

// `make_reducer` gives each task a Reducer, which folds in its tiles and finishes into one Part per token.
// `finish` gets each row's number, its merged Part, and its target's entry as `fold` left it, or null if it has none.
template <class MakeReducer, class Finish>
void reduce_head(const Context& context, const Head& head, Span all, const Tensor& target, Vocabulary vocabulary,
                 MakeReducer make_reducer, Finish finish, const TileStorage& storage = nullptr) {
  using Reducer = decltype(make_reducer());
  const int64_t segments = ceil_div(head.classes, kSegment), most = std::min(kTokensAtOnce, all.count);
  std::vector<typename Reducer::Part> parts(segments * most);
  std::vector<int64_t> columns(most);
  std::vector<float> picked(most);
  for (int64_t first = all.first; first < all.first + all.count; first += kTokensAtOnce) {
    const int64_t rows = std::min(kTokensAtOnce, all.first + all.count - first), blocks = ceil_div(rows, kTileTokens);
    for (int64_t row = 0; row < rows; ++row) columns[row] = vocabulary.column_in_shard(label_at(target, first + row));
    // Tasks that run together share their weights, which then leave memory only once.
    context.parallel_for(segments * blocks, 1, [&](int64_t task, int64_t) {
      const int64_t segment = task / blocks, row = task % blocks * kTileTokens, token = first + row;
      const Scratch scratch(storage ? 0 : Head::kTileSize);
      Reducer reducer = make_reducer();
      const int64_t end = std::min((segment + 1) * kSegment, head.classes);
      for (int64_t column = segment * kSegment; column < end; column += kTileClasses) {
        const simd::Tile tile = head.project(token, column, storage ? storage(token, column) : scratch.get());
        reducer.fold(tile, token, column);
        for (int64_t t = 0; t < tile.tokens; ++t) {
          if (const float* logit = entry_at(tile, column, t, columns[row + t])) picked[row + t] = *logit;
        }
      }
      reducer.finish(std::min(kTileTokens, rows - row), &parts[segment * rows + row]);
    });
    context.parallel_for(rows, 2 * kTileTokens, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        finish(first + row, Reducer::merge(&parts[row], segments, rows), columns[row] == kOtherShard ? nullptr : &picked[row]);
      }
    });
  }
}

inline void check_target(const Head& head, const Tensor& target, Vocabulary vocabulary) {
  require(target.present && target.shape == Shape{head.tokens}, "target has shape ", target.shape, ", but input has ",
          head.tokens, " rows");
  require(vocabulary.end - vocabulary.start <= head.classes, "the vocabulary range is longer than the ", head.classes,
          " rows of weight");
}

}  // namespace opfuse
