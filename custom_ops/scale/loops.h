#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// Element i of x meets entry (i / run) % period of scale and bias.
struct ScaleJob {
  const void* x;
  void* y;  // may be x
  const void* scale;
  const void* bias;  // may be null
  bool widened;      // scale and bias are float32, whatever x is
  int64_t period;
  int64_t run;
  bool bypass_cache;
};

struct ScaleLoops {
  void (*scale)(const ScaleJob& job, int64_t begin, int64_t end);
};

}  // namespace opfuse::simd
