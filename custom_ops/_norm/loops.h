#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// Normalises rows of `length` elements: those of x, or those of x + addend, which it also writes to `sum`.
struct NormJob {
  const void* x;
  const void* addend;  // may be null, and `sum` then too
  const void* gamma;
  bool widened;  // gamma is float32, whatever x is
  void* y;       // may be x
  float* rstd;
  void* sum;
  int64_t length;
  float epsilon;
};

struct NormLoops {
  void (*normalise)(const NormJob& job, int64_t first_row, int64_t end_row);
};

}  // namespace opfuse::simd
