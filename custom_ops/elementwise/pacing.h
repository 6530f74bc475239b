// How a job is cut up, and how it treats memory. None of this changes a result.
#pragma once

#include <numeric>

#include "_kernels/ort/op.h"
#include "_kernels/simd/loops.h"
#include "elementwise/loops.h"

namespace opfuse::elementwise {

constexpr int64_t kLongestBlock = 512;
// Buffers of this many floats fit the first-level cache, and the stack.
constexpr int64_t kCachedFloats = 7 << 10;
// Fewer elements are likely to be in the second-level cache.
constexpr int64_t kPrefetchedSize = 1 << 15;

// Costs count additions of one element.
constexpr int64_t kCostOfAnOperand = 2;
constexpr int64_t kSmallTask = 1 << 18, kLargeTask = 1 << 20, kEnoughTasks = 32;

// The steps that a job needs, and their cost for one element.
struct Work {
  int64_t steps = 0, cost = 0;
};

inline Work work_of(const Job& job) {
  Work work;
  for (int i = 0; i < job.instruction_count; ++i) {
    const Instruction& step = job.instructions[i];
    if (step.needed_by & job.outputs) ++work.steps, work.cost += kFunctions[static_cast<int>(step.function)].cost;
  }
  return work;
}

// If blocks are whole periods of an input, it is written out just once.
inline int64_t block_length(const Job& job, int64_t buffer_count) {
  constexpr int64_t kShortestBlock = 4 * kStrip;
  if (job.size <= kShortestBlock) return ceil_div(job.size, kStrip) * kStrip;
  const int64_t longest = std::clamp(kCachedFloats / buffer_count - kBufferSlack, kShortestBlock, kLongestBlock);
  int64_t unit = kStrip;
  for (int i = 0; i < job.source_count && job.size > longest; ++i) {
    const int64_t period = job.sources[i].period;
    if (period <= longest && std::lcm(unit, period) <= longest) unit = std::lcm(unit, period);
  }
  return longest / unit * unit;
}

inline int64_t task_length(const Job& job, Work work) {
  const int64_t cost = work.cost + kCostOfAnOperand * (job.source_count + job.target_count);
  const int64_t tasks =
      std::clamp(kEnoughTasks, ceil_div(job.size, kLargeTask / cost), ceil_div(job.size, kSmallTask / cost));
  return ceil_div(ceil_div(job.size, tasks), job.block) * job.block;
}

// Decides what to prefetch, and whether the outputs bypass the cache.
inline void plan_memory(Job& job, Work work) {
  int64_t stored = 0;
  bool is_aligned = true;
  for (int i = 0; i < job.target_count; ++i) {
    stored += job.size * byte_size(job.targets[i].dtype);
    is_aligned &= reinterpret_cast<uintptr_t>(job.targets[i].data) % 64 == 0;
  }
  // Streaming stores come in a burst that holds up the arithmetic, so they pay only where there is little of it.
  const bool is_bound_by_memory = work.cost <= 8 * job.target_count;
  job.bypass_cache = is_aligned && is_bound_by_memory && stored > simd::kBypassCacheBytes;
  const auto add_stream = [&](const void* data, DType dtype) { job.streams[job.stream_count++] = {data, byte_size(dtype)}; };
  for (int i = 0; i < job.source_count; ++i) {
    const Source& source = job.sources[i];
    if (source.rank == 1 && !source.repeats_first) add_stream(source.data, source.dtype);
  }
  for (int i = 0; i < job.target_count && !job.bypass_cache; ++i) add_stream(job.targets[i].data, job.targets[i].dtype);
  // In whole cache lines of floats.
  job.share = ceil_div(job.block / 16, std::max<int64_t>(work.steps, 1)) * 16;
}

}  // namespace opfuse::elementwise
