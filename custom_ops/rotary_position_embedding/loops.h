#pragma once

#include "_kernels/dispatch.h"

namespace opfuse::simd {

// Rotates `rows` neighbouring rows of x, each `width` long.
struct RotaryJob {
  const void* x;
  void* y;  // may be x
  const void* cos;
  const void* sin;
  int64_t rows;
  int64_t width;       // even, and not 0
  int64_t table_step;  // from one row's cos and sin to the next one's: `width` or 0
};

struct RotaryLoops {
  void (*halves)(const RotaryJob& job);
  void (*neighbours)(const RotaryJob& job);
};

}  // namespace opfuse::simd
