// Compiled once per instruction set, with OPFUSE_TABLE naming the table to define.
#include "simd/routines.h"

#include "simd/head.h"
#include "simd/scale.h"
#include "simd/softmax.h"

namespace opfuse::simd {
namespace {

template <class T>
void widen(const void* source, float* target, int64_t count) {
  widen_row(static_cast<const T*>(source), target, count);
}

template <class T>
void round_to(const float* source, void* target, int64_t count) {
  transform(static_cast<T*>(target), count, false, [=](auto lanes) { return lanes(source); });
}

template <class T>
constexpr TypedRoutines kTyped = {widen<T>, round_to<T>, scale<T>, max_sum<T>, softmax<T>, pack<T>,
                                  pack_columns<T>, project<T>};

}  // namespace

extern const Routines OPFUSE_TABLE = {kName, fold, exponentiate, kTyped<float>, kTyped<Half>, kTyped<BFloat>};

}  // namespace opfuse::simd
