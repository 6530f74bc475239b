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
#if defined(__AVX512DQ__)
  const Vec power = x * kLog2e, fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_scalef_ps(exp2_fraction(fraction), power - fraction);
#else
  return add_exp(Vec{}, x);
#endif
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

void apply_term(const AttentionJob& job, int name, const float* term, float* scores, int64_t rows, int64_t columns) {
  const Vec mask_value = splat(job.mask_value);
  for (int64_t row = 0; row < rows; ++row, scores += kTile, term += kTile) {
    for (int64_t i = 0; i < columns; i += kLanes) {
      const Vec score = load(scores + i), amount = load(term + i);
      store(scores + i, name != kMask ? score + amount : amount == 0 ? score : mask_value);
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
