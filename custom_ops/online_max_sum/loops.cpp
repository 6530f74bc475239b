#include "online_max_sum/loops.h"

#include "_statistics/sums.h"

namespace opfuse::simd {
namespace {

// Blocks are summed against an earlier maximum, so that one read gives both their sum and their own
// maximum. Only a block that rises more than kHeadroom above it is read again, from L1.
constexpr int64_t kBlock = 1024;
constexpr float kHeadroom = 3;
constexpr int64_t kStep = 4 * kLanes;
constexpr int64_t kStepsPerSum = 8;

template <class T>
OPFUSE_INLINE Vec load_padded(const T* logits, int64_t count) {
  return first_lanes(count) ? load_first(logits, count) : splat(-kInfinity);
}

struct Pair {
  Vec first, second;
};

template <class T>
OPFUSE_INLINE Pair load_unordered(const T* logits) {
  return {load(logits), load(logits + kLanes)};
}

// Splitting even from odd takes half the work of widening in order.
OPFUSE_INLINE Pair load_unordered(const BFloat* logits) {
  const Bits both = read<Bits>(logits);
  return {bit_cast<Vec>(both << 16), bit_cast<Vec>(both & 0xffff0000)};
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

struct Block {
  float max;         // skips NaN
  Sums<float> sums;  // against the shift that the scan was given
};

template <class T>
OPFUSE_INLINE Block scan_block(const T* logits, int64_t count, float shift) {
  Sums<Vec> sums[2] = {};
  Vec best[2] = {splat(-kInfinity), splat(-kInfinity)};
  const auto take = [&](int chain, Vec values) __attribute__((always_inline)) {
    best[chain] = max(values, best[chain]);
    sums[chain] = add_logits(sums[chain], values - shift);
  };
  Totals totals;
  int64_t i = 0;
  while (i + kStep <= count) {
    const int64_t end = smaller(i + kStepsPerSum * kStep, count);
    for (; i + kStep <= end; i += kStep) {
      // Later logits arrive while these exponentials keep the core busy.
      prefetch_in_streams<(kStep * sizeof(T) + 63) / 64>(logits + i);
      for (int k = 0; k < 4; k += 2) {
        const Pair pair = load_unordered(logits + i + k * kLanes);
        take(0, pair.first);
        take(1, pair.second);
      }
    }
    totals.add(sums[0] + sums[1]);
    sums[0] = sums[1] = Sums<Vec>{};
  }
  for (; i + kLanes <= count; i += kLanes) take(0, load(logits + i));
  if (i < count) take(1, load_padded(logits + i, count - i));
  const Sums<Vec> lanes = totals.sums() + (sums[0] + sums[1]);
  return {max_of_lanes(max(best[0], best[1])), map_sums<float>([](Vec sum) { return sum_of_lanes(sum); }, lanes)};
}

template <class T>
bool holds_nan(const T* logits, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    if (__builtin_isnan(load_one(logits + i))) return true;
  }
  return false;
}

template <class T>
RowStatistics scan_row(const void* data, int64_t count) {
  const T* logits = static_cast<const T*>(data);
  float highest = block_max(logits, smaller(kBlock, count), -kInfinity);
  float shift = shift_for(highest);
  Sums<double> sums = {};
  for (int64_t begin = 0; begin < count; begin += kBlock) {
    const int64_t size = smaller(kBlock, count - begin);
    Block block = scan_block(logits + begin, size, shift);
    if (block.max - shift > kHeadroom) {
      sums = add_part({}, sums, double{shift} - block.max);
      shift = block.max;
      block = scan_block(logits + begin, size, shift);
    }
    highest = block.max > highest ? block.max : highest;
    sums = sums + sums_as<double>(block.sums);
  }
  if (highest > shift) sums = add_part({}, sums, double{shift} - highest);
  if (__builtin_isnan(sums.exp) && holds_nan(logits, count)) highest = __builtin_nanf("");
  return {highest, sums_as<float>(sums)};
}

template <class T>
constexpr OnlineMaxSumLoops kLoops = {scan_row<T>};

}  // namespace

OPFUSE_DEFINE_LOOPS(OnlineMaxSumLoops, kLoops)

}  // namespace opfuse::simd
