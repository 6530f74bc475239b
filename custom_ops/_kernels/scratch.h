#pragma once

#include <cstdlib>
#include <memory>

#if defined(__linux__)
#include <sys/mman.h>
#endif

#include "_kernels/ort/op.h"

namespace opfuse {

// Floats that start on a cache line and are not initialised.
class Scratch {
 public:
  explicit Scratch(int64_t count) {
    const int64_t alignment = count * 4 >= kHugePage / 2 ? kHugePage : 64;
    const int64_t bytes = std::max<int64_t>(ceil_div(count * 4, alignment), 1) * alignment;
    data_.reset(static_cast<float*>(std::aligned_alloc(alignment, bytes)));
    require(data_ != nullptr, "out of memory for ", count, " floats");
#if defined(MADV_HUGEPAGE)
    // Small pages land unevenly in L2, and push each other out of it.
    if (alignment == kHugePage) madvise(data_.get(), bytes, MADV_HUGEPAGE);
#endif
  }
  float* get() const { return data_.get(); }

 private:
  static constexpr int64_t kHugePage = 2 << 20;
  struct Free {
    void operator()(float* data) const { std::free(data); }
  };
  std::unique_ptr<float, Free> data_;
};

}  // namespace opfuse
