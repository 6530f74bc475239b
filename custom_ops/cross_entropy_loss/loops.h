#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

struct CrossEntropyLossLoops {
  // out = exp(logits - max) / sum
  void (*softmax)(const void* logits, float* out, int64_t count, float max, float sum, bool bypass_cache);
};

}  // namespace opfuse::simd
