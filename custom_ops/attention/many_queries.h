// Queries lie on the lanes, so a query's maximum and sum need no step across lanes.
#pragma once

#include "attention/scores.h"
#include "attention/skipping.h"

namespace opfuse::simd {
namespace {

// The registers hold 6 rows of this many vectors.
constexpr int kVectors = kRegisters >= 32 ? 4 : 2;

// left[row * row_stride + k * step], by a panel of `depth` rows of kTile lanes.
struct Product {
  const float* left;
  int64_t row_stride, step;
  const float* panel;
  int64_t depth;
  float* out;
  // If not null, what `out` held is kept, times this factor for each lane.
  const float* kept;
};

// Inlining it makes GCC spill a sum.
template <int kRows, int kWidth>
__attribute__((noinline)) void multiply_part(const Product& product, int64_t row, int64_t lane) {
  const int64_t row_stride = product.row_stride, step = product.step;
  const float *left = product.left + row * row_stride, *panel = product.panel + lane;
  Vec sums[kRows][kWidth] = {};
#pragma GCC unroll 1
  for (const float* end = panel + product.depth * kTile; panel != end; panel += kTile, left += step) {
    Vec lanes[kWidth];
#pragma GCC unroll 4
    for (int v = 0; v < kWidth; ++v) lanes[v] = load(panel + v * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = splat(left[r * row_stride]);
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) sums[r][v] = fma(factor, lanes[v], sums[r][v]);
    }
  }
  float* out = product.out + row * kTile + lane;
  const float* kept = product.kept;
#pragma GCC unroll 4
  for (int v = 0; v < kWidth; ++v) {
    if (kept) {
      const Vec factor = load(kept + lane + v * kLanes);
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) sums[r][v] = fma(load(out + r * kTile + v * kLanes), factor, sums[r][v]);
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) store(out + r * kTile + v * kLanes, sums[r][v]);
  }
}

template <int kRows, int kWidth = kVectors>
OPFUSE_INLINE void multiply_lanes(const Product& product, int64_t row, int64_t lane, int64_t lanes_left) {
  if constexpr (kWidth > 1) {
    if (lanes_left <= (kWidth - 1) * kLanes) return multiply_lanes<kRows, kWidth - 1>(product, row, lane, lanes_left);
  }
  multiply_part<kRows, kWidth>(product, row, lane);
}

struct Ahead {
  Upcoming keys, values, term, output;
};

// Rows go in sixes and fours, so up to three rows of padding are computed too.
void multiply(const Product& product, int64_t rows, int64_t lanes, Ahead& ahead) {
  for (int64_t lane = 0; lane < lanes; lane += kVectors * kLanes) {
    for (int64_t row = 0, left = (rows + 3) / 4 * 4; left > 0;) {
      ahead.keys.fetch(1), ahead.values.fetch(1), ahead.term.fetch(3), ahead.output.fetch(1);
      const int64_t taken = left == 4 || left == 8 ? 4 : 6;
      if (taken == 6) {
        multiply_lanes<6>(product, row, lane, lanes - lane);
      } else {
        multiply_lanes<4>(product, row, lane, lanes - lane);
      }
      row += taken, left -= taken;
    }
  }
}

// One tile of queries, on its way through the keys.
struct Panel {
  alignas(64) float max[kTile], sum[kTile];
  Span queries;
  float* scaled;    // [head size][query]
  float* weighted;  // [value size][query]
  // The largest sum of sizes in a scaled query.
  float query_bound;
};

class ManyQueries {
 public:
  ManyQueries(const AttentionJob& job, int64_t batch, int64_t head, Span queries, float* scratch)
      : job_(job), batch_(batch), head_(head), key_head_(head / job.heads_per_key) {
    key_stride_ = padded_row(job.head_size), value_stride_ = padded_row(job.value_size);
    const auto take = [&](int64_t rows) { return (scratch += rows * kTile) - rows * kTile; };
    scores_ = take(kTile), term_ = take(2 * kTile), keys_ = take(key_stride_), values_ = take(value_stride_);
    for (int64_t first = 0; first < queries.count; first += kTile) {
      Panel& panel = panels_[panel_count_++];
      panel.queries = {queries.first + first, smaller(kTile, queries.count - first)};
      panel.scaled = take(key_stride_), panel.weighted = take(value_stride_);
      start(panel);
    }
    ahead_.output = Upcoming(corner(job.output, batch, head, queries.first), queries.count, job.value_size);
  }

