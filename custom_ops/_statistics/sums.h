// How logits add to a row's sums, and how the parts of a row merge. A plain loss's loops follow these rules.
// Sums that it does not need belong in row_statistics/sums.h, where they do not slow it.
#pragma once

#include "_kernels/simd/exp.h"
#include "_statistics/loops.h"

namespace opfuse::simd {
namespace {

// Calls `action` with the same field of each argument, once per field.
template <class Action, class... Several>
OPFUSE_INLINE void for_each_sum(Action action, Several&... sums) {
  action(sums.exp...);
}

// What logits add to the sums, lane by lane. `shifted` is logit - shift.
OPFUSE_INLINE Sums<Vec> add_logits(const Sums<Vec>& sums, Vec shifted) { return {add_exp(sums.exp, shifted)}; }

// So that add_part serves single rows too.
OPFUSE_INLINE double exp(double x) { return __builtin_exp(x); }
OPFUSE_INLINE double fma(double a, double b, double c) { return a * b + c; }

// How two parts of a row merge. `offset` is the part's shift minus the whole's.
// It is -inf for a part without a finite logit, whose sums are 0, so a product of the two needs a guard.
template <class Number>
OPFUSE_INLINE Sums<Number> add_part(const Sums<Number>& whole, const Sums<Number>& part, Number offset) {
  return {fma(part.exp, exp(offset), whole.exp)};
}

// The rest follows from for_each_sum.

template <class Result, class Function, class... Numbers>
OPFUSE_INLINE Sums<Result> map_sums(Function function, const Sums<Numbers>&... sums) {
  Sums<Result> result;
  for_each_sum([&](Result& out, const Numbers&... in) { out = function(in...); }, result, sums...);
  return result;
}

template <class To, class From>
OPFUSE_INLINE Sums<To> sums_as(const Sums<From>& sums) {
  return map_sums<To>([](From sum) { return static_cast<To>(sum); }, sums);
}

// Both sides must have the same shift.
template <class Number>
OPFUSE_INLINE Sums<Number> operator+(const Sums<Number>& left, const Sums<Number>& right) {
  return map_sums<Number>([](Number a, Number b) { return a + b; }, left, right);
}

// Kahan's sum of each.
struct Totals {
  Sums<Total> totals;

  OPFUSE_INLINE void add(const Sums<Vec>& terms) {
    for_each_sum([](Total& total, Vec term) { total.add(term); }, totals, terms);
  }
  OPFUSE_INLINE Sums<Vec> sums() const {
    return map_sums<Vec>([](const Total& total) { return total.sum; }, totals);
  }
};

}  // namespace
}  // namespace opfuse::simd
