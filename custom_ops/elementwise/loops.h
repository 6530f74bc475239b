// A job computes the outputs that have one shape. It walks their elements in blocks, and does every step for one block
// before the next, so that values between steps stay in the first-level cache.
#pragma once

#include "_kernels/dispatch.h"
#include "elementwise/functions.h"

namespace opfuse::elementwise {

// Steps work on whole strips of this many floats.
constexpr int64_t kStrip = 32;
// Every step may have literals, though not in place of all its operands.
constexpr int kMaxValues = kMaxInputs + kMaxSteps * kMaxOperands;
// Runs have two elements or more, and a tensor has fewer than 2^63.
constexpr int kMaxRuns = 63;

struct alignas(64) Strip {
  float values[kStrip];
};

// An input, as the output's elements meet it. The output's axes are merged into runs, innermost first, along which the
// input takes turns to advance and to repeat.
struct Source {
  const void* data;
  DType dtype;
  bool is_rounded;  // to float16, though it is stored as float32
  int value;
  bool repeats_first;
  int rank;
  int64_t period;  // after this many elements of the output, the input starts over
  int64_t runs[kMaxRuns];
};

struct Target {
  void* data;
  DType dtype;
  bool is_rounded;
  int output, value;
};

// An operand that is worth prefetching.
struct Stream {
  const void* data;
  int64_t width;  // of an element, in bytes
};

struct Instruction {
  Function function;
  int result, operands[kMaxOperands];  // values; a missing operand repeats the first
  int buffer;
  int output;  // one that stores the result, or -1
  Set needed_by;
};

// Values are numbered as in the schedule: inputs, then literals, then steps.
struct Job {
  const Instruction* instructions;
  const Strip* literals;
  int instruction_count, literal_count, first_literal;
  Set outputs;
  int source_count, target_count, stream_count;
  int64_t size, block;
  int64_t share;  // how many elements of each stream a step prefetches
  bool bypass_cache;
  Source sources[kMaxInputs];
  Target targets[kMaxOutputs];
  Stream streams[kMaxInputs + kMaxOutputs];
};

// The working memory is a row of buffers: a spare one, one for each source, and then the instructions'. Each has room
// for a block, and for a strip that runs over its end.
constexpr int64_t kBufferSlack = kStrip;

}  // namespace opfuse::elementwise

namespace opfuse::simd {

struct ElementwiseLoops {
  // `begin` is a multiple of the job's block, which is a multiple of kStrip.
  void (*evaluate)(const elementwise::Job& job, int64_t begin, int64_t end, float* buffers);
};

}  // namespace opfuse::simd
