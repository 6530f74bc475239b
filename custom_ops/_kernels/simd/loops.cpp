#include "_kernels/simd/loops.h"

#include "_kernels/simd/vector.h"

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
constexpr VectorLoops kLoops = {kName, widen<T>, round_to<T>};

}  // namespace

OPFUSE_DEFINE_LOOPS(VectorLoops, kLoops)

}  // namespace opfuse::simd
