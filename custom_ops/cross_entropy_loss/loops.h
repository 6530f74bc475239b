#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

struct CrossEntropyLossLoops {
  // out = exp(logits - max) / sum. With `bypass_cache`, it prefetches from `bytes_ahead` beyond what it reads.
  void (*softmax)(const void* logits, float* out, int64_t count, float max, float sum, bool bypass_cache,
                  int64_t bytes_ahead);
};

}  // namespace opfuse::simd
