// All statistics of a row of scaled or capped logits, and their gradient. A plain loss has faster loops in _statistics/.
#pragma once

#include "_statistics/loops.h"

namespace opfuse::simd {

// z = scale * raw, or with a softcap other than 0, z = softcap * tanh(scale * raw / softcap).
struct Cap {
  float scale, softcap;
};

struct ScanOptions {
  Cap cap;
  bool entropy_skips_masked;
  const float* class_weight;  // from the row's first column on; null for weights of 1
};

// With s = z - shift, and w the class's weight: the sums of exp(s), exp(s) * s, w * s and w.
template <class Number>
struct AllSums {
  Number exp, weighted, logits, weights;
};

// Of a row, or of a part of one. The sums' shift is shift_for(max).
struct AllStatistics {
  int64_t argmax;  // the first column of the row that holds `max`
  float max;       // skips NaN
  bool holds_nan, starts_with_nan;
  AllSums<float> sums;
};

// For each token of a tile, the gradient of z is
// exp(s) * (of_power + of_weighted * s) + of_sum * w + of_predicted * onehot(target) + of_largest * onehot(argmax).
struct TileCoefficients {
  using PerToken = float[kTileTokens];
  PerToken shift, of_power, of_weighted, of_sum, of_predicted, of_largest;
  PerToken target, argmax;  // classes of the tile, or -1
};

// Only `scan_row` reads another dtype than float32. `first` is the column at which the logits start.
struct AllStatisticsLoops {
  AllStatistics (*scan_row)(const void* raw, int64_t first, int64_t count, const ScanOptions& options);
  // Gives one entry per token, and leaves z in the tile.
  void (*scan_tile)(const Tile& raw, int64_t first, const ScanOptions& options, AllStatistics* rows);
  // The statistics of a row, from those of its `count` parts, which are in order and lie `stride` apart.
  AllStatistics (*merge)(const AllStatistics* parts, int64_t count, int64_t stride);
  // These two give the very z that the scans see.
  float (*cap_one)(float raw, Cap cap);
  void (*cap_tile)(const Tile& raw, Cap cap);
  // Turns z into the gradient of the raw logits. That is 0 for a token whose coefficients are, even if z is NaN.
  void (*differentiate)(const Tile& tile, int64_t first, const ScanOptions& options, const TileCoefficients& tokens);
};

static inline const AllStatisticsLoops& all_statistics_loops(DType dtype = DType::kFloat32) {
  return loops_for<AllStatisticsLoops>(dtype);
}

}  // namespace opfuse::simd
