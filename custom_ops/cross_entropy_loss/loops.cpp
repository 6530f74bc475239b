#include "cross_entropy_loss/loops.h"

#include "_kernels/simd/exp.h"

namespace opfuse::simd {
namespace {

template <class T>
void softmax(const void* data, float* out, int64_t count, float max, float sum, bool bypass_cache, int64_t bytes_ahead) {
  const T* logits = static_cast<const T*>(data);
  const float share = 1 / sum;
  transform(out, count, bypass_cache, [=](auto lanes) { return exp(lanes(logits) - max) * share; }, bytes_ahead);
  if (bypass_cache) finish_streaming();
}

template <class T>
constexpr CrossEntropyLossLoops kLoops = {softmax<T>};

}  // namespace

OPFUSE_DEFINE_LOOPS(CrossEntropyLossLoops, kLoops)

}  // namespace opfuse::simd
