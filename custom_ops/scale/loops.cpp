#include "scale/loops.h"

#include "_kernels/simd/vector.h"

namespace opfuse::simd {
namespace {

// The product is rounded before the sum, so float32 results equal Mul then Add bit for bit.
template <class T, class Operand>
void scale_by(const ScaleJob& job, int64_t begin, int64_t end) {
  const auto *scales = static_cast<const Operand*>(job.scale), *biases = static_cast<const Operand*>(job.bias);
  const bool per_element = job.run == 1;
  const int64_t span = per_element ? job.period : job.run;
  int64_t offset = begin % span;
  int64_t entry = begin / job.run % job.period;
  for (int64_t count; begin < end; begin += count, offset = 0) {
    count = smaller(span - offset, end - begin);
    const T* x = static_cast<const T*>(job.x) + begin;
    T* y = static_cast<T*>(job.y) + begin;
    if (!per_element) {
      // -0 is the one bias that changes no product, not even -0.
      const Vec factor = splat(load_one(scales + entry)), bias = splat(biases ? load_one(biases + entry) : -0.0f);
      transform(y, count, job.bypass_cache, [=](auto lanes) { return lanes(x) * factor + bias; });
      if (++entry == job.period) entry = 0;
    } else if (biases) {
      const Operand *factor = scales + offset, *bias = biases + offset;
      transform(y, count, job.bypass_cache, [=](auto lanes) { return lanes(x) * lanes(factor) + lanes(bias); });
    } else {
      const Operand* factor = scales + offset;
      transform(y, count, job.bypass_cache, [=](auto lanes) { return lanes(x) * lanes(factor); });
    }
  }
  if (job.bypass_cache) finish_streaming();
}

template <class T>
void scale(const ScaleJob& job, int64_t begin, int64_t end) {
  job.widened ? scale_by<T, float>(job, begin, end) : scale_by<T, T>(job, begin, end);
}

template <class T>
constexpr ScaleLoops kLoops = {scale<T>};

}  // namespace

OPFUSE_DEFINE_LOOPS(ScaleLoops, kLoops)

}  // namespace opfuse::simd
