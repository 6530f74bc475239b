// Cuts attention into tasks. They depend on the shapes alone, so results do not depend on the thread count.
#pragma once

#include <cmath>
#include <optional>

#include "_kernels/scratch.h"
#include "attention/loops.h"

namespace opfuse::attention {

using simd::kTile;

// `Pool` has Context's parallel_for.
template <class Pool>
class Tasks {
 public:
  Tasks(const simd::AttentionJob& job, const Pool& pool)
      : job_(job), pool_(pool), loops_(simd::loops_for<simd::AttentionLoops>(job.query.dtype)) {}

  // There must be a key, and an element in the output.
  void run() { job_.queries <= simd::kFewQueries ? run_few_queries() : run_many_queries(); }

 private:
  // Less work than this many multiply-adds is not worth waking a thread for.
  static constexpr double kLeastToShare = 1 << 18;
  // Enough for the last ones to even out the threads' loads.
  static constexpr int64_t kWantedTasks = 24;
  static constexpr int64_t kMaxWorkers = 256, kLeastKeysInPart = 2 * kTile;

  int64_t key_heads() const { return job_.heads / job_.heads_per_key; }

  // Calls task(index, scratch). Tasks differ in length, so each thread takes the next when it is free.
  template <class Task>
  void share_out(int64_t count, int64_t panels, const Task& task) {
    const double lanes = std::max<int64_t>(job_.queries, 4);
    const double work = lanes * job_.batch * job_.heads * job_.keys * (job_.head_size + job_.value_size);
    const auto take = [this] { return __atomic_fetch_add(&next_task_, 1, __ATOMIC_RELAXED); };
    pool_.parallel_for(work < kLeastToShare ? 1 : std::min(count, kMaxWorkers), 1, [&](int64_t, int64_t) {
      std::optional<Scratch> scratch;
      for (int64_t index = take(); index < count; index = take()) {
        if (!scratch) scratch.emplace(simd::attention_scratch(panels, job_.head_size, job_.value_size));
        task(index, scratch->get());
      }
    });
  }

  void run_few_queries() {
    const int64_t groups = job_.batch * key_heads(), rows_in_group = job_.heads_per_key * job_.queries;
    const int64_t wanted_length = ceil_div(job_.keys, ceil_div(kWantedTasks, groups));
    const int64_t length = std::max(kLeastKeysInPart, ceil_div(wanted_length, kTile) * kTile);
    const int64_t parts = ceil_div(job_.keys, length), size = simd::partial_size(job_.value_size), stride = parts * size;
    const Scratch partials(groups * rows_in_group * stride);
    share_out(groups * parts, 1, [&](int64_t index, float* scratch) {
      const int64_t group = index / parts, part = index % parts;
      const simd::Span keys{part * length, std::min(length, job_.keys - part * length)};
      float* states = partials.get() + group * rows_in_group * stride + part * size;
      loops_.attend_partly(job_, group / key_heads(), group % key_heads(), keys, states, stride, scratch);
    });
    pool_.parallel_for(groups * rows_in_group, (1 << 16) / stride, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        const int64_t head = row / job_.queries;
        loops_.merge(job_, head / job_.heads, head % job_.heads, row % job_.queries, partials.get() + row * stride, parts);
      }
    });
  }

  // Returns whether the term hides a whole tile.
  bool summarise(simd::Term& term, bool is_alone, std::vector<simd::TileSummary>& summaries) const {
    const simd::Matrices& values = term.values;
    const int64_t batch = values.batch_stride ? job_.batch : 1, heads = values.head_stride ? job_.heads : 1;
    const int64_t rows = values.row_stride ? job_.queries : 1, columns = values.column_stride ? job_.keys : 1;
    const int64_t down = ceil_div(rows, kTile), across = ceil_div(columns, kTile);
    summaries.resize(batch * heads * down * across);
    term.summaries = summaries.data();
    term.batch_stride = batch > 1 ? heads * down * across : 0;
    term.head_stride = heads > 1 ? down * across : 0;
    term.row_stride = down > 1 ? across : 0;
    term.column_stride = across > 1;
    const int64_t strips_at_once = (1 << 16) / (std::min(rows, kTile) * columns);
    pool_.parallel_for(batch * heads * down, strips_at_once, [&](int64_t begin, int64_t end) {
      for (int64_t strip = begin; strip < end; ++strip) {
        const int64_t matrix = strip / down, first = strip % down * kTile;
        loops_.summarise(values, matrix / heads, matrix % heads, {first, std::min(kTile, rows - first)}, columns, is_alone,
                         summaries.data() + strip * across);
      }
    });
    return std::any_of(summaries.begin(), summaries.end(), [](auto tile) { return tile.highest < simd::kHiding; });
  }

  void run_many_queries() {
    std::vector<simd::TileSummary> summaries[simd::kTermCount];
    int reasons_to_hide = job_.causal;
    for (const simd::Term& term : job_.terms) reasons_to_hide += term.values.data != nullptr;
    bool hides_tiles = job_.causal && job_.keys > kTile;
    for (int name = 0; name < simd::kTermCount; ++name) {
      if (job_.terms[name].values.data) hides_tiles |= summarise(job_.terms[name], reasons_to_hide == 1, summaries[name]);
    }
    std::vector<float> magnitudes(hides_tiles ? job_.batch * key_heads() : 0);
    pool_.parallel_for(magnitudes.size(), (1 << 9) / job_.keys, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) magnitudes[i] = loops_.key_magnitude(job_, i / key_heads(), i % key_heads());
    });
    job_.key_magnitudes = hides_tiles ? magnitudes.data() : nullptr;

    const int64_t heads = job_.batch * job_.heads, tiles = ceil_div(job_.queries, kTile);
    const int64_t most_panels = std::clamp<int64_t>(heads * tiles / kWantedTasks, 1, simd::kMaxPanels);
    const int64_t per_head = ceil_div(tiles, most_panels), panels = ceil_div(tiles, per_head);
    const simd::QueryTasks tasks{heads * per_head, per_head, panels * kTile, &next_task_};
    share_out(tasks.count, panels, [&](int64_t index, float* scratch) { loops_.attend(job_, tasks, index, scratch); });
  }

  simd::AttentionJob job_;
  const Pool& pool_;
  const simd::AttentionLoops& loops_;
  // No std::atomic, since the loops read it too. It has a cache line to itself.
  alignas(64) int64_t next_task_ = 0;
};

}  // namespace opfuse::attention
