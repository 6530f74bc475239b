// The statistics of a row of logits, and the loops that several loss operators run on them.
#pragma once

#include "_kernels/matrix/loops.h"

namespace opfuse::simd {

// Sums over some logits, from each of which a shift was subtracted. sums.h has their rules.
template <class Number>
struct Sums {
  Number exp;  // of exp(logit - shift); 0 where all logits are -inf
};

// Of a row, or of a part of one. The sums' shift is shift_for(max). A NaN among the logits makes `max` NaN.
struct RowStatistics {
  float max;
  Sums<float> sums;
};

// Finite for a row of -inf, which then stays -inf and does not become NaN.
static inline float shift_for(float max) { return max < -__FLT_MAX__ ? -__FLT_MAX__ : max; }

// The running statistics of a tile's tokens, laid out for vectors. Only the loops below look inside.
struct TileStatistics {
  float max[kTileTokens];  // skips NaN
  Sums<float[kTileTokens]> sums;
};

// All of these work on float32.
struct StatisticsLoops {
  // The statistics of a row, from those of its `count` parts, which lie `stride` apart.
  RowStatistics (*merge)(const RowStatistics* parts, int64_t count, int64_t stride);
  // Begin with `start`, `fold` in each tile of the same tokens, and `finish` into one entry per token.
  void (*start)(TileStatistics& running);
  void (*fold)(const Tile& tile, TileStatistics& running);
  void (*finish)(const TileStatistics& running, int64_t tokens, RowStatistics* rows);
  // logits = exp(logits - max) * factor, with kTileTokens of each. Subnormal results, which are slow, become 0.
  void (*exponentiate)(const Tile& tile, const float* max, const float* factor);
};

static inline const StatisticsLoops& statistics_loops() { return loops_for<StatisticsLoops>(DType::kFloat32); }

}  // namespace opfuse::simd
