// Work on a square of kLanes vectors.
#pragma once

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

// The lanes of `a` are numbered from 0, and those of `b` from kLanes.
OPFUSE_INLINE Vec pick_lanes(Vec a, Vec b, Ints numbers) {
#if defined(__clang__)
  Vec picked;
  for (int lane = 0; lane < kLanes; ++lane) picked[lane] = (numbers[lane] < kLanes ? a : b)[numbers[lane] % kLanes];
  return picked;
#else
  return __builtin_shuffle(a, b, numbers);
#endif
}

// Swaps the odd runs of kRun lanes in `a` with the even ones in `b`.
template <int kRun>
OPFUSE_INLINE void swap_runs(Vec& a, Vec& b) {
  const Ints lanes = lane_numbers(), is_odd = (lanes & kRun) != 0;
  const Vec new_a = pick_lanes(a, b, lanes + (is_odd & (kLanes - kRun)));
  b = pick_lanes(a, b, lanes + kRun + (is_odd & (kLanes - kRun)));
  a = new_a;
}

template <int kRun = kLanes / 2>
OPFUSE_INLINE void transpose(Vec* square) {
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (!(i & kRun)) swap_runs<kRun>(square[i], square[i + kRun]);
  }
  if constexpr (kRun > 1) transpose<kRun / 2>(square);
}

// Lane i is the sum of the lanes of square[i]. The square is overwritten.
template <int kRun = kLanes / 2>
OPFUSE_INLINE Vec sums_of_lanes(Vec* square) {
#pragma GCC unroll 8
  for (int i = 0; i < kRun; ++i) {
    swap_runs<kRun>(square[i], square[i + kRun]);
    square[i] += square[i + kRun];
  }
  if constexpr (kRun > 1) return sums_of_lanes<kRun / 2>(square);
  return square[0];
}

}  // namespace
}  // namespace opfuse::simd
