// How logits are capped and add to all sums, and how the parts of a row merge.
#pragma once

#include "_kernels/simd/activations.h"
#include "row_statistics/loops.h"

namespace opfuse::simd {
namespace {

struct Capper {
  const float factor, softcap;

  explicit Capper(Cap cap) : factor(cap.softcap ? cap.scale / cap.softcap : cap.scale), softcap(cap.softcap) {}
  OPFUSE_INLINE Vec operator()(Vec raw) const { return softcap ? tanh(raw * factor) * softcap : raw * factor; }
};

constexpr float kOnes[16] = {1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

// The class weights from some column on. Without any, every index leads to the same ones.
struct Weights {
  const float* data;
  int64_t step;

  Weights(const float* all, int64_t first) : data(all ? all + first : kOnes), step(all != nullptr) {}
  OPFUSE_INLINE const float* at(int64_t index) const { return data + index * step; }
};

// Logits less their shift, and their classes' weights.
struct Terms {
  Vec shifted, weights;
};

// The sums over term(0) to term(count - 1), lane by lane.
template <class Term>
OPFUSE_INLINE AllSums<Vec> sum_up(int64_t count, bool skips_masked, Term term) {
  constexpr int64_t kTermsPerSum = 8;
  const Vec lowest = splat(skips_masked ? -__FLT_MAX__ : -kInfinity);
  // Only this sum has one term that dwarfs the others. Kahan's way would also turn a -inf into NaN.
  Total powers;
  AllSums<Vec> all = {};
  for (int64_t begin = 0; begin < count; begin += kTermsPerSum) {
    AllSums<Vec> few = {};
    for (int64_t i = begin; i < smaller(begin + kTermsPerSum, count); ++i) {
      const auto [shifted, weights] = term(i);
      const Vec power = add_exp(Vec{}, shifted);
      few = {few.exp + power, fma(power, max(lowest, shifted), few.weighted), fma(weights, shifted, few.logits),
             few.weights + weights};
    }
    powers.add(few.exp);
    all = {powers.sum, all.weighted + few.weighted, all.logits + few.logits, all.weights + few.weights};
  }
  return all;
}

// A row's statistics so far. Its parts come in order.
class Row {
 public:
  explicit Row(const AllStatistics& first) : whole_(first) { add_sums(first.sums, 0); }

  float max() const { return whole_.max; }

  void add(const AllStatistics& part) {
    if (part.max > whole_.max) {
      const AllSums<double> earlier = sums_;
      sums_ = {};
      add_sums(earlier, double{shift_for(whole_.max)} - shift_for(part.max));
      whole_.max = part.max, whole_.argmax = part.argmax;
    }
    whole_.holds_nan |= part.holds_nan;
    add_sums(part.sums, double{shift_for(part.max)} - shift_for(whole_.max));
  }

  AllStatistics statistics() const {
    AllStatistics result = whole_;
    result.sums = {float(sums_.exp), float(sums_.weighted), float(sums_.logits), float(sums_.weights)};
    return result;
  }

 private:
  // `offset` is the part's shift minus the whole's.
  template <class Number>
  void add_sums(const AllSums<Number>& part, double offset) {
    const double factor = offset == 0 ? 1 : __builtin_exp(offset);
    sums_.exp += factor * part.exp;
    sums_.weighted += factor * (part.weighted + offset * part.exp);
    sums_.logits += part.logits + offset * part.weights;
    sums_.weights += part.weights;
  }

  AllStatistics whole_;
  AllSums<double> sums_ = {};
};

}  // namespace
}  // namespace opfuse::simd
