// Attention is computed in tiles of scores that stay in the cache. A running maximum and sum for each query
// stand in for the rest of its row.
#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// A tile has this many queries, and as many keys.
constexpr int64_t kTile = 64;
// So few queries would leave most lanes idle, so the keys take the lanes instead.
constexpr int64_t kFewQueries = 4;
// A tile whose scores are lowered by more than this is left for last, when it may turn out not to matter.
constexpr float kHiding = -1000;

// A stack of matrices, in any layout. Strides are in bytes, and 0 along an axis that is broadcast.
struct Matrices {
  char* data;  // null for an absent operand
  DType dtype;
  int64_t batch_stride, head_stride, row_stride, column_stride;
};

// What a tile of a bias holds. A mask counts as a bias of 0 and -inf.
struct TileSummary {
  float highest;  // infinite where it is not known, or there is a NaN
  bool is_zero;
};

// A bias or the mask.
struct Term {
  Matrices values;
  // The strides count summaries.
  const TileSummary* summaries;
  int64_t batch_stride, head_stride, row_stride, column_stride;
};

enum TermName { kBias, kMask, kSecondBias, kTermCount };

struct AttentionJob {
  Matrices query, key, value, output;
  Term terms[kTermCount];
  int64_t batch, heads, heads_per_key, queries, keys, head_size, value_size;
  float scale, softcap, mask_value;
  bool nan_to_zero, causal;
  // Query i sees the keys up to i + causal_offset.
  int64_t causal_offset;
  // What `key_magnitude` gives, for each batch entry and head of the keys. Null if no tile is hidden.
  const float* key_magnitudes;
};

// The first query, or key, of a task, and how many it takes.
struct Span {
  int64_t first, count;
};

// A task: some queries of one head.
struct Queries {
  int64_t batch, head;
  Span rows;
};

// How the queries are cut into tasks. Each thread takes the next one when it is free.
struct QueryTasks {
  int64_t count, per_head, queries_in_each;
  const int64_t* next;  // other threads change it
};

static inline Queries queries_of(const AttentionJob& job, const QueryTasks& tasks, int64_t index) {
  // Under a causal mask the last queries take longest, so they start first.
  const int64_t head = index / tasks.per_head, first = (tasks.per_head - 1 - index % tasks.per_head) * tasks.queries_in_each;
  const int64_t left = job.queries - first;
  return {head / job.heads, head % job.heads, {first, left < tasks.queries_in_each ? left : tasks.queries_in_each}};
}

// The most tiles of queries in one task. They share the copying of keys and values.
constexpr int64_t kMaxPanels = 4;

// Rows in working memory are whole vectors long. One more keeps them out of each other's cache sets.
static constexpr int64_t padded_row(int64_t size) { return (size + 15) / 16 * 16 + 16; }

// Floats of working memory, for a task of that many tiles of queries.
static constexpr int64_t attention_scratch(int64_t panels, int64_t head_size, int64_t value_size) {
  return kTile * (2 * kTile + (panels + 1) * (padded_row(head_size) + padded_row(value_size)));
}

// Floats that hold one query's state after some keys: the sum of weighted values, the maximum, and the weights' sum.
static constexpr int64_t partial_size(int64_t value_size) { return padded_row(value_size); }

struct AttentionLoops {
  // Summarises the tiles that hold these rows. With `may_give_up`, a bias that hides nothing is not read whole.
  void (*summarise)(const Matrices& term, int64_t batch, int64_t head, Span rows, int64_t columns, bool may_give_up,
                    TileSummary* summaries);
  // The largest size of a key's element, or infinity unless all keys and values are finite.
  float (*key_magnitude)(const AttentionJob& job, int64_t batch, int64_t key_head);
  // Writes the output of up to kMaxPanels tiles of queries.
  void (*attend)(const AttentionJob& job, const QueryTasks& tasks, int64_t index, float* scratch);
  // For few queries: the state after these keys, of each query of each head that shares them, `stride` apart.
  void (*attend_partly)(const AttentionJob& job, int64_t batch, int64_t key_head, Span keys, float* partials,
                        int64_t stride, float* scratch);
  // Writes one query's output from its `count` states, which are neighbours. It overwrites the first.
  void (*merge)(const AttentionJob& job, int64_t batch, int64_t head, int64_t query, float* partials, int64_t count);
};

}  // namespace opfuse::simd
