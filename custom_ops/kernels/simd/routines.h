// The vectorised inner loops. routines.cpp is compiled once per instruction set, and
// dispatch.cpp picks one table when the library loads. Nothing here checks its arguments.
#pragma once

#include <cstdint>

#include "dtype.h"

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

// The maximum of some logits and their sum of exp(logit - max). All -inf gives a sum of 0.
struct MaxSum {
  float max;
  float sum;
};

struct TypedRoutines {
  void (*widen)(const void* source, float* target, int64_t count);
  void (*scale)(const ScaleJob& job, int64_t begin, int64_t end);
  MaxSum (*max_sum)(const void* logits, int64_t count);
  void (*softmax)(const void* logits, float* out, int64_t count, MaxSum row, bool bypass_cache);
};

struct Routines {
  const char* name;
  TypedRoutines float32, float16, bfloat16;
};

const Routines& best();
const TypedRoutines& routines_for(DType dtype);

// Outputs above this size would only push useful data out of the cache.
constexpr int64_t kBypassCacheBytes = 16 << 20;

}  // namespace opfuse::simd
