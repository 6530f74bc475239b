// The kernel of SwiGlu and GeGluV2: one half, activated, times the other.
#pragma once

#include <cstring>

#include "_gate/loops.h"
#include "_kernels/ort/op.h"

namespace opfuse {

struct Gate {
  static constexpr int64_t kElementsPerTask = 1 << 13;
  // Runs shorter than this are first copied end to end, so that the inner loop stays long.
  static constexpr int64_t kShortRun = 32;

  simd::GateLoop simd::GateLoops::*activation;
  int64_t dim;
  bool activate_left;

  void operator()(const Context& context) const {
    const Tensor x = context.input(0), right = context.input(1);
    require(x.present, "x is required");
    require(dim >= -x.rank() && dim < x.rank(), "dim ", dim, " is outside x's rank of ", x.rank());
    const int64_t axis = dim < 0 ? dim + x.rank() : dim;
    Shape shape = x.shape;
    if (right.present) {
      require(right.dtype == x.dtype, "x and right must have one dtype");
      require(right.shape == x.shape, "right has shape ", right.shape, ", but x has ", x.shape);
    } else {
      require(shape[axis] % 2 == 0, "x has the odd size ", shape[axis], " on dim ", dim, ", so it has no halves");
      shape[axis] /= 2;
    }
    const Tensor y = context.output(0, shape), activated = context.output(1, shape);
    require(y.present, "the output y is required");

    const simd::GateLoop loop = simd::loops_for<simd::GateLoops>(x.dtype).*activation;
    const auto apply = [&](const void* gate, const void* linear, int64_t first, int64_t count) {
      if (!activate_left) std::swap(gate, linear);
      loop(gate, linear, y.at(first), activated.present ? activated.at(first) : nullptr, count);
    };
    // Within one tensor, the halves take turns in runs of this many elements.
    const int64_t run = y.size(axis, y.rank());
    if (right.present) {
      context.parallel_for(y.size(), kElementsPerTask,
                           [&](int64_t begin, int64_t end) { apply(x.at(begin), right.at(begin), begin, end - begin); });
    } else if (run >= kShortRun) {
      context.parallel_for(y.size(), kElementsPerTask, [&](int64_t begin, int64_t end) {
        for (int64_t row = begin / run; row * run < end; ++row) {
          const int64_t first = std::max(begin, row * run), last = std::min(end, (row + 1) * run);
          apply(x.at(first + row * run), x.at(first + (row + 1) * run), first, last - first);
        }
      });
    } else if (y.size()) {
      const int64_t bytes = run * byte_size(x.dtype);
      context.parallel_for(y.size() / run, kElementsPerTask / run, [&](int64_t begin, int64_t end) {
        std::vector<float> lefts((end - begin) * run);
        char* const left = reinterpret_cast<char*>(lefts.data());
        for (int64_t row = begin; row < end; ++row) {
          std::memcpy(left + (row - begin) * bytes, x.at(2 * row * run), bytes);
          std::memcpy(y.at(row * run), x.at((2 * row + 1) * run), bytes);
        }
        apply(left, y.at(begin * run), begin * run, (end - begin) * run);
      });
    }
  }
};

}  // namespace opfuse
