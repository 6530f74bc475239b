// Writes exp(logits - max) / sum, for logits of rank 2.
#pragma once

#include "_kernels/ort/op.h"
#include "_kernels/simd/loops.h"
#include "cross_entropy_loss/loops.h"

namespace opfuse {

class Softmax {
 public:
  Softmax(const Tensor& logits, const Tensor& max, const Tensor& sum, const Tensor& out)
      : logits_(logits), max_(max), sum_(sum), out_(out), width_(logits.shape[1]),
        bypass_cache_(width_ >= kShortestStreamedRow && out.size() * 4 > simd::kBypassCacheBytes) {}

  void write_all(const Context& context) const {
    context.parallel_for(logits_.size(), kElementsPerTask, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin / width_, count; begin < end; ++row, begin += count) {
        count = std::min((row + 1) * width_, end) - begin;
        write(row, begin, count, 0);
      }
    });
  }

  // For a row that was just read. The next one arrives meanwhile, if both fit the second-level cache.
  void write_cached_row(int64_t row) const {
    const int64_t bytes = width_ * byte_size(logits_.dtype);
    write(row, row * width_, width_, bytes <= kLongestCachedRow ? bytes : 0);
  }

 private:
  static constexpr int64_t kElementsPerTask = 1 << 16;
  static constexpr int64_t kShortestStreamedRow = 2048;
  static constexpr int64_t kLongestCachedRow = 1 << 20;

  void write(int64_t row, int64_t begin, int64_t count, int64_t bytes_ahead) const {
    loops_.softmax(logits_.at(begin), out_.floats() + begin, count, max_.floats()[row], sum_.floats()[row], bypass_cache_,
                   bytes_ahead);
  }

  const Tensor &logits_, &max_, &sum_, &out_;
  const int64_t width_;
  const bool bypass_cache_;
  const simd::CrossEntropyLossLoops& loops_ = simd::loops_for<simd::CrossEntropyLossLoops>(logits_.dtype);
};

}  // namespace opfuse
