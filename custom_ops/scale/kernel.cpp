// y = x * scale + bias, where scale and bias cover a run of x's axes.
#include "_kernels/ort/op.h"
#include "_kernels/simd/loops.h"
#include "scale/loops.h"

namespace opfuse {
namespace {

constexpr int64_t kMaxRank = 8;
constexpr int64_t kElementsPerTask = 1 << 16;
// Runs and periods shorter than these are written out, so that the inner loop stays long.
constexpr int64_t kShortRun = 16;
constexpr int64_t kShortPeriod = 128;

struct Window {
  int64_t axis, num_axes;
  bool from_blob;

  // Checks the operands, and returns how many consecutive elements of x share one scale.
  int64_t run_length(const Tensor& x, const Tensor& scale) const {
    const int64_t rank = x.rank();
    require(rank >= 1 && rank <= kMaxRank, "x must have rank 1 to 8, not ", rank);
    require(scale.rank() <= kMaxRank, "scale must have rank 8 at most, not ", scale.rank());
    require(axis >= -rank && axis < rank, "axis ", axis, " is outside x's rank of ", rank);
    require(num_axes >= -1, "num_axes must be -1 or more, not ", num_axes);
    const int64_t first = axis < 0 ? axis + rank : axis;
    const int64_t count = !from_blob ? scale.rank() : num_axes == -1 ? rank - first : num_axes;
    require(count <= rank - first, count, " axes from axis ", axis, " do not fit x's shape ", x.shape);
    if (count == 0 || (!from_blob && scale.shape == Shape{1})) {
      require(scale.size() == 1, "with num_axes 0, scale must hold one element, not ", scale.shape);
      return x.size();
    }
    const Shape window(x.shape.begin() + first, x.shape.begin() + first + count);
    require(scale.shape == window, "scale has shape ", scale.shape, ", but x of shape ", x.shape,
            " needs ", window, " at axis ", axis);
    return x.size(first + count, rank);
  }
};

// An operand with each value `run` times in a row and the whole `copies` times. A copy is float32.
const void* spread(const Tensor& operand, int64_t run, int64_t copies, std::vector<float>& storage) {
  if (!operand.present) return nullptr;
  if (run * copies == 1) return operand.data;
  const int64_t count = operand.size(), period = count * run;
  storage.resize(period * copies);
  float* values = storage.data();
  simd::loops_for<simd::VectorLoops>(operand.dtype).widen(operand.data, values, count);
  for (int64_t i = count - 1; run > 1 && i >= 0; --i) std::fill_n(values + i * run, run, float{values[i]});
  for (int64_t copy = 1; copy < copies; ++copy) std::copy_n(values, period, values + copy * period);
  return values;
}

void compute(const Window& window, const Context& context) {
  const Tensor x = context.input(0), scale = context.input(1), bias = context.input(2);
  require(x.present && scale.present, "x and scale are required");
  require(scale.dtype == x.dtype && (!bias.present || bias.dtype == x.dtype),
          "x, scale and bias must have one dtype");
  require(!bias.present || bias.shape == scale.shape, "bias has shape ", bias.shape,
          ", but scale has ", scale.shape);
  const int64_t run = window.run_length(x, scale);
  const Tensor y = context.output(0, x.shape);
  require(y.present, "the output y is required");
  if (x.size() == 0) return;

  const int64_t written_run = run < kShortRun ? run : 1;
  int64_t period = scale.size() * written_run;
  const bool short_period = run < kShortRun && period < kShortPeriod;
  const int64_t copies = short_period ? std::min(x.size() / period, 32 * ceil_div(32, period)) : 1;
  period *= copies;
  std::vector<float> scales, biases;
  simd::ScaleJob job{x.data, y.data, spread(scale, written_run, copies, scales),
                     spread(bias, written_run, copies, biases), written_run * copies > 1,
                     period, run / written_run, false};
  // Streaming pays only when few cache lines are shared between two spans.
  const int64_t span_bytes = (job.run == 1 ? job.period : job.run) * byte_size(x.dtype);
  job.bypass_cache = y.data != x.data && x.size() * byte_size(x.dtype) > simd::kBypassCacheBytes &&
                     (span_bytes % 64 == 0 || span_bytes >= 8192);
  const auto loop = simd::loops_for<simd::ScaleLoops>(x.dtype).scale;
  context.parallel_for(x.size(), kElementsPerTask, [&](int64_t begin, int64_t end) { loop(job, begin, end); });
}

Kernel make_kernel(const Attributes& attributes) {
  const Window window{attributes.integer("axis", 1), attributes.integer("num_axes", 1),
                      attributes.integer("scale_from_blob", 1) != 0};
  return [window](const Context& context) { compute(window, context); };
}

const bool defined = [] {
  for (DType t : kFloatTypes) define({"Scale", {{t}, {t}, {t, true}}, {{t}}, make_kernel, true});
  return true;
}();

}  // namespace
}  // namespace opfuse
