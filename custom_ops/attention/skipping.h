// Which tiles need no work: those whose weights are provably all 0, and multiply only finite values.
#pragma once

#include "_kernels/simd/activations.h"
#include "attention/blocks.h"

namespace opfuse::simd {
namespace {

// How many columns are scanned at once.
constexpr int64_t kScanTiles = 16, kScanColumns = kScanTiles * kTile;

OPFUSE_INLINE Vec nan_as_infinity(Vec v) { return min(v, splat(kInfinity)); }

void summarise_span(const Matrices& term, int64_t rows, int64_t columns, bool may_give_up, TileSummary* summaries) {
  const int64_t tiles = (columns + kTile - 1) / kTile;
  alignas(64) float line[kScanColumns];
  Vec highest[kScanTiles], largest[kScanTiles];
  for (int64_t tile = 0; tile < tiles; ++tile) highest[tile] = splat(-kInfinity), largest[tile] = Vec{};
  for (int64_t row = 0; row < rows; ++row) {
    read_rows(corner(term, 0, 0, row), 1, columns, line, 0);
    for (int64_t i = columns; i < tiles * kTile; ++i) line[i] = line[columns - 1];
    for (int64_t tile = 0; tile < tiles; ++tile) {
      for (int64_t i = 0; i < kTile; i += kLanes) {
        const Vec values = nan_as_infinity(load(line + tile * kTile + i));
        highest[tile] = max(highest[tile], values);
        largest[tile] = max(largest[tile], magnitude(values));
      }
    }
    if (row != 0 && row != rows - 1) continue;
    bool gives_up = may_give_up;
    for (int64_t tile = 0; tile < tiles; ++tile) {
      summaries[tile] = {max_of_lanes(highest[tile]), max_of_lanes(largest[tile]) == 0};
      gives_up = gives_up && summaries[tile].highest > kHiding && !summaries[tile].is_zero;
    }
    if (gives_up) {
      for (int64_t tile = 0; tile < tiles; ++tile) summaries[tile].highest = kInfinity;
      return;
    }
  }
}

void summarise(const Matrices& term, int64_t batch, int64_t head, Span rows, int64_t columns, bool may_give_up,
               TileSummary* summaries) {
  for (int64_t first = 0; first < columns; first += kScanColumns) {
    summarise_span(corner(term, batch, head, rows.first, first), rows.count, smaller(kScanColumns, columns - first),
                   may_give_up, summaries + first / kTile);
  }
}

float largest_element(const Matrices& matrix, int64_t rows, int64_t columns) {
  constexpr int64_t kRows = 16;
  alignas(64) float block[kRows * kTile];
  Vec largest = {};
  for (int64_t row = 0; row < rows; row += kRows) {
    for (int64_t column = 0; column < columns; column += kTile) {
      const int64_t height = smaller(kRows, rows - row), width = whole_vectors(smaller(kTile, columns - column));
      read_rows(corner(matrix, 0, 0, row, column), height, smaller(kTile, columns - column), block, width);
      for (int64_t i = 0; i < height * width; i += kLanes) largest = max(largest, nan_as_infinity(magnitude(load(block + i))));
    }
  }
  return max_of_lanes(largest);
}

float key_magnitude(const AttentionJob& job, int64_t batch, int64_t key_head) {
  if (largest_element(corner(job.value, batch, key_head, 0), job.keys, job.value_size) == kInfinity) return kInfinity;
  return largest_element(corner(job.key, batch, key_head, 0), job.keys, job.head_size);
}

struct TilePlace {
  int64_t batch, head;
  Span queries, keys;
};

TileSummary summary_of(const Term& term, const TilePlace& tile) {
  if (!term.values.data) return {0, true};
  return term.summaries[tile.batch * term.batch_stride + tile.head * term.head_stride +
                        tile.queries.first / kTile * term.row_stride + tile.keys.first / kTile * term.column_stride];
}

// No score of the tile is above this, if no scaled product is above `product`. It may be NaN.
float highest_score(const AttentionJob& job, const TilePlace& tile, float product) {
  float highest = (job.softcap > 0 && product < kInfinity ? job.softcap : product) + summary_of(job.terms[kBias], tile).highest;
  const TileSummary mask = summary_of(job.terms[kMask], tile);
  if (!mask.is_zero && (mask.highest < 0 || !(job.mask_value <= highest))) {
    highest = highest < kInfinity ? job.mask_value : highest;
  }
  highest += summary_of(job.terms[kSecondBias], tile).highest;
  const int64_t last_seen = tile.queries.first + tile.queries.count - 1 + job.causal_offset;
  return job.causal && tile.keys.first > last_seen ? highest - kInfinity : highest;
}

}  // namespace
}  // namespace opfuse::simd
