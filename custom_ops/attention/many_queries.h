// Queries lie on the lanes, so a query's maximum and sum need no step across lanes.
#pragma once

#include "attention/prefetching.h"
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
  // Otherwise a product of pairs is multiplied by this.
  float scale = 1;
};

// Inlining it makes GCC spill a sum.
template <class Lane, int kRows, int kWidth>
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
      const Vec factor = Lane::broadcast(left + r * row_stride);
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) sums[r][v] = Lane::multiply_add(factor, lanes[v], sums[r][v]);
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
    } else if constexpr (Lane::kValues == 2) {
#pragma GCC unroll 6
      for (int r = 0; r < kRows; ++r) sums[r][v] *= product.scale;
    }
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) store(out + r * kTile + v * kLanes, sums[r][v]);
  }
}

template <class Lane, int kRows, int kWidth = kVectors>
OPFUSE_INLINE void multiply_lanes(const Product& product, int64_t row, int64_t lane, int64_t lanes_left) {
  if constexpr (kWidth > 1) {
    if (lanes_left <= (kWidth - 1) * kLanes) return multiply_lanes<Lane, kRows, kWidth - 1>(product, row, lane, lanes_left);
  }
  multiply_part<Lane, kRows, kWidth>(product, row, lane);
}

// Rows go in sixes and fours, so up to three rows of padding are computed too.
template <class Lane>
void multiply(const Product& product, int64_t rows, int64_t lanes, Upcoming& upcoming) {
  for (int64_t lane = 0; lane < lanes; lane += kVectors * kLanes) {
    for (int64_t row = 0, left = (rows + 3) / 4 * 4; left > 0;) {
      upcoming.fetch();
      const int64_t taken = left == 4 || left == 8 ? 4 : 6;
      if (taken == 6) {
        multiply_lanes<Lane, 6>(product, row, lane, lanes - lane);
      } else {
        multiply_lanes<Lane, 4>(product, row, lane, lanes - lane);
      }
      row += taken, left -= taken;
    }
  }
}

// One tile of queries, on its way through the keys.
struct Panel {
  alignas(64) float max[kTile], sum[kTile];
  Span queries;
  float* columns;   // [head size][query]
  float* weighted;  // [value size][query]
  // The largest sum of sizes in a scaled query.
  float query_bound;
};

// Single queries are scaled before their product. Pairs are not, since that would round them.
template <class Lane>
class ManyQueries {
 public:
  ManyQueries(const AttentionJob& job, const QueryTasks& tasks, const Queries& task, float* scratch)
      : job_(job), tasks_(tasks), batch_(task.batch), head_(task.head), key_head_(head_ / job.heads_per_key), queries_(task.rows) {
    const Span queries = task.rows;
    key_stride_ = padded_row(job.head_size), value_stride_ = padded_row(job.value_size);
    const auto take = [&](int64_t rows) { return (scratch += rows * kTile) - rows * kTile; };
    scores_ = take(kTile), term_ = take(kTile), keys_ = take(key_stride_), values_ = take(value_stride_);
    for (int64_t first = 0; first < queries.count; first += kTile) {
      Panel& panel = panels_[panel_count_++];
      panel.queries = {queries.first + first, smaller(kTile, queries.count - first)};
      panel.columns = take(key_stride_), panel.weighted = take(value_stride_);
      start(panel);
    }
  }

  void run() {
    // Hidden tiles come last, when each query's maximum shows whether they matter.
    visit_tiles(/*hidden=*/false);
    if (job_.key_magnitudes) visit_tiles(/*hidden=*/true);
    for (int64_t p = 0; p < panel_count_; ++p) finish(panels_[p]);
  }

 private:
  static constexpr bool kPaired = Lane::kValues == 2;

