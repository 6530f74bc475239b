#pragma once

#include "simd/exp.h"
#include "simd/routines.h"

namespace opfuse::simd {
namespace {

// A block is read twice, for its maximum and for its sum, and the second read hits L1.
constexpr int64_t kBlock = 1024;
constexpr int64_t kStep = 4 * kLanes;

template <class T>
OPFUSE_INLINE Vec load_padded(const T* logits, int64_t count) {
  return first_lanes(count) ? load_first(logits, count) : splat(-kInfinity);
}

// Skips NaN.
template <class T>
OPFUSE_INLINE float block_max(const T* logits, int64_t count, float so_far) {
  Vec best[4] = {splat(so_far), splat(so_far), splat(so_far), splat(so_far)};
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    for (int k = 0; k < 4; ++k) best[k] = max(load(logits + i + k * kLanes), best[k]);
  }
  Vec all = max(max(best[0], best[1]), max(best[2], best[3]));
  for (; i + kLanes <= count; i += kLanes) all = max(load(logits + i), all);
  if (i < count) all = max(load_padded(logits + i, count - i), all);
  return max_of_lanes(all);
}

template <class T>
OPFUSE_INLINE float block_sum(const T* logits, int64_t count, float shift) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + kStep <= count; i += kStep) {
    // The next block arrives while this one's exponentials keep the core busy.
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(logits + i) + kBlock * sizeof(T);
    for (uintptr_t line = 0; line < kStep * sizeof(T); line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
    for (int k = 0; k < 4; ++k) sums[k] = add_exp(sums[k], load(logits + i + k * kLanes) - shift);
  }
  Vec all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  for (; i + kLanes <= count; i += kLanes) all = add_exp(all, load(logits + i) - shift);
  if (i < count) all = add_exp(all, load_padded(logits + i, count - i) - shift);
  return sum_of_lanes(all);
}

template <class T>
bool holds_nan(const T* logits, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (__builtin_isnan(load_one(logits + i))) return true;
  }
  return false;
}

template <class T>
MaxSum max_sum(const void* data, int64_t count) {
  const T* logits = static_cast<const T*>(data);
  float highest = -kInfinity;
  double sum = 0;
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t size = smaller(kBlock, count - begin);
    const float raised = block_max(logits + begin, size, highest);
    if (begin && raised > highest) sum *= __builtin_exp(double{highest} - raised);
    highest = raised;
    // Shifting by -inf would turn a leading run of -inf into NaN.
    sum += block_sum(logits + begin, size, highest == -kInfinity ? 0.0f : highest);
  }
  if (__builtin_isnan(sum) && holds_nan(logits, count)) highest = __builtin_nanf("");
  return {highest, static_cast<float>(sum)};
}

template <class T>
void softmax(const void* data, float* out, int64_t count, MaxSum row, bool bypass_cache) {
  const T* logits = static_cast<const T*>(data);
  transform(out, count, bypass_cache, [=](auto lanes) { return exp(lanes(logits) - row.max) / row.sum; });
  if (bypass_cache) finish_streaming();
}

}  // namespace
}  // namespace opfuse::simd
