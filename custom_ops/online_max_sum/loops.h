#pragma once

#include "_statistics/loops.h"

namespace opfuse::simd {

struct OnlineMaxSumLoops {
  RowStatistics (*scan_row)(const void* logits, int64_t count);
};

}  // namespace opfuse::simd