  void start(Panel& panel) {
    const int64_t count = panel.queries.count;
    read_block(corner(job_.query, batch_, head_, panel.queries.first), count, job_.head_size, keys_, key_stride_);
    transpose_block(keys_, key_stride_, count, job_.head_size, panel.columns, kTile);
    Vec largest = {};
    for (int64_t lane = 0; lane < count; lane += kLanes) {
      Vec total = {};
      for (int64_t d = 0; d < job_.head_size; ++d) {
        const Vec scaled = load(panel.columns + d * kTile + lane) * job_.scale;
        if constexpr (!kPaired) store(panel.columns + d * kTile + lane, scaled);
        total += magnitude(scaled);
      }
      largest = max(largest, nan_as_infinity(total));
      for (int64_t d = 0; d < whole_vectors(job_.value_size); ++d) store(panel.weighted + d * kTile + lane, Vec{});
      store(panel.max + lane, splat(kLowest));
      store(panel.sum + lane, Vec{});
    }
    panel.query_bound = max_of_lanes(largest);
    if constexpr (kPaired) pair_rows(panel.columns, kTile, job_.head_size, count);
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
        expect_terms(p + 1 < panel_count_ ? TilePlace{batch_, head_, panels_[p + 1].queries, keys}
                                          : TilePlace{batch_, head_, panels_[0].queries, keys_after(keys)});
        if (!is_loaded) expect_after(keys);
        is_loaded = true;
        score(panels_[p], tile);
        fold(panels_[p], keys.count);
      }
    }
  }

  void load_keys(Span keys) {
    const Matrices key = corner(job_.key, batch_, key_head_, keys.first), value = corner(job_.value, batch_, key_head_, keys.first);
    if constexpr (kPaired) {
      key_rows_ = as_pairs<Lane>(key, keys.count, job_.head_size, keys_);
      read_block(value, keys.count, job_.value_size, values_, value_stride_);
      pair_rows(values_, value_stride_, keys.count, job_.value_size);
      value_rows_ = {values_, value_stride_};
      return;
    }
    key_rows_ = as_floats(key, keys.count, job_.head_size, keys_);
    if constexpr (kVectors * kLanes == kTile) {
      value_rows_ = as_floats(value, keys.count, job_.value_size, values_);
    } else {
      // Narrower products read the values several times, and distant rows would push each other out of L1.
      read_rows(value, keys.count, job_.value_size, values_, value_stride_);
      value_rows_ = {values_, value_stride_};
    }
  }

  Span keys_after(Span keys) const { return {keys.first + kTile, smaller(kTile, job_.keys - keys.first - kTile)}; }

  void expect_keys(int64_t batch, int64_t key_head, Span keys) {
    upcoming_.add(corner(job_.key, batch, key_head, keys.first), keys.count, job_.head_size);
    upcoming_.add(corner(job_.value, batch, key_head, keys.first), keys.count, job_.value_size);
  }

  void expect_terms(const TilePlace& tile) {
    for (int name = 0; name < kTermCount && tile.keys.count > 0; ++name) {
      if (summary_of(job_.terms[name], tile).is_zero || is_hidden(tile)) continue;
      upcoming_.add(term_of(name, tile), tile.queries.count, tile.keys.count);
      if (job_.terms[name].values.row_stride) upcoming_.hurry();
    }
  }

  void expect_after(Span keys) {
    if (job_.keys <= kTile / 2) return;  // there is too little work to hide anything behind
    if (keys_after(keys).count > 0) expect_keys(batch_, key_head_, keys_after(keys));
    if (keys.first == 0) upcoming_.add(corner(job_.output, batch_, head_, queries_.first), queries_.count, job_.value_size);
    if (keys_after(keys).count > 0) return;
    // This task is about to end, so its thread is the likeliest to take the next one.
    const int64_t index = __atomic_load_n(tasks_.next, __ATOMIC_RELAXED);
    if (index >= tasks_.count) return;
    const Queries next = queries_of(job_, tasks_, index);
    upcoming_.add(corner(job_.query, next.batch, next.head, next.rows.first), next.rows.count, job_.head_size);
    expect_keys(next.batch, next.head / job_.heads_per_key, {0, smaller(kTile, job_.keys)});
  }

  // scores_[key][query], with every term applied.
  void score(const Panel& panel, const TilePlace& tile) {
    const int64_t queries = tile.queries.count, keys = tile.keys.count;
    const int64_t depth = lanes_for<Lane>(job_.head_size);
    multiply<Lane>({key_rows_.data, key_rows_.stride, 1, panel.columns, depth, scores_, nullptr, job_.scale}, keys, queries, upcoming_);
    if (job_.softcap > 0) cap(scores_, keys, queries, job_.softcap);
    for (int name = 0; name < kTermCount; ++name) {
      if (!summary_of(job_.terms[name], tile).is_zero) apply(name, term_of(name, tile), keys, queries);
    }
    for (int64_t key = 0; job_.causal && key < keys; ++key) {
      const int64_t first_seeing = tile.keys.first + key - job_.causal_offset - tile.queries.first;
      for (int64_t lane = 0; lane < smaller(first_seeing, queries); lane += kLanes) {
        hide_lanes(scores_ + key * kTile + lane, 0, first_seeing - lane);
      }
    }
  }

  void apply(int name, const Matrices& term, int64_t keys, int64_t queries) {
    if (term.row_stride == 0) {
      read_rows(term, 1, keys, term_, 0);
      for (int64_t key = 0; key < keys; ++key) {
        for (int64_t lane = 0; lane < queries; lane += kLanes) {
          float* scores = scores_ + key * kTile + lane;
          store(scores, with_term(load(scores), name, splat(term_[key]), job_.mask_value));
        }
      }
    } else if (term.dtype == DType::kFloat32 && term.column_stride && keys % kLanes == 0 && queries % kLanes == 0) {
      const float* in_place = reinterpret_cast<const float*>(term.data);
      apply_transposed(name, in_place, term.row_stride / 4, job_.mask_value, scores_, keys, queries);
    } else {
      read_block(term, queries, keys, term_, kTile);
      apply_transposed(name, term_, kTile, job_.mask_value, scores_, keys, queries);
    }
  }

  Matrices term_of(int name, const TilePlace& tile) const {
    return corner(job_.terms[name].values, tile.batch, tile.head, tile.queries.first, tile.keys.first);
  }

  // Turns the scores of kWidth vectors of queries into weights. `kept` gets the factor for their earlier sums.
  template <int kWidth>
  void weigh(Panel& panel, int64_t lane, int64_t keys, float* kept) {
    float* const first = scores_ + lane;
    const float* const end = first + keys * kTile;
    Vec highest[kWidth], sums[kWidth] = {};
    for (int v = 0; v < kWidth; ++v) highest[v] = load(panel.max + lane + v * kLanes);
    for (const float* row = first; row != end; row += kTile) {
      for (int v = 0; v < kWidth; ++v) highest[v] = max(load(row + v * kLanes), highest[v]);
    }
    for (float *row = first, *target = first; row != end; row += Lane::kValues * kTile, target += kTile) {
#pragma GCC unroll 4
      for (int v = 0; v < kWidth; ++v) {
        const Vec weight = weight_of(load(row + v * kLanes) - highest[v]);
        if constexpr (kPaired) {
          const Vec even = round_weight(weight), odd = round_weight(weight_of(load(row + kTile + v * kLanes) - highest[v]));
          store(target + v * kLanes, pair_up(even, odd));
          sums[v] += even + odd;
        } else {
          store(target + v * kLanes, weight);
          sums[v] += weight;
        }
      }
    }
    for (int v = 0; v < kWidth; ++v, lane += kLanes) {
      const Vec factor = weight_of(load(panel.max + lane) - highest[v]);
      store(kept + lane, factor);
      store(panel.max + lane, highest[v]);
      store(panel.sum + lane, fma(load(panel.sum + lane), factor, sums[v]));
    }
  }

  // Adds the tile's weights and their values to the panel's.
  void fold(Panel& panel, int64_t keys) {
    alignas(64) float kept[kTile];
    const int64_t lanes = whole_vectors(panel.queries.count);
    if (kPaired && keys % 2) {  // a hidden key fills the last pair
      for (int64_t lane = 0; lane < lanes; lane += kLanes) store(scores_ + keys * kTile + lane, splat(-kInfinity));
      ++keys;
    }
    int64_t lane = 0;
    for (; lane + 4 * kLanes <= lanes; lane += 4 * kLanes) weigh<4>(panel, lane, keys, kept);
    for (; lane < lanes; lane += kLanes) weigh<1>(panel, lane, keys, kept);
    const int64_t depth = lanes_for<Lane>(keys);
    multiply<Lane>({value_rows_.data, 1, value_rows_.stride, scores_, depth, panel.weighted, kept}, job_.value_size, lanes, upcoming_);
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
  const QueryTasks& tasks_;
  const int64_t batch_, head_, key_head_;
  const Span queries_;
  int64_t key_stride_, value_stride_, panel_count_ = 0;
  float *scores_, *term_, *keys_, *values_;
  Panel panels_[kMaxPanels];
  FloatRows key_rows_, value_rows_;
  Upcoming upcoming_;
};

void attend(const AttentionJob& job, const QueryTasks& tasks, int64_t index, float* scratch) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  const Queries task = queries_of(job, tasks, index);
  if (job.query.dtype == DType::kBFloat16 && has_pairs()) return ManyQueries<Pairs>(job, tasks, task, scratch).run();
  ManyQueries<Singles>(job, tasks, task, scratch).run();
}

}  // namespace
}  // namespace opfuse::simd
