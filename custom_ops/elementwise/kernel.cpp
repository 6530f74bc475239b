// Checks the operands against the expression, and makes one job of the outputs that share a shape.
#include <numeric>

#include "_kernels/scratch.h"
#include "_kernels/simd/loops.h"
#include "elementwise/schedule.h"

namespace opfuse::elementwise {
namespace {

constexpr int64_t kLongestBlock = 512;
// Buffers of this many floats fit the first-level cache, and the stack.
constexpr int64_t kCachedFloats = 6 << 10;
// In additions of one element.
constexpr int64_t kWorkPerTask = 1 << 19;
constexpr int64_t kCostOfAnOperand = 2;
// Smaller operands are likely to be in the second-level cache.
constexpr int64_t kPrefetchedBytes = 256 << 10;

constexpr bool has(Set set, size_t member) { return set >> member & 1; }

// Between nodes that it runs in float32, ONNX Runtime makes a node's float16 operands float32. They are still rounded.
void check_operand(const char* role, size_t index, const Tensor& tensor, DType dtype) {
  require(tensor.dtype == dtype || (tensor.dtype == DType::kFloat32 && dtype == DType::kFloat16), role, " ", index,
          " does not have the dtype that the expression gives it");
}

Shape broadcast(const std::vector<Tensor>& inputs, Set sources) {
  Shape shape;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (!has(sources, i)) continue;
    const Shape& own = inputs[i].shape;
    if (own.size() > shape.size()) shape.insert(shape.begin(), own.size() - shape.size(), 1);
    auto size = shape.end() - own.size();
    for (int64_t other : own) {
      require(*size == other || *size == 1 || other == 1, "the shapes do not broadcast: input ", i, " is ", own,
              ", and meets a size of ", *size);
      if (other != 1) *size = other;
      ++size;
    }
  }
  return shape;
}

void lay_out(Source& source, const Tensor& input, const Shape& shape) {
  source.rank = 0, source.period = 1;
  bool repeated = false;
  int64_t covered = 1;
  for (size_t back = 1; back <= shape.size(); ++back) {
    const int64_t size = *(shape.end() - back);
    if (size == 1) continue;
    const bool repeats = back > input.shape.size() || *(input.shape.end() - back) == 1;
    if (!source.rank) source.repeats_first = repeats;
    if (!source.rank || repeats != repeated) source.runs[source.rank++] = 1;
    source.runs[source.rank - 1] *= size;
    covered *= size, repeated = repeats;
    if (!repeats) source.period = covered;
  }
  if (!source.rank) source.runs[source.rank++] = 1, source.repeats_first = true;
}

// If blocks are whole periods of an input, it is written out just once.
int64_t block_length(const Job& job, int64_t buffer_count) {
  const int64_t longest = std::clamp((kCachedFloats / buffer_count - kBufferSlack) / kStrip * kStrip, 2 * kStrip, kLongestBlock);
  if (job.size <= longest) return ceil_div(job.size, kStrip) * kStrip;
  int64_t unit = kStrip;
  for (int i = 0; i < job.source_count; ++i) {
    const int64_t period = job.sources[i].period;
    if (period <= longest && std::lcm(unit, period) <= longest) unit = std::lcm(unit, period);
  }
  return longest / unit * unit;
}

int64_t task_length(const Job& job) {
  if (job.size <= job.block) return job.block;
  int64_t cost = kCostOfAnOperand * (job.source_count + job.target_count);
  for (int i = 0; i < job.instruction_count; ++i) {
    const Instruction& step = job.instructions[i];
    if (step.needed_by & job.outputs) cost += kFunctions[static_cast<int>(step.function)].cost;
  }
  const int64_t tasks = ceil_div(job.size, kWorkPerTask / cost);
  return ceil_div(ceil_div(job.size, tasks), job.block) * job.block;
}

// Decides what to prefetch, and whether the outputs bypass the cache.
void plan_memory(Job& job) {
  int64_t stored = 0;
  bool is_aligned = true;
  for (int i = 0; i < job.target_count; ++i) {
    stored += job.size * byte_size(job.targets[i].dtype);
    is_aligned &= reinterpret_cast<uintptr_t>(job.targets[i].data) % 64 == 0;
  }
  job.bypass_cache = is_aligned && stored > simd::kBypassCacheBytes;
  job.stream_count = job.share = 0;
  if (job.size * 4 <= kPrefetchedBytes) return;
  for (int i = 0; i < job.source_count; ++i) {
    const Source& source = job.sources[i];
    if (source.rank == 1 && !source.repeats_first) job.streams[job.stream_count++] = {source.data, byte_size(source.dtype)};
  }
  for (int i = 0; i < job.target_count && !job.bypass_cache; ++i) {
    job.streams[job.stream_count++] = {job.targets[i].data, byte_size(job.targets[i].dtype)};
  }
  const auto is_needed = [&](const Instruction& step) { return step.needed_by & job.outputs; };
  const int64_t steps = std::count_if(job.instructions, job.instructions + job.instruction_count, is_needed);
  job.share = ceil_div(job.block / 16, std::max<int64_t>(steps, 1)) * 16;
}

void run(const Schedule& schedule, Job& job, const Context& context) {
  const int64_t buffer_count = 1 + job.source_count + schedule.buffer_count;
  job.block = block_length(job, buffer_count);
  plan_memory(job);
  const int64_t floats = buffer_count * (job.block + kBufferSlack);
  context.parallel_for(job.size, task_length(job), [&job, floats](int64_t begin, int64_t end) {
    const auto evaluate = simd::loops_for<simd::ElementwiseLoops>(DType::kFloat32).evaluate;
    if (floats > kCachedFloats) return evaluate(job, begin, end, Scratch(floats).get());
    alignas(64) float buffers[kCachedFloats];
    evaluate(job, begin, end, buffers);
  });
}

void compute(const Schedule& schedule, const Context& context) {
  const size_t input_count = schedule.inputs.size(), output_count = schedule.outputs.size();
  require(context.input_count() == input_count && context.output_count() == output_count, "the expression needs ",
          input_count, " inputs and ", output_count, " outputs");
  std::vector<Tensor> inputs(input_count);
  for (size_t i = 0; i < input_count; ++i) {
    inputs[i] = context.input(i);
    require(inputs[i].present, "input ", i, " is required");
    check_operand("input", i, inputs[i], schedule.inputs[i]);
  }
  Tensor outputs[kMaxOutputs];
  Set waiting = 0;
  for (size_t i = 0; i < output_count; ++i) {
    outputs[i] = context.output(i, broadcast(inputs, schedule.outputs[i].sources));
    if (!outputs[i].present) continue;
    check_operand("output", i, outputs[i], schedule.outputs[i].dtype);
    waiting |= Set{outputs[i].size() > 0} << i;
  }

  Job job;
  job.instructions = schedule.instructions.data(), job.instruction_count = schedule.instructions.size();
  job.literals = schedule.literals.data(), job.literal_count = schedule.literals.size();
  job.first_literal = input_count;
  for (; waiting; waiting &= ~job.outputs) {
    const Tensor& first = outputs[__builtin_ctz(waiting)];
    job.size = first.size(), job.outputs = job.source_count = job.target_count = 0;
    Set sources = 0;
    for (int i = 0; i < static_cast<int>(output_count); ++i) {
      if (!has(waiting, i) || outputs[i].shape != first.shape) continue;
      const Schedule::Output& port = schedule.outputs[i];
      job.targets[job.target_count++] = {outputs[i].data, outputs[i].dtype, outputs[i].dtype != port.dtype, i, port.value};
      job.outputs |= Set{1} << i, sources |= port.sources;
    }
    for (size_t i = 0; i < input_count; ++i) {
      if (!has(sources, i)) continue;
      Source& source = job.sources[job.source_count++];
      source.data = inputs[i].data, source.dtype = inputs[i].dtype, source.value = i;
      source.is_rounded = inputs[i].dtype != schedule.inputs[i];
      lay_out(source, inputs[i], first.shape);
    }
    run(schedule, job, context);
  }
}

Kernel make_kernel(const Attributes& attributes) {
  const Schedule schedule(Parser::parse(attributes.text("expression")));
  return [schedule](const Context& context) { compute(schedule, context); };
}

const bool defined = (define({"Elementwise", {kAnyOperands}, {kAnyOperands}, make_kernel}), true);

}  // namespace
}  // namespace opfuse::elementwise
