// Checks the operands against the expression, and makes one job of the outputs that share a shape.
#include <atomic>

#include "_kernels/scratch.h"
#include "elementwise/pacing.h"
#include "elementwise/schedule.h"

namespace opfuse::elementwise {
namespace {

constexpr bool has(Set set, size_t member) { return set >> member & 1; }
constexpr int first_of(Set set) { return __builtin_ctz(set); }

// Between nodes that it runs in float32, ONNX Runtime makes a node's float16 operands float32. They are still rounded.
void check_operand(const char* role, size_t index, const Tensor& tensor, DType dtype) {
  require(tensor.dtype == dtype || (tensor.dtype == DType::kFloat32 && dtype == DType::kFloat16), role, " ", index,
          " does not have the dtype that the expression gives it");
}

void broadcast(const Tensor* inputs, Set sources, Shape& shape) {
  shape = inputs[first_of(sources)].shape;
  while (sources &= sources - 1) {
    const int i = first_of(sources);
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

void evaluate(const Job& job, int64_t begin, int64_t end, int64_t buffer_count) {
  const auto loop = simd::loops_for<simd::ElementwiseLoops>(DType::kFloat32).evaluate;
  const int64_t floats = buffer_count * (job.block + kBufferSlack);
  if (floats > kCachedFloats) return loop(job, begin, end, Scratch(floats).get());
  alignas(64) float buffers[kCachedFloats];
  loop(job, begin, end, buffers);
}

void run(const Schedule& schedule, Job& job, const Context& context) {
  const int64_t buffer_count = 1 + job.source_count + schedule.buffer_count;
  job.block = block_length(job, buffer_count);
  job.bypass_cache = false, job.stream_count = job.share = 0;
  if (job.size <= job.block) return evaluate(job, 0, job.size, buffer_count);
  const Work work = work_of(job);
  if (job.size > kPrefetchedSize) plan_memory(job, work);
  context.parallel_for(job.size, task_length(job, work),
                       [&](int64_t begin, int64_t end) { evaluate(job, begin, end, buffer_count); });
}

struct Node {
  Schedule schedule;
  // Known after the first run. Asking again would take longer than the arithmetic on a small tensor.
  std::atomic<DType> output_dtypes[kMaxOutputs] = {};
};

// Each thread keeps these, so that no call allocates a shape.
struct Operands {
  Tensor inputs[kMaxInputs], outputs[kMaxOutputs];
};

void compute(Node& node, const Context& context) {
  static thread_local Operands operands;
  auto& [inputs, outputs] = operands;
  const Schedule& schedule = node.schedule;
  const size_t input_count = schedule.input_count, output_count = schedule.output_count;
  require(context.input_count() == input_count && context.output_count() == output_count, "the expression needs ",
          input_count, " inputs and ", output_count, " outputs");
  for (size_t i = 0; i < input_count; ++i) {
    context.read_input(i, inputs[i]);
    require(inputs[i].present, "input ", i, " is required");
    check_operand("input", i, inputs[i], schedule.inputs[i]);
  }
  Set waiting = 0;
  for (size_t i = 0; i < output_count; ++i) {
    broadcast(inputs, schedule.outputs[i].sources, outputs[i].shape);
    const DType known = outputs[i].dtype = node.output_dtypes[i];
    context.make_output(i, outputs[i]);
    if (!outputs[i].present) continue;
    check_operand("output", i, outputs[i], schedule.outputs[i].dtype);
    if (known != outputs[i].dtype) node.output_dtypes[i] = outputs[i].dtype;
    waiting |= Set{outputs[i].size() > 0} << i;
  }

  Job job;
  job.instructions = schedule.instructions.data(), job.instruction_count = schedule.instructions.size();
  job.literals = schedule.literals.data(), job.literal_count = schedule.literals.size();
  job.first_literal = input_count;
  for (; waiting; waiting &= ~job.outputs) {
    const Tensor& first = outputs[first_of(waiting)];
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
  const std::shared_ptr<Node> node(new Node{Schedule(Parser::parse(attributes.text("expression")))});
  return [node](const Context& context) { compute(*node, context); };
}

const bool defined = (define({"Elementwise", {kAnyOperands}, {kAnyOperands}, make_kernel}), true);

}  // namespace
}  // namespace opfuse::elementwise
