// All row statistics of a head's tiles, and their gradient.
#pragma once

#include "_statistics/head_statistics.h"
#include "row_statistics/operands.h"

namespace opfuse {

// A Reducer for `reduce_head`. It leaves z in each tile.
class AllReducer {
 public:
  using Part = simd::AllStatistics;

  explicit AllReducer(const simd::ScanOptions& options) : options_(options) {}

  void fold(const simd::Tile& tile, int64_t, int64_t first_class) {
    simd::all_statistics_loops().scan_tile(tile, first_class, options_, tiles_ + count_++ * kTileTokens);
  }
  void finish(int64_t tokens, Part* parts) const {
    for (int64_t token = 0; token < tokens; ++token) parts[token] = merge(tiles_ + token, count_, kTileTokens);
  }
  static Part merge(const Part* parts, int64_t count, int64_t stride) {
    return simd::all_statistics_loops().merge(parts, count, stride);
  }

 private:
  const simd::ScanOptions& options_;
  int64_t count_ = 0;
  Part tiles_[kTilesPerSegment * kTileTokens];
};

// What gives one row's gradient, by the formula in gradient.py. `target` and `argmax` are columns, or kOtherShard.
struct Coefficients {
  float max, of_total, of_weighted, of_sum, of_predicted, of_largest;
  int64_t target, argmax;
};

// Turns a tile of z into the gradient of the raw logits. `rows` starts at the tile's first token.
inline void differentiate(const simd::Tile& tile, int64_t first_class, const simd::ScanOptions& options,
                          const Coefficients* rows) {
  const auto within = [&](int64_t column) {
    return column >= first_class && column < first_class + tile.classes ? float(column - first_class) : -1.0f;
  };
  simd::TileCoefficients tokens = {};
  for (int64_t t = 0; t < tile.tokens; ++t) {
    const Coefficients& row = rows[t];
    tokens.shift[t] = simd::shift_for(row.max);
    tokens.of_power[t] = row.of_total + row.of_weighted;
    tokens.of_weighted[t] = row.of_weighted;
    tokens.of_sum[t] = row.of_sum;
    tokens.of_predicted[t] = row.of_predicted;
    tokens.of_largest[t] = row.of_largest;
    tokens.target[t] = within(row.target);
    tokens.argmax[t] = within(row.argmax);
  }
  simd::all_statistics_loops().differentiate(tile, first_class, options, tokens);
}

}  // namespace opfuse
