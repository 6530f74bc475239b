// y = x * cos + turned(x) * sin, where each pair (a, b) of a row turns into (-b, a).
#include "_kernels/ort/op.h"
#include "rotary_position_embedding/loops.h"

namespace opfuse {
namespace {

constexpr int64_t kMaxRank = 8;
constexpr int64_t kElementsPerTask = 1 << 15;

// Which row of the tables each row of x meets.
class Broadcast {
 public:
  Broadcast(const Shape& x, const Shape& table) {
    int64_t table_rows = 1;
    for (int64_t axis = x.size() - 2; axis >= 0; table_rows *= table[axis--]) {
      if (x[axis] == 1) continue;
      const int64_t step = table[axis] == 1 ? 0 : table_rows;
      if (count_ && (runs_[count_ - 1].step == 0) == (step == 0)) {
        runs_[count_ - 1].size *= x[axis];
      } else {
        runs_[count_++] = {x[axis], step};
      }
    }
  }

  // x's rows come in groups of this many, which either share a table row or follow the table.
  int64_t group() const { return runs_[0].size; }
  bool shares_row() const { return runs_[0].step == 0; }

  int64_t table_row(int64_t row) const {
    int64_t found = 0;
    for (int run = 0; run < count_; row /= runs_[run++].size) found += row % runs_[run].size * runs_[run].step;
    return found;
  }

 private:
  // Neighbouring axes that are all broadcast, or none. The innermost run comes first.
  struct Run {
    int64_t size = 1, step = 0;
  } runs_[kMaxRank];
  int count_ = 0;
};

void compute(int64_t mode, const Context& context) {
  const Tensor x = context.input(0), cos = context.input(1), sin = context.input(2);
  require(mode == 0 || mode == 1, "mode must be 0 or 1, not ", mode);
  require(x.present && cos.present && sin.present, "x, cos and sin are required");
  require(cos.dtype == x.dtype && sin.dtype == x.dtype, "x, cos and sin must have one dtype");
  require(sin.shape == cos.shape, "sin has shape ", sin.shape, ", but cos has ", cos.shape);
  require(x.rank() >= 1 && x.rank() <= kMaxRank, "x must have rank 1 to 8, not ", x.rank());
  const int64_t width = x.shape.back();
  require(width % 2 == 0, "x's last axis must be even, not ", width);
  const auto stretches = [](int64_t own, int64_t full) { return own == full || own == 1; };
  require(std::equal(cos.shape.begin(), cos.shape.end(), x.shape.begin(), x.shape.end(), stretches) &&
              cos.shape.back() == width,
          "cos has shape ", cos.shape, ", but needs x's ", x.shape, ", with 1 allowed on all axes but the last");
  const Tensor y = context.output(0, x.shape);
  require(y.present, "the output y is required");
  if (x.size() == 0) return;

  const Broadcast tables(x.shape, cos.shape);
  const auto& loops = simd::loops_for<simd::RotaryLoops>(x.dtype);
  const auto rotate = mode == 0 ? loops.halves : loops.neighbours;
  context.parallel_for(x.size() / width, kElementsPerTask / width, [&](int64_t row, int64_t end) {
    while (row < end) {
      const int64_t rows = std::min(tables.group() - row % tables.group(), end - row);
      const int64_t entry = tables.table_row(row) * width;
      rotate({x.at(row * width), y.at(row * width), cos.at(entry), sin.at(entry), rows, width,
              tables.shares_row() ? 0 : width});
      row += rows;
    }
  });
}

Kernel make_kernel(const Attributes& attributes) {
  return [mode = attributes.integer("mode", 0)](const Context& context) { compute(mode, context); };
}

const bool defined = [] {
  for (DType t : kFloatTypes) define({"RotaryPositionEmbedding", {{t}, {t}, {t}}, {{t}}, make_kernel, true});
  return true;
}();

}  // namespace
}  // namespace opfuse