  void run() {
    // Hidden tiles come last, when each query's maximum shows whether they matter.
    visit_tiles(/*hidden=*/false);
    if (job_.key_magnitudes) visit_tiles(/*hidden=*/true);
    for (int64_t p = 0; p < panel_count_; ++p) finish(panels_[p]);
  }

 private:
  void start(Panel& panel) {
    const int64_t count = panel.queries.count;
    read_block(corner(job_.query, batch_, head_, panel.queries.first), count, job_.head_size, keys_, key_stride_);
    transpose_block(keys_, key_stride_, count, job_.head_size, panel.scaled, kTile);
    Vec largest = {};
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      Vec total = {};
      for (int64_t d = 0; d < job_.head_size; ++d) {
        const Vec scaled = load(panel.scaled + d * kTile + lane) * job_.scale;
        store(panel.scaled + d * kTile + lane, scaled);
        total += magnitude(scaled);
      }
      largest = max(largest, nan_as_infinity(total));
      for (int64_t d = 0; d < whole_vectors(job_.value_size); ++d) store(panel.weighted + d * kTile + lane, Vec{});
      store(panel.max + lane, splat(kLowest));
      store(panel.sum + lane, Vec{});
    }
    panel.query_bound = max_of_lanes(largest);
  }

  bool is_hidden(const TilePlace& tile) const { return job_.key_magnitudes && highest_score(job_, tile, 0) < kHiding; }

  bool has_no_effect(const Panel& panel, const TilePlace& tile, float lowest_max) const {
    const float keys = job_.key_magnitudes[batch_ * (job_.heads / job_.heads_per_key) + key_head_];
    // Twice the bound leaves room for any rounding.
    return highest_score(job_, tile, 2 * panel.query_bound * keys) - lowest_max < -100;
  }

  void visit_tiles(bool hidden) {
    float lowest_max[kMaxPanels];
    for (int64_t p = 0; hidden && p < panel_count_; ++p) {
      lowest_max[p] = kInfinity;
      for (int64_t i = 0; i < panels_[p].queries.count; ++i) {
        if (panels_[p].max[i] < lowest_max[p]) lowest_max[p] = panels_[p].max[i];
      }
    }
    for (int64_t first = 0; first < job_.keys; first += kTile) {
      const Span keys{first, smaller(kTile, job_.keys - first)};
      bool is_loaded = false;
      for (int64_t p = 0; p < panel_count_; ++p) {
        const TilePlace tile{batch_, head_, panels_[p].queries, keys};
        if (is_hidden(tile) != hidden || (hidden && has_no_effect(panels_[p], tile, lowest_max[p]))) continue;
        if (!is_loaded) load_keys(keys);
        is_loaded = true;
        score(panels_[p], tile);
        fold(panels_[p], keys.count);
      }
    }
  }

  void load_keys(Span keys) {
    const Matrices key = corner(job_.key, batch_, key_head_, keys.first);
    const Matrices value = corner(job_.value, batch_, key_head_, keys.first);
    read_block(key, keys.count, job_.head_size, keys_, key_stride_);
    read_rows(value, keys.count, job_.value_size, values_, value_stride_);
    if (const int64_t coming = smaller(kTile, job_.keys - keys.first - kTile); coming > 0) {
      ahead_.keys = Upcoming(corner(key, 0, 0, kTile), coming, job_.head_size);
      ahead_.values = Upcoming(corner(value, 0, 0, kTile), coming, job_.value_size);
    }
  }

  // scores_[key][query], with every term applied.
  void score(const Panel& panel, const TilePlace& tile) {
    const int64_t queries = tile.queries.count, keys = tile.keys.count;
    // The first term that the tile reads arrives during its product.
    for (int name = kTermCount - 1; name >= 0; --name) {
      if (!summary_of(job_.terms[name], tile).is_zero) ahead_.term = Upcoming(term_of(name, tile), queries, keys);
    }
    multiply({keys_, key_stride_, 1, panel.scaled, job_.head_size, scores_, nullptr}, keys, queries, ahead_);
    if (job_.softcap > 0) cap(scores_, keys, queries, job_.softcap);
    for (int name = 0; name < kTermCount; ++name) {
      if (summary_of(job_.terms[name], tile).is_zero) continue;
      float* transposed = term_ + kTile * kTile;
      read_block(term_of(name, tile), queries, keys, term_, kTile);
      transpose_block(term_, kTile, queries, keys, transposed, kTile);
      apply_term(job_, name, transposed, scores_, keys, queries);
    }
    for (int64_t key = 0; job_.causal && key < keys; ++key) {
      const int64_t first_seeing = tile.keys.first + key - job_.causal_offset - tile.queries.first;
      for (int64_t lane = 0; lane < smaller(first_seeing, queries); lane += kLanes) {
        hide_lanes(scores_ + key * kTile + lane, 0, first_seeing - lane);
      }
    }
  }

  Matrices term_of(int name, const TilePlace& tile) const {
    return corner(job_.terms[name].values, batch_, head_, tile.queries.first, tile.keys.first);
  }

  // Turns the scores into weights, and adds them and their values to the panel's.
  void fold(Panel& panel, int64_t keys) {
    alignas(64) float kept[kTile];
    for (int64_t lane = 0; lane < panel.queries.count; lane += kLanes) {
      float* scores = scores_ + lane;
      const Vec before = load(panel.max + lane);
      Vec highest[4] = {before, before, before, before};
      int64_t key = 0;
      for (; key + 4 <= keys; key += 4) {
        for (int k = 0; k < 4; ++k) highest[k] = max(load(scores + (key + k) * kTile), highest[k]);
      }
      for (; key < keys; ++key) highest[0] = max(load(scores + key * kTile), highest[0]);
      const Vec now = max(max(highest[0], highest[1]), max(highest[2], highest[3]));
      Vec sum = {};
#pragma GCC unroll 2
      for (key = 0; key < keys; ++key) {
        const Vec weight = weight_of(load(scores + key * kTile) - now);
        store(scores + key * kTile, weight);
        sum += weight;
      }
      const Vec factor = weight_of(before - now);
      store(kept + lane, factor);
      store(panel.max + lane, now);
      store(panel.sum + lane, fma(load(panel.sum + lane), factor, sum));
    }
    multiply({values_, 1, value_stride_, scores_, keys, panel.weighted, kept}, job_.value_size, panel.queries.count,
             ahead_);
  }

  void finish(const Panel& panel) {
    const int64_t count = panel.queries.count;
    transpose_block(panel.weighted, kTile, job_.value_size, count, values_, value_stride_);
    const float* without_weights = nullptr;
    for (int64_t i = 0; i < count; ++i) {
      float* row = values_ + i * value_stride_;
      const Matrices target = corner(job_.output, batch_, head_, panel.queries.first + i);
      if (!has_no_weights(job_, panel.sum[i])) {
        write_row(row, 1 / panel.sum[i], job_.value_size, target);
        continue;
      }
      if (!without_weights) {
        weigh_by_zero(job_, batch_, head_, row);
        without_weights = row;
      }
      write_row(without_weights, 1, job_.value_size, target);
    }
  }

  const AttentionJob& job_;
  const int64_t batch_, head_, key_head_;
  int64_t key_stride_, value_stride_, panel_count_ = 0;
  float *scores_, *term_, *keys_, *values_;
  Panel panels_[kMaxPanels];
  Ahead ahead_;
};

void attend(const AttentionJob& job, int64_t batch, int64_t head, Span queries, float* scratch) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  ManyQueries(job, batch, head, queries, scratch).run();
}

}  // namespace
}  // namespace opfuse::simd
