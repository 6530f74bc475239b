// What any kernel may ask of the vectors.
#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// Outputs above this size would only push useful data out of the cache.
constexpr int64_t kBypassCacheBytes = 16 << 20;

struct VectorLoops {
  const char* instruction_set;
  void (*widen)(const void* source, float* target, int64_t count);
  // Rounds to nearest even.
  void (*narrow)(const float* source, void* target, int64_t count);
};

}  // namespace opfuse::simd
