// Compiled once per instruction set, with OPFUSE_TABLE naming the table to define.
#include "simd/routines.h"

#include "simd/scale.h"
#include "simd/softmax.h"

namespace opfuse::simd {
namespace {

template <class T>
void widen(const void* source, float* target, int64_t count) {
  transform(target, count, false, [=](auto lanes) { return lanes(static_cast<const T*>(source)); });
}

template <class T>
constexpr TypedRoutines kTyped = {widen<T>, scale<T>, max_sum<T>, softmax<T>};

}  // namespace

extern const Routines OPFUSE_TABLE = {kName, kTyped<float>, kTyped<Half>, kTyped<BFloat>};

}  // namespace opfuse::simd
