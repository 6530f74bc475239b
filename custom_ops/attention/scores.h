// From a product of query and key to the output, for either arrangement of the lanes.
#pragma once

#include "_kernels/simd/activations.h"
#include "_kernels/simd/exp.h"
#include "attention/blocks.h"

namespace opfuse::simd {
namespace {

// Running maxima start here, since -inf minus -inf is NaN.
constexpr float kLowest = -3.40282347e38f;

// exp(x), for x of 0 or less. Below -88 it is exactly 0, while subnormals are flushed.
OPFUSE_INLINE Vec weight_of(Vec x) {
#if defined(OPFUSE_REAL_AVX512)
  const Vec power = x * kLog2e, f = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF);
  // A minimax fit of 2^f from 0 to 1, with a relative error below 1e-7.
  Vec p = fma(splat(0.00186712982f), f, splat(0.00901703071f));
  p = fma(fma(p, f, splat(0.0557999127f)), f, splat(0.240164444f));
  p = fma(fma(p, f, splat(0.693151295f)), f, splat(1.0f));
  return _mm512_scalef_ps(p, power);  // which rounds its exponent down
#else
  return add_exp(Vec{}, x);
#endif
}

// To the nearest bfloat16, by Veltkamp's splitting, which takes fewer steps than `narrow`. It would overflow far above 1.
OPFUSE_INLINE Vec round_weight(Vec weight) {
  const Vec spread = weight * 65537.0f;
  return spread - (spread - weight);
}

// Tiny weights give subnormal products, each of which takes an Intel core as long as a hundred others.
class SubnormalsFlushed {
#if defined(__SSE2__)
 public:
  SubnormalsFlushed() { _mm_setcsr(before_ | _MM_FLUSH_ZERO_ON); }
  ~SubnormalsFlushed() { _mm_setcsr(before_); }

 private:
  const unsigned before_ = _mm_getcsr();
#endif
};

// Scores lie in `rows` rows, kTile apart, of `columns` each.
void cap(float* scores, int64_t rows, int64_t columns, float softcap) {
  for (int64_t row = 0; row < rows; ++row, scores += kTile) {
    for (int64_t i = 0; i < columns; i += kLanes) store(scores + i, tanh(load(scores + i) / softcap) * softcap);
  }
}

OPFUSE_INLINE Vec with_term(Vec score, int name, Vec amount, float mask_value) {
  return name != kMask ? score + amount : amount == 0 ? score : splat(mask_value);
}

void apply_term(const AttentionJob& job, int name, const float* term, float* scores, int64_t count) {
  for (int64_t i = 0; i < count; i += kLanes) store(scores + i, with_term(load(scores + i), name, load(term + i), job.mask_value));
}

// scores[key][query] gets term[query][key]. Both are padded to whole vectors.
void apply_transposed(int name, const float* term, int64_t stride, float mask_value, float* scores, int64_t keys,
                      int64_t queries) {
  for (int64_t query = 0; query < queries; query += kLanes) {
    for (int64_t key = 0; key < keys; key += kLanes) {
      Vec square[kLanes];
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) square[k] = load(term + (query + k) * stride + key);
      transpose(square);
#pragma GCC unroll 16
      for (int k = 0; k < kLanes; ++k) {
        float* row = scores + (key + k) * kTile + query;
        store(row, with_term(load(row), name, square[k], mask_value));
      }
    }
  }
}

// Adds -inf to the lanes from `first` up to `end`. Adding keeps a NaN, as the formula does.
OPFUSE_INLINE void hide_lanes(float* scores, int64_t first, int64_t end) {
  const Ints hidden = first_lanes(end < 0 ? 0 : smaller(end, kLanes)) & ~first_lanes(first < 0 ? 0 : smaller(first, kLanes));
  store(scores, hidden ? load(scores) - kInfinity : load(scores));
}

// Whether the query's probabilities are NaN, and count as 0.
OPFUSE_INLINE bool has_no_weights(const AttentionJob& job, float sum) { return job.nan_to_zero && !(sum > 0); }

// What such a query gives: 0, or NaN in a column of the values that is not all finite.
void weigh_by_zero(const AttentionJob& job, int64_t batch, int64_t head, float* result) {
  for (int64_t i = 0; i < job.value_size; i += kLanes) store(result + i, Vec{});
  constexpr int64_t kAtOnce = 256;
  float part[kAtOnce];
  for (int64_t key = 0; key < job.keys; ++key) {
    for (int64_t first = 0; first < job.value_size; first += kAtOnce) {
      const int64_t count = smaller(kAtOnce, job.value_size - first);
      read_rows(corner(job.value, batch, head / job.heads_per_key, key, first), 1, count, part, 0);
      for (int64_t i = 0; i < count; i += kLanes) store(result + first + i, load(result + first + i) + load(part + i) * 0);
    }
  }
}

}  // namespace
}  // namespace opfuse::simd
