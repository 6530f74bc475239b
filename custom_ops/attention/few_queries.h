// Keys lie on the lanes, and a row of keys is cut into parts, so that even one query can use every core.
#pragma once

#include "attention/scores.h"

namespace opfuse::simd {
namespace {

// One query's state, in partial_size(value_size) floats.
struct Partial {
  float *weighted, &max, &sum;

  Partial(float* state, int64_t value_size)
      : weighted(state), max(state[partial_size(value_size) - 2]), sum(state[partial_size(value_size) - 1]) {}
};

void multiply_keys(const float* query, int64_t size, FloatRows keys, int64_t count, float scale, float* scores) {
  for (int64_t first = 0; first < count; first += kLanes) {
    Vec sums[kLanes] = {};
    for (int64_t d = 0; d < size; d += kLanes) {
      const Vec part = load(query + d);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) sums[k] = fma(part, load(keys.data + (first + k) * keys.stride + d), sums[k]);
    }
    store(scores + first, sums_of_lanes(sums) * scale);
  }
}

// weighted = weighted * kept + weights @ values, for kWidth vectors of columns.
template <int kWidth>
OPFUSE_INLINE void add_values(const float* weights, int64_t count, const float* values, int64_t stride, Vec kept,
                              float* weighted) {
  // Even and odd keys have their own sums, to halve the chain of additions.
  Vec sums[2][kWidth] = {};
  for (int64_t key = 0; key < count; key += 2) {
#pragma GCC unroll 8
    for (int i = 0; i < 2 * kWidth; ++i) {
      const int k = i / kWidth, v = i % kWidth;
      sums[k][v] = fma(splat(weights[key + k]), load(values + (key + k) * stride + v * kLanes), sums[k][v]);
    }
  }
  for (int v = 0; v < kWidth; ++v) {
    store(weighted + v * kLanes, fma(load(weighted + v * kLanes), kept, sums[0][v] + sums[1][v]));
  }
}

void fold_keys(float* scores, int64_t count, FloatRows values, int64_t value_size, Partial state) {
  for (int64_t key = count; key < whole_vectors(count); ++key) scores[key] = -kInfinity;
  Vec highest = splat(state.max), sum = {};
  for (int64_t key = 0; key < count; key += kLanes) highest = max(load(scores + key), highest);
  const float now = max_of_lanes(highest);
  for (int64_t key = 0; key < count; key += kLanes) {
    const Vec weight = weight_of(load(scores + key) - now);
    store(scores + key, weight);
    sum += weight;
  }
  const Vec kept = weight_of(splat(state.max - now));
  state.sum = state.sum * kept[0] + sum_of_lanes(sum);
  state.max = now;
  int64_t d = 0;
  for (; d + 4 * kLanes <= value_size; d += 4 * kLanes) {
    add_values<4>(scores, count, values.data + d, values.stride, kept, state.weighted + d);
  }
  for (; d < value_size; d += kLanes) add_values<1>(scores, count, values.data + d, values.stride, kept, state.weighted + d);
}

void attend_partly(const AttentionJob& job, int64_t batch, int64_t key_head, Span keys, float* partials, int64_t stride,
                   float* scratch) {
  [[maybe_unused]] const SubnormalsFlushed flushed;
  float *scores = scratch, *term = scores + kTile, *query = term + kTile;
  float *key_buffer = query + padded_row(job.head_size), *value_buffer = key_buffer + kTile * padded_row(job.head_size);
  const int64_t rows = job.heads_per_key * job.queries;
  for (int64_t row = 0; row < rows; ++row) {
    __builtin_memset(partials + row * stride, 0, partial_size(job.value_size) * sizeof(float));
    Partial(partials + row * stride, job.value_size).max = kLowest;
  }
  for (int64_t first = keys.first, end = keys.first + keys.count; first < end; first += kTile) {
    const int64_t count = smaller(kTile, end - first);
    const FloatRows key_rows = as_floats(corner(job.key, batch, key_head, first), count, job.head_size, key_buffer);
    const FloatRows value_rows = as_floats(corner(job.value, batch, key_head, first), count, job.value_size, value_buffer);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t head = key_head * job.heads_per_key + row / job.queries, position = row % job.queries;
      read_rows(corner(job.query, batch, head, position), 1, job.head_size, query, 0);
      multiply_keys(query, job.head_size, key_rows, count, job.scale, scores);
      if (job.softcap > 0) cap(scores, 1, count, job.softcap);
      for (int name = 0; name < kTermCount; ++name) {
        if (!job.terms[name].values.data) continue;
        read_rows(corner(job.terms[name].values, batch, head, position, first), 1, count, term, 0);
        apply_term(job, name, term, scores, count);
      }
      for (int64_t key = 0; job.causal && key < count; key += kLanes) {
        hide_lanes(scores + key, position + job.causal_offset + 1 - first - key, kLanes);
      }
      fold_keys(scores, count, value_rows, job.value_size, Partial(partials + row * stride, job.value_size));
    }
  }
}

void merge(const AttentionJob& job, int64_t batch, int64_t head, int64_t query, float* partials, int64_t count) {
  const Partial whole(partials, job.value_size);
  for (int64_t i = 1; i < count; ++i) {
    const Partial part(partials + i * partial_size(job.value_size), job.value_size);
    const float now = part.max > whole.max ? part.max : whole.max;
    const Vec kept = weight_of(splat(whole.max - now)), added = weight_of(splat(part.max - now));
    for (int64_t d = 0; d < job.value_size; d += kLanes) {
      store(whole.weighted + d, fma(load(whole.weighted + d), kept, load(part.weighted + d) * added));
    }
    whole.sum = whole.sum * kept[0] + part.sum * added[0];
    whole.max = now;
  }
  const bool is_zero = has_no_weights(job, whole.sum);
  if (is_zero) weigh_by_zero(job, batch, head, whole.weighted);
  write_row(whole.weighted, is_zero ? 1 : 1 / whole.sum, job.value_size, corner(job.output, batch, head, query));
}

}  // namespace
}  // namespace opfuse::simd
